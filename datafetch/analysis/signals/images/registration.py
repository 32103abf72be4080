"""Find how one picture was flipped, turned, cropped, padded or resized into another."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from PIL import Image

from datafetch.values.thumbnails import pixel_grids, planes_of

# A warp is a 3×3 matrix from a point of the new picture to the point of the old one, both as (x, y) in 0..1.
IDENTITY = np.eye(3)
_MIRROR_X, _MIRROR_Y = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]]), np.array([[1.0, 0, 0], [0, -1, 1], [0, 0, 1]])
_SWAP = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])
FLIPS = [
    one @ two @ three for one, two, three in product((IDENTITY, _SWAP), (IDENTITY, _MIRROR_Y), (IDENTITY, _MIRROR_X))
]
# Pictures are compared at this size, which shows a shift of a few percent and keeps a search to milliseconds.
_SIDE = 40
# Correlations: nothing has moved; this is surely the same picture; this is enough to believe a warp.
_UNMOVED, _SAME, _LIKELY = 0.99, 0.97, 0.85
# Where no warp is better, a correlation above this means a change of colours only.
_RECOLOURED = 0.6
# Edges part at a shift of a single pixel, so edges that correlate this well leave no doubt.
_SAME_EDGES = 0.95
# A warp may leave only this share of the mismatch that standing still leaves.
_MOST_LEFT = 0.3
# The least overlap for a correlation to mean anything, and for a window to count as placed.
_LEAST_KNOWN, _LEAST_OVERLAP = 0.25, 0.55
# Random crops stay within this change of aspect ratio, and a window of fewer pixels than this matches anywhere.
_MOST_STRETCH, _SMALLEST_WINDOW = 1.8, 6
# Resampling blends a mask's levels, so they are sorted into this many bands.
_BANDS = 8
# The sides of the crops that are tried, as shares of the picture's.
_CROP_SHARES = (0.3, 0.36, 0.43, 0.5, 0.58, 0.66, 0.74, 0.82, 0.91, 1.0)


class Plane:
    """A picture as one small grey plane."""

    def __init__(self, numbers: np.ndarray) -> None:
        while numbers.ndim > 3:
            numbers = numbers[0]
        self.height, self.width = self.size = planes_of(numbers[None]).shape[1:3]
        self.full = Image.fromarray(
            pixel_grids(numbers[None], *(min(side, 8 * _SIDE) for side in self.size))[0].mean(axis=2)
        )
        self.small = self.resized(_SIDE, _SIDE)
        self._source = Image.fromarray(self.resized(2 * _SIDE, 2 * _SIDE))

    def resized(self, width: int, height: int) -> np.ndarray:
        return np.asarray(self.full.resize((width, height), Image.Resampling.BILINEAR))

    def warped(self, warp: np.ndarray) -> np.ndarray:
        """The small plane after a warp, with NaN where the picture has nothing."""
        terms = tuple((warp[:2] * [1, 1, 2 * _SIDE]).ravel())
        size, kind = (2 * _SIDE, 2 * _SIDE), Image.Transform.AFFINE
        large = self._source.transform(size, kind, terms, Image.Resampling.BILINEAR, fillcolor=float("nan"))
        return np.asarray(large.reduce(2))


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Pearson's correlation of two planes, over the pixels that both have."""
    known = np.isfinite(one) & np.isfinite(other)
    if known.mean() < _LEAST_KNOWN:
        return 0.0
    one, other = (side[known].astype(np.float64) for side in (one, other))
    one, other = one - one.mean(), other - other.mean()
    scale = np.sqrt(one.dot(one) * other.dot(other))
    return float(one.dot(other) / scale) if scale > 0 else 0.0


def likeness(before: Plane, after: Plane, warp: np.ndarray) -> float:
    """How well a warp of the old picture matches the new one."""
    return correlation(before.warped(warp), after.small)


def stayed(before: Plane, after: Plane) -> float:
    """How sure it is that nothing moved. Colour ops keep either the tones or the edges."""
    edges = correlation(*(np.hypot(*np.gradient(plane.small)) for plane in (before, after)))
    return 1.0 if edges > _SAME_EDGES else max(abs(correlation(before.small, after.small)), edges)


