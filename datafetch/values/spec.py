"""Types, shapes and dtypes, at the speed that every op of a training run needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from datafetch.values.arrays import is_image, is_tensor
from datafetch.values.describe import summarise
from datafetch.values.summary import Summary

_MOST_OUTLINES, _MOST_PARTS = 4096, 16
_SCALARS = (int, float, bool, type(None))
_ITEMS = {int, float, bool, str}

# A form is all that a value's outline depends on. Taking it raises for a value that has no simple one.
_forms: dict[type, Callable[[Any], object]] = {}
_outlines: dict[object, Summary] = {}


def spec_of(value: Any) -> Summary:
    """Values of one form share one summary."""
    try:
        return _outlines[_forms[type(value)](value)]
    except Exception:
        found = summarise(value, None)
    if len(_outlines) + len(_forms) >= _MOST_OUTLINES:
        _outlines.clear()
        _forms.clear()
    try:
        return _outlines.setdefault(_learnt(value)(value), found)
    except Exception:
        return found


def _learnt(value: Any) -> Callable[[Any], object]:
    kind = type(value)
    if kind in _SCALARS:
        form: Callable[[Any], object] = type
    elif is_tensor(value):
        form = _of_tensor
    elif is_image(value):
        form = _of_image
    else:
        form = _PLAIN[kind]
    return _forms.setdefault(kind, form)


def _of_tensor(tensor: Any) -> object:
    return type(tensor), tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device, tensor.layout


def _of_image(image: Any) -> object:
    return image.mode, image.size


def _of_parts(parts: Any, depth: int = 3) -> object:
    kind = type(parts)
    if kind is list and (kinds := frozenset(map(type, parts))) <= _ITEMS and (len(kinds) == 1 or str not in kinds):
        return kinds, len(parts)
    if not depth or len(parts) > _MOST_PARTS:
        raise LookupError
    # The keys' types too, since 1, 1.0 and True are equal.
    forms: list[object] = [kind, *parts, *map(type, parts)] if kind is dict else [kind]
    for part in parts.values() if kind is dict else parts:
        form = _forms.get(type(part)) or _learnt(part)
        forms.append(_of_parts(part, depth - 1) if form is _of_parts else form(part))
    return tuple(forms)


_PLAIN: dict[type, Callable[[Any], object]] = {
    np.ndarray: lambda array: (array.shape, array.dtype),
    **dict.fromkeys((str, bytes), lambda text: (type(text), len(text))),
    **dict.fromkeys((tuple, list, dict), _of_parts),
}
