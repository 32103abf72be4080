"""A cheap fingerprint of a sample, from a few of its numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import is_array, is_tensor, numbers_of
from datafetch.values.statistics import grid, text_fingerprint
from datafetch.values.walk import is_series, is_vector, leaves

_NUMBERS_PER_FIELD = 64


def strided_fingerprint(value: Any) -> int:
    """Hash a sample by a few dozen numbers of each field. Saved captures hold these, so the result must not change."""
    parts = []
    for _, leaf in leaves(value):
        if type(leaf) is int or isinstance(leaf, (str, bytes)):
            parts.append(repr(leaf).encode())
            continue
        try:
            if is_tensor(leaf) and not leaf.is_cpu:
                raise LookupError
            if is_array(leaf) or isinstance(leaf, float | np.generic) or is_vector(leaf) or is_series(leaf):
                numbers = numbers_of(leaf)
                if not numbers.dtype.hasobject:
                    parts += (repr(numbers.shape).encode(), grid(numbers, _NUMBERS_PER_FIELD).tobytes())
        except faults():
            parts.append(type(leaf).__name__.encode())
    return text_fingerprint(b"|".join(parts))


def is_strided_whole(leaf: Any) -> bool:
    """Whether `strided_fingerprint` depends on all of the contents of this leaf in host memory."""
    if type(leaf) is int or isinstance(leaf, str | bytes):
        return True
    if not (is_array(leaf) or isinstance(leaf, float | np.generic) or is_vector(leaf) or is_series(leaf)):
        return False
    numbers = numbers_of(leaf)
    return not numbers.dtype.hasobject and grid(numbers, _NUMBERS_PER_FIELD).size == numbers.size
