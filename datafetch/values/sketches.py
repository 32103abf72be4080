"""Sketch samples, so that near twins can be found: a thumbnail, the start of a row, or hashes of a window's stretches.

Each function takes a stack of samples of one shape, and gives arrays with a row for each.
"""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from datafetch.values.fields.roles import is_planar
from datafetch.values.thumbnails import POINTS, cell_means, pixel_grids

KINDS = frozenset(("picture", "row", "window"))
THUMBNAIL_SIDE, ROW_WIDTH, STRETCHES = 8, 24, 8
# A photo has at least this side, and no one level covers this share of it. Digits and drawn shapes are plainer.
_SHORTEST_PHOTO, _MOST_BACKGROUND = 32, 0.25
_FEWEST_COLUMNS = 6
# A stretch has about 8 numbers and at least 6. It covers at least an eighth of a window's steps, but at most 16.
_NUMBERS_IN_A_STRETCH, _FEWEST_NUMBERS, _SHARE_OF_STEPS, _MOST_STEPS = 8, 6, 8, 16
_LARGEST_WINDOW = 1 << 18
# A window with this share of distinct numbers, or so many of them, never repeats a stretch by chance.
_VARIED_SHARE, _VARIED = 0.75, 16
_ODD, _NO_HASH = np.uint64(0x9E3779B97F4A7C15), np.uint64(2**64 - 1)

# The columns of `records.sketches.LAYOUTS` that are a sketch's own, and under "is_made" which samples have one.
Sketch = dict[str, np.ndarray]


def sketches_of(stack: np.ndarray, kinds: Container[str]) -> dict[str, Sketch]:
    """Those of these kinds of sketch that the samples' shape allows."""
    found, shape = {}, stack.shape[1:]
    if "picture" in kinds and is_planar(shape):
        found["picture"] = _thumbnails(stack)
    if "row" in kinds and len(shape) == 1 and shape[0] >= _FEWEST_COLUMNS:
        chosen = stack[:, :: max(1, shape[0] // ROW_WIDTH)][:, :ROW_WIDTH]
        vectors = np.zeros((len(stack), ROW_WIDTH), np.float32)
        vectors[:, : chosen.shape[1]] = chosen
        found["row"] = {"is_made": np.ones(len(stack), bool), "vector": vectors}
    axes = [size for size in shape if size > 1]
    if "window" in kinds and len(axes) in (1, 2) and math.prod(axes) <= _LARGEST_WINDOW:
        found["window"] = _stretches(stack.reshape(len(stack), *axes))
    return found


def _thumbnails(pictures: np.ndarray) -> Sketch:
    """Whether each is a photo, and its grey thumbnail without brightness and contrast."""
    side = THUMBNAIL_SIDE * POINTS
    colours = pixel_grids(pictures, side, side)
    grey = colours @ np.ones(colours.shape[-1], np.float32)
    cells = cell_means(grey).reshape(len(grey), -1)
    cells -= cells.mean(axis=1, keepdims=True)
    peaks = np.abs(cells).max(axis=1, keepdims=True)
    is_flat = (grey[:, 1:] == grey[:, :-1]).sum(axis=(1, 2)) > _MOST_BACKGROUND * side * side
    is_photo = ~is_flat & (sorted(pictures.shape[1:])[-2] >= _SHORTEST_PHOTO)
    vectors = np.rint(cells * (127 / np.where(peaks > 0, peaks, 1))).astype(np.int8)
    return {"is_made": peaks[:, 0] > 0, "is_rich": is_photo, "vector": vectors}


def _stretches(series: np.ndarray) -> Sketch:
    """Whether each is varied, and the lowest hashes of its stretches with their starts.

    Two windows that overlap mostly share their lowest hashes. Time may run along either axis.
    """
    count, are_ids = len(series), series.dtype.kind != "f"
    bits = series.astype(np.float64).view(np.uint64)
    ways = [bits[..., None]] if bits.ndim == 2 else [bits, bits.swapaxes(1, 2)]
    most, samples = STRETCHES // len(ways), np.arange(count)[:, None]
    hashes, starts = np.zeros((2, count, len(ways), most), np.uint32)
    for at, steps in enumerate(ways):
        found = _hashes(steps, are_ids=are_ids)
        places = np.argpartition(found, min(most, found.shape[1]) - 1)[:, :most]
        lowest = found[samples, places]
        hashes[:, at, : places.shape[1]] = (lowest.astype(np.uint32) | 1) * (lowest != _NO_HASH)
        starts[:, at, : places.shape[1]] = places
    is_varied = np.zeros(count, bool)
    if not are_ids:
        some = np.sort(series.reshape(count, -1)[:, :256])
        is_varied = (some[:, 1:] != some[:, :-1]).sum(axis=1) + 1 >= min(_VARIED_SHARE * some.shape[1], _VARIED)
    columns = {"hashes": hashes.reshape(count, -1), "starts": starts.reshape(count, -1)}
    return {"is_made": np.any(columns["hashes"], axis=1), "is_rich": is_varied, **columns}


def _hashes(steps: np.ndarray, *, are_ids: bool) -> np.ndarray:
    """The hash of the stretch at each start, if its numbers keep changing. Padding and silence have `_NO_HASH`."""
    samples, count, channels = steps.shape
    length = max(count // _SHARE_OF_STEPS, math.ceil((1 + are_ids) * _NUMBERS_IN_A_STRETCH / channels), 2)
    length = min(length, _MOST_STEPS, count - 1)
    if length < 2 or length * channels < _FEWEST_NUMBERS:
        return np.full((samples, 1), _NO_HASH)
    of_step = _mixed(_mixed(steps) + np.arange(channels, dtype=np.uint64)).sum(axis=2, dtype=np.uint64)
    pairs = np.zeros((2, samples, count), np.uint64)
    pairs[0, :, 1:] = _mixed(of_step[:, :-1] * _ODD + of_step[:, 1:])
    pairs[1, :, 1:] = of_step[:, :-1] != of_step[:, 1:]
    totals = pairs.cumsum(axis=2)
    hashes, changes = totals[..., length - 1 :] - totals[..., : count - length + 1]
    return np.where(changes >= math.ceil(_VARIED_SHARE * (length - 1)), hashes, _NO_HASH)


def _mixed(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> np.uint64(32)) * _ODD
    return np.asarray(bits ^ bits >> np.uint64(29))