def find_warp(before: Plane, after: Plane) -> np.ndarray | None:
    """The warp between two pictures: `IDENTITY` itself if only the size changed, and `None` if none is found."""
    still = stayed(before, after)
    if still > _UNMOVED:
        return IDENTITY
    best, score = IDENTITY, still
    for family in (_flips, _shifts, _turns, _crops):
        for warp in family(before, after):
            if (found := likeness(before, after, warp)) > score:
                best, score = warp, found
        if score > _SAME and best is not IDENTITY:
            break
    if best is not IDENTITY and score > _LIKELY and 1 - score < _MOST_LEFT * (1 - still):
        return best
    return IDENTITY if still > _RECOLOURED else None


def displacement(one: np.ndarray, other: np.ndarray) -> float:
    """How far apart two warps put the corners, as a share of the picture."""
    corners = np.array([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]])
    return float(np.linalg.norm((one - other) @ corners, axis=0).mean())


def _flips(before: Plane, after: Plane) -> Iterator[np.ndarray]:
    yield from FLIPS[1:]


def _turns(before: Plane, after: Plane) -> Iterator[np.ndarray]:
    to_pixels = np.array([[before.width, 0, -before.width / 2], [0, before.height, -before.height / 2], [0, 0, 1]])
    for angle in np.radians([*range(-45, 46, 2), *range(-177, 180, 5)]):
        turn = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
        yield np.linalg.inv(to_pixels) @ turn @ to_pixels


def _shifts(before: Plane, after: Plane) -> Iterator[np.ndarray]:
    """Crops, pads and shifts that keep the size of a pixel, and pads that are resized."""
    for flip in (IDENTITY, _MIRROR_X):
        yield from _placed(before, after, after.width / before.width, after.height / before.height, flip)
    longest = max(before.width, before.height)
    if before.width != before.height:
        yield from _placed(before, after, longest / before.width, longest / before.height, IDENTITY)


def _crops(before: Plane, after: Plane) -> Iterator[np.ndarray]:
    for width, height in product(_CROP_SHARES, repeat=2):
        stretch = width * before.width / (height * before.height) * after.height / after.width
        if 1 / _MOST_STRETCH < stretch < _MOST_STRETCH or width == height:
            yield from _placed(before, after, width, height, IDENTITY)


def _placed(before: Plane, after: Plane, width: float, height: float, flip: np.ndarray) -> Iterator[np.ndarray]:
    """The best place in the old picture for a window of this share of it, by normalised cross-correlation."""
    columns, rows = round(_SIDE * width), round(_SIDE * height)
    if not (min(columns, rows) >= _SMALLEST_WINDOW and max(columns, rows) <= 4 * _SIDE):
        return
    window = after.resized(columns, rows).astype(np.float64)[:, :: 1 if flip is IDENTITY else -1]
    # Lengths with small factors transform several times as fast.
    scene, size = before.small.astype(np.float64), tuple(-(-(_SIDE + side) // 16) * 16 for side in (rows, columns))
    scene, window = scene - scene.mean(), window - window.mean()
    ours = np.fft.rfft2(np.stack([np.ones_like(scene), scene, scene**2]), size)
    theirs = np.fft.rfft2(np.stack([np.ones_like(window), window, window**2]), size).conj()
    count, a, aa, b, bb, ab = np.fft.irfft2(ours[[0, 1, 2, 0, 0, 1]] * theirs[[0, 0, 0, 1, 2, 1]], size)
    with np.errstate(all="ignore"):
        scores = (ab - a * b / count) / np.sqrt((aa - a * a / count) * (bb - b * b / count))
    enough = count > _LEAST_OVERLAP * min(rows, _SIDE) * min(columns, _SIDE)
    top, left = np.unravel_index(np.where(enough & (np.abs(scores) < 1.001), scores, -1).argmax(), size)
    top, left = (at if at < _SIDE else at - length for at, length in zip((top, left), size, strict=True))
    yield np.array([[width, 0, left / _SIDE], [0, height, top / _SIDE], [0, 0, 1]]) @ flip


def association(image: np.ndarray, mask: np.ndarray) -> float:
    """The share of an image's variance that a mask's levels explain. Both are small planes."""
    spread = np.ptp(mask)
    if not spread or not image.std():
        return 0.0
    groups = np.rint((mask - mask.min()) / spread * (_BANDS - 1)).astype(int).ravel()
    centred = (image - image.mean()).ravel().astype(np.float64)
    sums, counts = np.bincount(groups, centred), np.bincount(groups)
    return float((sums**2 / np.maximum(counts, 1)).sum() / centred.dot(centred))
