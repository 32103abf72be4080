"""Shortcuts that only compiled code can take. `native.pyx` stands in for this module where it was built.

Each may decline, as all do here, and its caller then takes the general way to the same answer.
"""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Sums = tuple[float, float, float, float]

ROW = Struct("=idfff")


def clock() -> float:
    return perf_counter()


def write_row(rows: bytearray, at: int, sample: int, start: float, duration: float, own: float, decode: float) -> None:
    ROW.pack_into(rows, at, sample, start, duration, own, decode)


def remember(value: Any, look: T) -> T:
    """Hold `look` for `recall` to find, and give it back."""
    return look


def recall(value: Any) -> Any:
    """What was remembered for a value of the same outline."""
    return None


def tensor_grid(tensor: Any, most: int) -> bytes | None:
    """The shape's text, a bar, and the bytes of `statistics.grid`."""
    return None


def surely_finite(tensor: Any) -> bool:
    return False


def memory_of(tensor: Any) -> memoryview | None:
    """The numbers of a contiguous float32 or uint8 tensor. The view does not keep the tensor alive."""
    return None


def sums(flat: np.ndarray | memoryview) -> Sums | None:
    """The least and the greatest number, their sum and the sum of their squares. NaN spoils the sums."""
    return None


def pixel_sums(capsule: object, count: int, update: Callable[[memoryview], None]) -> Sums | None:
    """`sums` of the `count` RGB pixels of Pillow's Arrow array, whose bytes `update` gets piece by piece."""
    return None


def innards(obj: object) -> bytes | None:
    """The object's own memory, past its header."""
    return None
