"""Range, mean, spread and fingerprint of an array's numbers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datafetch.compiled import kernels
from datafetch.values.arrays import arrow_pixels, is_image, is_tensor, numbers_of
from datafetch.values.views import blocks, overlaps, without_repeats
from datafetch.values.walk import is_series, is_vector

# Blocks stay in the cache and keep float32 sums accurate.
_BLOCK = 1 << 16
_ONES = np.ones(_BLOCK, np.float32)
# Below this size exact float64 arithmetic costs next to nothing.
SMALL = 4096
# An array with no more distinct numbers than this has all of them counted.
FEW = 64
_MOST_IDS, _MOST_ROWS = 1 << 20, 1024
_MAY_HOLD_FLOATS = (np.ndarray, float, complex, np.inexact)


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
    """A hash of the array's bytes in C order."""
    if numbers.flags.c_contiguous:
        return xxhash.xxh3_64_intdigest(numbers.ravel().view(np.uint8).data)
    digest = xxhash.xxh3_64()
    for block in blocks(numbers):
        digest.update(block.view(np.uint8).data)
    return digest.intdigest()


def row_fingerprints(rows: np.ndarray) -> list[int]:
    """The `fingerprint` of each row of a contiguous table."""
    return list(map(xxhash.xxh3_64_intdigest, rows.view(np.uint8)))


def text_fingerprint(text: str | bytes) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace") if isinstance(text, str) else text)


def grid(numbers: np.ndarray, most: int) -> np.ndarray:
    """About `most` numbers, evenly spread. The step is odd, so that it does not stay in one column."""
    step = numbers.size // most | 1
    return numbers.ravel()[::step] if numbers.flags.c_contiguous else np.asarray(numbers.flat[::step])


def bad_rows(numbers: np.ndarray) -> tuple[int, ...] | None:
    """The first positions along the first axis that hold NaN or inf."""
    if not numbers.ndim:
        return None
    once = without_repeats(numbers)
    if overlaps(once):
        bad = np.array([not all(np.isfinite(block).all() for block in blocks(row)) for row in once])
    else:
        bad = ~np.isfinite(once).all(axis=tuple(range(1, once.ndim)))
    if len(once) < len(numbers):
        bad = bad.repeat(min(len(numbers), _MOST_ROWS))
    return tuple(np.flatnonzero(bad)[:_MOST_ROWS].tolist())


def may_be_non_finite(leaf: Any) -> bool:
    """A quick test of one leaf for NaN and inf. It is also true of finite numbers whose squares overflow."""
    if type(leaf) is float:
        return not math.isfinite(leaf)
    if is_tensor(leaf):
        has_floats = leaf.dtype.is_floating_point or leaf.dtype.is_complex
    elif is_image(leaf):
        has_floats = leaf.mode == "F"
    elif isinstance(leaf, list | tuple):
        has_floats = is_vector(leaf) and not isinstance(leaf[0], str)
    else:
        has_floats = isinstance(leaf, _MAY_HOLD_FLOATS) or is_series(leaf)
    if not has_floats or (numbers := numbers_of(leaf)).dtype.kind not in "fc":
        return False
    numbers = without_repeats(numbers)
    pieces = blocks(numbers) if overlaps(numbers) else [numbers.ravel(order="K")]
    return not all(math.isfinite(abs(np.vdot(piece, piece))) for piece in pieces)


