"""Turn settings, parameters and indices into small values of built-in types."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.containers import mapping_items, sequence_items

_MAX_ITEMS = 64
_MAX_TEXT = 200
_SCALARS = frozenset((int, float, bool, type(None)))


def plain(value: Any, depth: int = 3, *, may_read: Callable[[Any], bool] | None = None) -> Any:
    """A copy made of numbers, strings, tuples, lists and dicts. Anything else becomes its name.

    A tensor for which `may_read` is false is given by its shape alone.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, enum.Enum):
        return str(value.value) if isinstance(value.value, str) else value.name
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        try:
            if math.prod(value.shape) <= _MAX_ITEMS and (may_read is None or not is_tensor(value) or may_read(value)):
                return plain(numbers_of(value).tolist(), depth + len(value.shape))
            return f"<{kind.__name__} {'x'.join(map(str, value.shape)) or 'scalar'}>"
        except Exception:
            return f"<{kind.__name__}>"
    if isinstance(value, Mapping | list | tuple):
        try:
            found = mapping_items(value) if isinstance(value, Mapping) else sequence_items(value)
        except Exception:
            found = None
        if found is None:
            return f"<{kind.__name__}>"
        if not depth or found[0] > _MAX_ITEMS:
            return f"<{kind.__name__} of {found[0]}>"
        if isinstance(value, Mapping):
            return {str(plain(key)): plain(item, depth - 1, may_read=may_read) for key, item in found[1]}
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


def jsonable(value: Any) -> Any:
    """A plain value as strict JSON, which has no NaN, inf or tuples."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return value
