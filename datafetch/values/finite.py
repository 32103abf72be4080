"""Whether a batch holds NaN or inf anywhere, in one pass over its numbers."""

from __future__ import annotations

from typing import Any

from datafetch.interrupts import faults
from datafetch.values.arrays import is_tensor
from datafetch.values.describe import summarise
from datafetch.values.statistics import may_be_non_finite
from datafetch.values.walk import Cut, all_leaves, is_unread


def is_finite(value: Any) -> bool | None:
    """Whether no field of a value is spoilt by NaN or inf, however wide or deep it is.

    `None` means that a part is lazy, could not be read, or is on a device, for which this never waits.
    """
    verdict: bool | None = True
    for path, leaf in all_leaves(value):
        try:
            if type(leaf) is Cut or is_unread(leaf):
                verdict = None
            elif is_tensor(leaf) and not leaf.is_cpu:
                if leaf.is_floating_point() or leaf.is_complex():
                    verdict = None
            elif may_be_non_finite(leaf) and summarise(leaf, {}).fields[0]._replace(path=path).is_spoilt:
                return False
        except faults():
            verdict = None
    return verdict
