"""Range, mean, spread and fingerprint of an array's numbers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import xxhash

# Blocks stay in the cache and keep float32 sums accurate.
_BLOCK = 1 << 16
_ONES = np.ones(_BLOCK, np.float32)
# Below this size exact float64 arithmetic costs next to nothing.
_SMALL = 4096
# An array with no more distinct numbers than this has all of them counted.
FEW = 64
_MOST_IDS, _MOST_ROWS = 1 << 20, 1024


class Statistics(NamedTuple):
    """Range, mean and population standard deviation are of the finite numbers."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    finite: int


def fingerprint(numbers: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).data)


def text_fingerprint(text: str | bytes) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace") if isinstance(text, str) else text)


def grid(numbers: np.ndarray, most: int) -> np.ndarray:
    """About `most` numbers, evenly spread. The step is odd, so that it does not stay in one column."""
    return np.asarray(numbers.flat[:: max(1, numbers.size // most) | 1])


def bad_rows(numbers: np.ndarray) -> tuple[int, ...] | None:
    if not numbers.ndim:
        return None
    bad = ~np.isfinite(numbers.reshape(len(numbers), -1)).all(axis=1)
    return tuple(np.flatnonzero(bad)[:_MOST_ROWS].tolist())


def tally(numbers: np.ndarray) -> tuple[int, tuple[tuple[float, int], ...]] | tuple[None, None]:
    """The distinct numbers of a mask, or the commonest of a sequence of ids. Nothing for a photo."""
    flat = numbers.reshape(-1)
    are_ids = flat.dtype.kind == "i" and flat.size <= _MOST_IDS
    if flat.dtype.kind == "c" or (not are_ids and len(np.unique(flat[:: flat.size // 512 | 1])) > FEW):
        return None, None
    values, counts = np.unique(flat, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: FEW if len(values) <= FEW else 4]
    return len(values), tuple((values[at].item() + 0, int(counts[at])) for at in commonest)


def statistics(numbers: np.ndarray) -> Statistics:
    flat = numbers.ravel(order="K")
    nan = inf = 0
    with np.errstate(all="ignore"):
        if flat.dtype.kind == "c":
            flat = np.abs(flat)
        elif flat.dtype.kind == "b":
            flat = flat.astype(np.uint8)
        elif flat.dtype.kind == "f" and flat.itemsize not in (4, 8):
            flat = flat.astype(np.float64)
        if flat.size:
            low, high = flat.min().item(), flat.max().item()
            if not (math.isfinite(low) and math.isfinite(high)):
                nan = int(np.count_nonzero(np.isnan(flat)))
                finite = flat[np.isfinite(flat)]
                inf, flat = flat.size - finite.size - nan, finite
                if flat.size:
                    low, high = flat.min().item(), flat.max().item()
        if not flat.size:
            return Statistics(None, None, None, None, nan, inf, 0)
        mean, std = (float(low), 0.0) if low == high else _moments(flat, max(abs(low), abs(high)))
    return Statistics(low, high, mean, std, nan, inf, flat.size)


def _moments(flat: np.ndarray, magnitude: float) -> tuple[float, float]:
    if flat.size > _SMALL and flat.dtype in (np.float32, np.uint8) and 1e-12 < magnitude < 1e12:
        total = squares = 0.0
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK].astype(np.float32, copy=False)
            total += float(block.dot(_ONES[: block.size]))
            squares += float(block.dot(block))
        mean = total / flat.size
        variance = squares / flat.size - mean * mean
        # Where the mean dwarfs the spread, the subtraction has cancelled the digits that matter.
        if variance > 0.01 * mean * mean:
            return mean, math.sqrt(variance)
    # Scaling by a power of two is exact, and keeps the squares of extreme numbers in range.
    scale = 2.0 ** (math.frexp(magnitude)[1] - 1)
    blocks = [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]
    mean = sum(float(np.divide(block, scale, dtype=np.float64).sum()) for block in blocks) / flat.size
    squares = sum(float(np.square(np.divide(block, scale, dtype=np.float64) - mean).sum()) for block in blocks)
    return mean * scale, math.sqrt(squares / flat.size) * scale
