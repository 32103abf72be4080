"""Hold on to a batch's numbers without copying them, and without keeping the batch's own objects alive."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any

from datafetch.values.arrays import is_tensor
from datafetch.values.walk import MAX_DEPTH, is_vector, leaves


def aliased(batch: Any) -> tuple[Any, int]:
    """A batch whose tensors share their memory with those of `batch`, and the bytes of that memory.

    The containers are new, so that it does not matter if a step pops a key. Objects of other classes are held as is.
    """
    return _aliased(batch, MAX_DEPTH), sum(_bytes_of(leaf) for _, leaf in leaves(batch))


def _bytes_of(leaf: Any) -> int:
    if is_tensor(leaf):
        return int(leaf.numel() * leaf.element_size())
    return int(leaf.nbytes) if type(leaf).__module__ == "numpy" else 0


def _aliased(value: Any, depth: int) -> Any:
    kind = type(value)
    if is_tensor(value):
        return value.detach()
    if not depth:
        return value
    if kind is dict:
        return {key: _aliased(item, depth - 1) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(value if is_vector(value) else [_aliased(item, depth - 1) for item in value])
    if isinstance(value, UserDict):  # transformers' BatchEncoding is one
        alias = copy.copy(value)
        alias.data = _aliased(value.data, depth)
        return alias
    return value
