"""How the numbers of a field after an op relate to those before it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datafetch.analysis.items import Item

# Enough to fit a line and to see a wrap, and few enough to do so for hundreds of samples.
_MOST = 8192


class Affine(NamedTuple):
    """`after = slope * before + shift`, for each channel or column."""

    slope: np.ndarray
    shift: np.ndarray

    def is_like(self, other: Affine) -> bool:
        return self.slope.shape == other.slope.shape and all(
            np.allclose(mine, theirs, rtol=0.02, atol=1e-3 * max(1.0, np.abs(theirs).max()))
            for mine, theirs in zip(self, other, strict=True)
        )


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Of an image or a batch of them."""
    if len(shape) < 3:
        return None
    return len(shape) - 1 if shape[-1] <= 4 else len(shape) - 3 if shape[-3] <= 4 else None


def is_picture(item: Item) -> bool:
    shape = item.shape[item.is_batch :]
    return len(shape) >= 2 and sorted(shape)[-2] >= 8


def side_by_side(before: Item, after: Item) -> tuple[np.ndarray, np.ndarray] | None:
    """Corresponding numbers as float64, a row for each channel. `None` if the op moved or resized them."""
    if before.field.size != after.field.size or before.numbers is None or after.numbers is None:
        return None
    rows = []
    for numbers in (before.numbers, after.numbers):
        axis = channel_axis(numbers.shape)
        rows.append(
            numbers.reshape(1, -1) if axis is None else np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
        )
    if rows[0].shape != rows[1].shape:
        return None
    step = rows[0].size // _MOST | 1
    one, other = (row[:, ::step].astype(np.float64) for row in rows)
    return (one, other) if np.isfinite(one).all() and np.isfinite(other).all() else None


def fit(before: np.ndarray, after: np.ndarray) -> Affine | None:
    """The line that gives each row of `after` from that of `before`, if there is one."""
    with np.errstate(all="ignore"):
        centred = before - before.mean(axis=1, keepdims=True)
        spread = (centred**2).mean(axis=1)
        varies = spread > 1e-12 * (before**2).mean(axis=1)
        if varies.mean() < 0.5:
            return None
        before, after, centred = before[varies], after[varies], centred[varies]
        slope = (centred * after).mean(axis=1) / spread[varies]
        shift = after.mean(axis=1) - slope * before.mean(axis=1)
        residual = (after - slope[:, None] * before - shift[:, None]).std(axis=1)
        return Affine(slope, shift) if (residual <= 0.01 * after.std(axis=1)).all() and slope.all() else None
