"""Turn settings, parameters and indices into small values of built-in types."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.containers import mapping_items, sequence_items
from datafetch.values.secrets import HIDDEN, is_secret_setting, without_secrets

_MAX_ITEMS = 64
_MAX_TEXT = 200
# Most texts are words such as "bilinear", which are not worth searching for a credential.
_SHORTEST_WITH_SECRET = 9
_SCALARS = frozenset((int, float, bool, type(None)))


def plain(value: Any, depth: int = 3, *, may_read: Callable[[Any], bool] | None = None) -> Any:
    """A copy made of numbers, strings, tuples, lists and dicts. Anything else becomes its name. Credentials are hidden.

    A tensor for which `may_read` is false is given by its shape alone.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, enum.Enum):
        return str(value.value) if isinstance(value.value, str) else value.name
    if isinstance(value, str | os.PathLike):
        text = str(value)
        text = without_secrets(text) if len(text) >= _SHORTEST_WITH_SECRET else text
        return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        try:
            if math.prod(value.shape) <= _MAX_ITEMS and (may_read is None or not is_tensor(value) or may_read(value)):
                return plain(numbers_of(value).tolist(), depth + len(value.shape))
            return f"<{kind.__name__} {'x'.join(map(str, value.shape)) or 'scalar'}>"
        except faults():
            return f"<{kind.__name__}>"
    if isinstance(value, Mapping | list | tuple):
        try:
            found = mapping_items(value) if isinstance(value, Mapping) else sequence_items(value)
        except faults():
            found = None
        if found is None:
            return f"<{kind.__name__}>"
        if not depth or found[0] > _MAX_ITEMS:
            return f"<{kind.__name__} of {found[0]}>"
        if isinstance(value, Mapping):
            return plain_options(((str(plain(key)), item) for key, item in found[1]), depth - 1, may_read=may_read)
        items = [plain(item, depth - 1, may_read=may_read) for _, item in found[1]]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, slice):
        return plain((value.start, value.stop, value.step), depth)
    if isinstance(value, np.dtype | complex | range) or (kind.__module__ == "torch" and not callable(value)):
        # A generator's text holds its address.
        return str(value) if kind.__name__ != "Generator" else "<Generator>"
    return f"<{getattr(value, '__name__', kind.__name__) if callable(value) else kind.__name__}>"


def plain_options(
    options: Iterable[tuple[str, Any]], depth: int = 3, *, may_read: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """A `plain` dict of values that have names, which tell the credentials among them."""
    return {
        name: HIDDEN if is_secret_setting(name, value) else plain(value, depth, may_read=may_read)
        for name, value in options
    }


def jsonable(value: Any) -> Any:
    """A plain value as strict JSON, which has no NaN, inf or tuples."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return value