def tally(numbers: np.ndarray) -> tuple[int, tuple[tuple[float, int], ...]] | tuple[None, None]:
    """Count the distinct numbers of a mask or a sequence of ids, and list the commonest. A photo is not counted."""
    once = without_repeats(numbers)
    if overlaps(once):
        return None, None
    flat, repeats = once.ravel(order="K"), numbers.size // once.size
    are_ids = flat.dtype.kind == "i" and flat.size <= _MOST_IDS
    if flat.dtype.kind == "c" or (not are_ids and _has_many_values(flat[:: flat.size // 512 | 1])):
        return None, None
    values, counts = np.unique(flat, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: FEW if len(values) <= FEW else 4]
    return len(values), tuple((values[at].item() + 0, int(counts[at]) * repeats) for at in commonest)


def _has_many_values(some: np.ndarray) -> bool:
    # For a few hundred numbers a set is much quicker than np.unique. To a set, though, no NaN equals another.
    return len(set(some[some == some].tolist())) > FEW


def statistics(numbers: np.ndarray) -> Statistics:
    """The statistics of an array of any numeric dtype. Complex numbers count by their magnitudes."""
    if not numbers.flags.forc:
        if (once := without_repeats(numbers)).size < numbers.size:
            found, repeats = statistics(once), numbers.size // once.size
            return found._replace(nan=found.nan * repeats, inf=found.inf * repeats, finite=found.finite * repeats)
        if overlaps(numbers):
            return pooled(list(map(statistics, blocks(numbers))))
    flat = numbers.ravel(order="K")
    if flat.size > SMALL and (module := kernels()) and (quick := _from_sums(module.array_sums(flat), flat.size)):
        return quick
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
        magnitude = max(-low, high)
        mean, std = (float(low), 0.0) if low == high else _in_float32(flat, magnitude) or _in_float64(flat, magnitude)
    return Statistics(low, high, mean, std, nan, inf, flat.size)


def rgb_statistics(image: Any, size: int) -> tuple[int, Statistics] | None:
    """The fingerprint and statistics of an RGB image of `size` numbers, read in place. `None` if it cannot be."""
    if size <= SMALL or (module := kernels()) is None or (pixels := arrow_pixels(image)) is None:
        return None
    digest = xxhash.xxh3_64()
    found = _from_sums(module.pixel_sums(pixels, digest.update), size)
    return (digest.intdigest(), found) if found else None


def _from_sums(found: tuple[float, float, float, float] | None, count: int) -> Statistics | None:
    """Statistics from the extension's range and sums. `None` if those are not finite, or not accurate enough."""
    if found is None:
        return None
    low, high, total, squares = found
    moments = _moments(total, squares, count) if _fits_float32(high if high > -low else -low) else None
    return tuple.__new__(Statistics, (low, high, *moments, 0, 0, count)) if moments else None


def pooled(parts: list[Statistics]) -> Statistics:
    """The statistics of an array, from those of its parts."""
    nan, inf = sum(part.nan for part in parts), sum(part.inf for part in parts)
    if not (measured := [part for part in parts if part.finite]):
        return Statistics(None, None, None, None, nan, inf, 0)
    lows, highs, means, stds, *_, counts = zip(*measured, strict=True)
    low, high, count = min(lows), max(highs), sum(counts)
    shares = [one / count for one in counts]
    mean = math.fsum(one * share for one, share in zip(means, shares, strict=True))
    # hypot, since the squares of extreme numbers overflow.
    spreads = (math.hypot(std, one - mean) * share**0.5 for std, one, share in zip(stds, means, shares, strict=True))
    return Statistics(low, high, *((float(low), 0.0) if low == high else (mean, math.hypot(*spreads))), nan, inf, count)


def _in_float32(flat: np.ndarray, magnitude: float) -> tuple[float, float] | None:
    """The mean and standard deviation from float32 sums, or `None` where those are not accurate enough."""
    if flat.size <= SMALL or flat.dtype.char not in "fB" or not _fits_float32(magnitude):
        return None
    total = squares = 0.0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float32, copy=False)
        total += float(block.dot(_ONES[: block.size]))
        squares += float(block.dot(block))
    return _moments(total, squares, flat.size)


def _fits_float32(magnitude: float) -> bool:
    return 1e-12 < magnitude < 1e12


def _moments(total: float, squares: float, count: int) -> tuple[float, float] | None:
    mean = total / count
    variance = squares / count - mean * mean
    # Where the mean dwarfs the spread, the subtraction has cancelled the digits that matter.
    return (mean, math.sqrt(variance)) if variance > 0.01 * mean * mean else None


def _in_float64(flat: np.ndarray, magnitude: float) -> tuple[float, float]:
    # Scaling by a power of two is exact, and keeps the squares of extreme numbers in range.
    scale = 2.0 ** (math.frexp(magnitude)[1] - 1)
    mean = squares = 0.0
    for start in range(0, flat.size, _BLOCK):
        block = np.divide(flat[start : start + _BLOCK], scale, dtype=np.float64)
        own = float(np.add.reduce(block)) / block.size
        block -= own
        # Each block's spread is about its own mean; the step between the means adds the rest.
        step, share = own - mean, block.size / (start + block.size)
        squares += float(np.add.reduce(np.square(block, out=block))) + step * step * start * share
        mean += step * share
    return mean * scale, math.sqrt(squares / flat.size) * scale
