"""Small helpers of the recorder."""

from __future__ import annotations

from struct import Struct
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

ROW = Struct("=idfff")


def clock() -> float:
    return perf_counter()


def write_row(rows: bytearray, at: int, sample: int, start: float, duration: float, own: float, decode: float) -> None:
    ROW.pack_into(rows, at, sample, start, duration, own, decode)


def remember(value: Any, look: T) -> T:
    """Hold `look` for `recall` to find, and give it back."""
    return look


def recall(value: Any) -> Any:
    """What was remembered for a value of the same spec."""
    return None
