"""How the numbers of a field after a step relate to those before it, by the numbers or by the op's settings."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.entry import OpInfo
from datafetch.values.summary import Field

Pair = tuple[np.ndarray, np.ndarray]

# So many numbers are enough to fit a line and to see a wrap, and few enough to do so for every sample.
_MOST_NUMBERS = 8192
# No usual image has more channels than RGBA.
MOST_CHANNELS = 4
# Two lines are the same within this share, which allows for the rounding of bytes and half floats.
_SAME_LINE = 0.02
# A line fits if it leaves no more than this share of the output's spread unexplained.
_MOST_RESIDUAL = 0.01


class Affine(NamedTuple):
    """`after = slope * before + shift`, for each channel or column."""

    slope: np.ndarray
    shift: np.ndarray

    def is_like(self, other: Affine) -> bool:
        return self.slope.shape == other.slope.shape and all(
            np.allclose(mine, theirs, rtol=_SAME_LINE, atol=1e-3 * max(1.0, np.abs(theirs).max()))
            for mine, theirs in zip(self, other, strict=True)
        )


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """The axis that holds the channels of an image, or of a batch of images."""
    if len(shape) < 3:
        return None
    return len(shape) - 1 if shape[-1] <= MOST_CHANNELS else len(shape) - 3 if shape[-3] <= MOST_CHANNELS else None


def channel_count(shape: tuple[int, ...]) -> int:
    """How many channels an image or a batch of images has, and 0 for any other array."""
    axis = channel_axis(shape)
    return 0 if axis is None else shape[axis]


def is_comparison(version: FieldVersion) -> bool:
    """Whether a statement made it by comparing, as `(depth > 0).float()` makes a mask of a picture."""
    return version.step.is_statement and syntax_of(version.step.line).compares


def side_by_side(version: FieldVersion) -> Pair | None:
    """Some numbers of a version's parent and the same ones of the version, as float64 with a row for each channel.

    It is `None` without values, where the step resized the field, or where a number is not finite.
    """
    parent, value = version.parent, version.value
    if parent is None or parent.value is None or value is None or parent.field.size != version.field.size:
        return None
    key = (side_by_side, version.field.path, parent.field.fingerprint, parent.shape)
    if key not in value.measurements:
        value.measurements[key] = paired(parent.numbers, version.numbers)
    pair: Pair | None = value.measurements[key]
    return pair


def paired(before: np.ndarray | None, after: np.ndarray | None) -> Pair | None:
    """As `side_by_side`, for any two arrays."""
    if before is None or after is None:
        return None
    one, other = _some_by_channel(before), _some_by_channel(after)
    return (one, other) if one.shape == other.shape and np.isfinite(one).all() and np.isfinite(other).all() else None


def _some_by_channel(numbers: np.ndarray) -> np.ndarray:
    axis = channel_axis(numbers.shape)
    rows = numbers.reshape(1, -1) if axis is None else np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
    # The step is odd, so that it does not stay in one column.
    return rows[:, :: rows.size // _MOST_NUMBERS | 1].astype(np.float64, order="C")


def fit(before: np.ndarray, after: np.ndarray) -> Affine | None:
    """The line that gives each row of `after` from that of `before`, if there is one. Constant rows are left out."""
    centred = before - before.mean(axis=1, keepdims=True)
    spread = (centred**2).mean(axis=1)
    varies = spread > 1e-12 * (before**2).mean(axis=1)
    if 2 * varies.sum() < len(varies):
        return None
    before, after, centred = before[varies], after[varies], centred[varies]
    slope = (centred * after).mean(axis=1) / spread[varies]
    shift = after.mean(axis=1) - slope * before.mean(axis=1)
    residual = (after - slope[:, None] * before - shift[:, None]).std(axis=1)
    return Affine(slope, shift) if (residual <= _MOST_RESIDUAL * after.std(axis=1)).all() and slope.all() else None


def fit_summaries(before: Field, after: Field, tolerance: float = _MOST_RESIDUAL) -> Affine | None:
    """Without values: a rising line that takes the minimum, the mean and the maximum where they went."""
    if not (before.std and after.std) or before.finite != after.finite:
        return None
    slope = after.std / before.std
    figures = ((before.min, after.min), (before.max, after.max), (before.mean, after.mean))
    shifts = [(late or 0) - slope * (early or 0) for early, late in figures]
    is_line = max(shifts) - min(shifts) <= tolerance * after.std
    return Affine(np.array([slope]), np.array([shifts[2]])) if is_line else None


class Norm(NamedTuple):
    """The constants of an op that computes `(x / top - mean) / std`."""

    op: str
    mean: np.ndarray
    std: np.ndarray
    top: float


def norm_of(op: OpInfo | None) -> Norm | None:
    """The op's constants, if it has a mean and a spread. An op that adds noise has them too, but is passed over."""
    if op is None or "nois" in op.name.lower() or op.settings.get("normalization") not in (None, "standard"):
        return None
    for names in (("mean", "std"), ("subtrahend", "divisor"), ("image_mean", "image_std")):
        try:
            mean, std = (np.asarray(op.settings[name], np.float32).reshape(-1) for name in names)
            top = float(op.settings.get("max_pixel_value") or 1)
        except (KeyError, TypeError, ValueError):
            continue
        if mean.size and np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all():
            return Norm(op.name, mean, std, top)
    return None
