"""Tell from their columns whether two splits were each scaled by their own figures."""

from __future__ import annotations

import numpy as np

from datafetch.analysis.lineage.versions import FieldVersion

# So many columns are compared, in a loader with at most so many numbers in them.
_MOST_COLUMNS, _MOST_NUMBERS = 16, 1 << 21
# A column with fewer distinct numbers holds categories. This share of the other columns must agree.
_CONTINUOUS, _NEARLY_ALL = 12, 0.75
# How exactly float32 keeps a bound, and a sum of squares for each number in it.
_EXACT_BOUND, _EXACT_SQUARES = 1e-6, 2e-5
# A bound that more than this share of the samples reach comes from clipping, or from scaling each sample by itself.
_MOST_AT_A_BOUND = 0.6


class Columns:
    """All numbers of the first columns of a loader's rows or windows, while they are few enough to hold."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._size = 0

    def add(self, version: FieldVersion) -> None:
        is_wanted = version.is_float and len(version.sample_shape) in (1, 2) and self._size <= _MOST_NUMBERS
        if not is_wanted or version.numbers is None:
            self._parts, self._size = [], _MOST_NUMBERS + 1
            return
        samples = version.numbers if version.is_batch else version.numbers[None]
        self._parts.append(samples.reshape(len(samples), -1, samples.shape[-1])[..., :_MOST_COLUMNS].copy())
        self._size += self._parts[-1].size

    def continuous(self) -> dict[int, np.ndarray]:
        """Each such column as samples × steps. There are none if each batch is centred by itself."""
        if len({part.shape[1:] for part in self._parts}) != 1:
            return {}
        if len(self._parts) > 1 and np.abs(self._parts[0].mean(axis=(0, 1))).max() < _EXACT_SQUARES:
            return {}
        columns = np.moveaxis(np.concatenate(self._parts).astype(np.float64), 2, 0)
        return {at: column for at, column in enumerate(columns) if len(np.unique(column)) >= _CONTINUOUS}


def scaled_apart(train: Columns, other: Columns) -> str | None:
    """What the columns do in both splits, if only a scaler that was fitted to each explains it."""
    ours, theirs = train.continuous(), other.continuous()
    pairs = [(ours[at], theirs[at]) for at in ours if at in theirs]
    if not pairs:
        return None
    if np.mean([_is_standardised(one) and _is_standardised(two) for one, two in pairs]) >= _NEARLY_ALL:
        return "have a mean of exactly 0 and a spread of exactly 1"
    if np.mean([_share_a_bound(sign * one, sign * two) for one, two in pairs for sign in (1, -1)]) >= _NEARLY_ALL:
        return "span exactly the scaler's range"
    return None


def _is_standardised(column: np.ndarray) -> bool:
    """Windows hold each number of their series several times, and the last not at all. That one is minus their sum."""
    if column.shape[1] == 1:
        numbers, is_centred = column, abs(column.mean()) < _EXACT_SQUARES
    else:
        numbers = np.unique(column)
        numbers, is_centred = np.append(numbers, -numbers.sum()), 2 * numbers.size < column.size
    squares, count = np.square(numbers).sum(), numbers.size
    return bool(is_centred and min(abs(squares - count), abs(squares - count + 1)) < _EXACT_SQUARES * count)


def _share_a_bound(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether a single number of each is at 0, 1 or -1 as their highest, while their next highest differ."""
    (our_next, top), (their_next, their_top) = np.unique(one)[-2:], np.unique(other)[-2:]
    is_shared = min(abs(top - bound) + abs(their_top - bound) for bound in (-1, 0, 1)) < _EXACT_BOUND
    most = [min(2 * side.shape[1], _MOST_AT_A_BOUND * len(side)) for side in (one, other)]
    is_rare = all((side == side.max()).sum() <= limit for side, limit in zip((one, other), most, strict=True))
    return bool(is_shared and is_rare and abs(our_next - their_next) > _EXACT_BOUND)
