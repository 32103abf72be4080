"""The spec of a value: its types, shapes and dtypes. It is taken after every op, so specs are cached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import is_image, is_tensor
from datafetch.values.describe import summarise
from datafetch.values.summary import Summary

_MOST_SPECS, _MOST_PARTS = 4096, 16
_SCALARS = (int, float, bool, type(None))
_ITEMS = {int, float, bool, str}

# By type, the function that makes a value's cache key. It raises for a value that is too complex to have one.
_key_makers: dict[type, Callable[[Any], object]] = {}
_specs: dict[object, Summary] = {}


def spec_of(value: Any) -> Summary:
    """A summary without statistics. Values of equal types, shapes and dtypes share one `Summary` object."""
    try:
        return _specs[_key_makers[type(value)](value)]
    except faults():
        found = summarise(value, None)
    if len(_specs) + len(_key_makers) >= _MOST_SPECS:
        _specs.clear()
        _key_makers.clear()
    try:
        return _specs.setdefault(_key_maker(value)(value), found)
    except faults():
        return found


def _key_maker(value: Any) -> Callable[[Any], object]:
    kind = type(value)
    if kind in _SCALARS:
        make_key: Callable[[Any], object] = type
    elif is_tensor(value):
        make_key = _key_of_tensor
    elif is_image(value):
        make_key = _key_of_image
    else:
        make_key = _PLAIN[kind]
    return _key_makers.setdefault(kind, make_key)


def _key_of_tensor(tensor: Any) -> object:
    return type(tensor), tensor.shape, tensor.dtype, tensor.is_cpu or tensor.device, tensor.layout


def _key_of_image(image: Any) -> object:
    return image.mode, image.size


def _key_of_parts(parts: Any, depth: int = 3) -> object:
    kind = type(parts)
    if kind is list and (kinds := frozenset(map(type, parts))) <= _ITEMS and (len(kinds) == 1 or str not in kinds):
        return kinds, len(parts)
    if not depth or len(parts) > _MOST_PARTS:
        raise LookupError
    # The keys' types too, since 1, 1.0 and True are equal.
    keys: list[object] = [kind, *parts, *map(type, parts)] if kind is dict else [kind]
    for part in parts.values() if kind is dict else parts:
        make_key = _key_makers.get(type(part)) or _key_maker(part)
        keys.append(_key_of_parts(part, depth - 1) if make_key is _key_of_parts else make_key(part))
    return tuple(keys)


_PLAIN: dict[type, Callable[[Any], object]] = {
    np.ndarray: lambda array: (array.shape, array.dtype),
    **dict.fromkeys((str, bytes), lambda text: (type(text), len(text))),
    **dict.fromkeys((tuple, list, dict), _key_of_parts),
}
