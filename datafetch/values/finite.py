"""Whether a batch holds NaN or inf, in one pass over its numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.describe import summarise
from datafetch.values.walk import is_vector, leaves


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
