"""The numbers that level `light` reads: a few of each sample, and one pass over the batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.describe import summarise
from datafetch.values.native import surely_finite, tensor_grid
from datafetch.values.statistics import grid, text_fingerprint
from datafetch.values.walk import is_vector, leaves

_PRINTED_NUMBERS = 64


def strided_fingerprint(value: Any) -> int:
    """Of a whole sample, by a few dozen numbers of each field."""
    parts = []
    for _, leaf in leaves(value):
        if type(leaf) is int or isinstance(leaf, (str, bytes)):
            parts.append(repr(leaf).encode())
            continue
        if (printed := tensor_grid(leaf, _PRINTED_NUMBERS)) is not None:
            parts.append(printed)
            continue
        try:
            if is_tensor(leaf) and not leaf.is_cpu:
                raise LookupError
            if hasattr(leaf, "size") or isinstance(leaf, float) or is_vector(leaf):
                numbers = numbers_of(leaf)
                if not numbers.dtype.hasobject:
                    parts += (repr(numbers.shape).encode(), grid(numbers, _PRINTED_NUMBERS).tobytes())
        except Exception:
            parts.append(type(leaf).__name__.encode())
    return text_fingerprint(b"|".join(parts))


def _surely_finite(numbers: np.ndarray) -> bool:
    """One fast pass. The squares of large finite numbers overflow, so `False` needs a second opinion."""
    if numbers.dtype.kind not in "fc":
        return True
    flat = numbers.ravel(order="K")
    return math.isfinite(abs(np.vdot(flat, flat)))


def is_finite(value: Any) -> bool | None:
    """Whether no field of a value is spoilt by NaN or inf. `None` if only a wait for a device could tell."""
    verdict: bool | None = True
    for path, leaf in leaves(value):
        if surely_finite(leaf):
            continue
        if is_tensor(leaf):
            if not (leaf.is_floating_point() or leaf.is_complex()):
                continue
            if not leaf.is_cpu:
                verdict = None
                continue
        elif not (isinstance(leaf, float | np.ndarray | np.floating) or is_vector(leaf)):
            continue
        try:
            if not _surely_finite(numbers_of(leaf)) and summarise(leaf, {}).fields[0]._replace(path=path).is_spoilt:
                return False
        except Exception:
            verdict = None
    return verdict
