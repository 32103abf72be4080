"""What holds for nearly all samples of a loader, learnt from the first ones, and the step that broke it in the rest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product, takewhile
from typing import ClassVar, NamedTuple

import numpy as np

from datafetch.analysis.checks.wording import field_name, shape_text, span
from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.values.fields.roles import Kind, is_planar
from datafetch.values.summary import Field
from datafetch.values.walk import Path, name_of

# No more than this share of the samples are "a few".
FEW = 0.1
_MOST_FIELDS = 8
# Lengths that agree prove something only if they take this many values.
_FEWEST_LENGTHS = 4
# A peak is on another scale if it is 16 times the highest of the rest, and those stay within 8 times their median.
# In a table, whose columns may be sparse, it takes 100 times to be sure.
_OTHER_SCALE, _TIGHT, _SURELY_OTHER_SCALE = 16, 8, 100
# A length is out of proportion if it is off by a factor of 3.
_DISPROPORTION = 3
# A length of 0 is the tail of the distribution where lengths reach down to 2, or for a target to 7.
_SHORTEST_INPUT, _SHORTEST_TARGET = 3, 8
_PER_ITEM_TARGETS = (Kind.LABEL, Kind.MASK, Kind.ATTENTION, Kind.POSITIONS)


class Extent(NamedTuple):
    """All that an invariant reads of a field. The screen has it too, but for the length of a text."""

    shape: tuple[int, ...]
    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, field: Field) -> Extent:
        return cls(field.shape or (), field.min or 0, field.max or 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


@dataclass(eq=False)
class Invariant:
    """Something about one or two fields. A sample breaks it if its `score` reaches `limit`."""

    paths: tuple[Path, ...]
    is_sure: bool  # whether breaking it can hardly be meant
    limit: float = 1
    usual: float = 0  # the highest score of the samples that keep it
    may_be_augmented: ClassVar[bool] = False  # whether an op that applies by chance may break it on purpose

    @property
    def halfway(self) -> float:
        return (self.usual + self.limit) / 2

    def score(self, *extents: Extent) -> float:
        raise NotImplementedError

    def breach(self, *extents: Extent) -> str:
        """What a step does to a sample that breaks it, with the invariant. `{samples}` stands for which they are."""
        raise NotImplementedError

    def culprit(self, sample: SampleTrace) -> FieldVersion:
        """The version since which it is broken. This is the last one to change a size."""
        return max((since_its_size(sample.final[path]) for path in self.paths), key=lambda one: one.turn)


class NotEmpty(Invariant):
    def score(self, *extents: Extent) -> float:
        return float(not extents[0].size)

    def breach(self, *extents: Extent) -> str:
        shape = shape_text(extents[0].shape)
        return f"leaves {field_name(self.paths[0])} empty ({shape}) in {{samples}}. It is empty in no other sample."

    def culprit(self, sample: SampleTrace) -> FieldVersion:
        # An empty array has no content to follow, so its shape must do.
        final = sample.final[self.paths[0]]
        return next((one for one in sample.versions if one.shape and one.shape == final.shape), final)


@dataclass(eq=False)
class SameRange(Invariant):
    may_be_augmented = True
    low: float = 0
    high: float = 0
    has_floor: bool = False  # whether it is an image that is never negative
    typical: FieldVersion | None = None

    def score(self, *extents: Extent) -> float:
        """The logarithm of how far the peak passes the usual one. Half of it below a floor of 0 is at the limit."""
        (extent,), peak = extents, max(-self.low, self.high)
        if self.has_floor and extent.low < -peak / 2:
            return self.limit
        return math.log(max(extent.peak / peak, 1))

    def breach(self, *extents: Extent) -> str:
        return (
            f"gives {field_name(self.paths[0])} another range, such as {span(*extents[0][1:])}, in {{samples}}. "
            f"The other samples stay within {span(self.low, self.high)}."
        )

    def culprit(self, sample: SampleTrace) -> FieldVersion:
        usual = {one.step.key: Extent.of(one.field) for one in self.typical.history()} if self.typical else {}

        def is_odd(version: FieldVersion) -> bool:
            own, other = Extent.of(version.field), usual.get(version.step.key)
            return other is None or own.peak > _TIGHT * other.peak or own.low < 0 <= other.low

        final, *earlier = sample.final[self.paths[0]].lineage()
        return [final, *takewhile(is_odd, earlier)][-1]


@dataclass(eq=False)
class InProportion(Invariant):
    ratio: float = 1  # of the first field's size to the second's
    median: float = 0  # of the first field's size

    def score(self, *extents: Extent) -> float:
        one, other = (extent.size if extent.shape else 0 for extent in extents)
        # A word in two seconds of silence is out of proportion too, but by less than half a usual sample's length.
        excess = one - other * self.ratio
        if not (one and other) or abs(excess) < self.median / 2:
            return 0
        return abs(math.log(one / other / self.ratio))

    def breach(self, *extents: Extent) -> str:
        (one, other), times = map(name_of, self.paths), extents[0].size / extents[1].size / self.ratio
        if times < 1:
            one, other, times = other, one, 1 / times
        return (
            f"leaves the field {one} {times:.0f} times as long as the length of {other} calls for, in {{samples}}. In "
            "the other samples they are in proportion."
        )


@dataclass(eq=False)
class SameLength(Invariant):
    axes: tuple[tuple[int, ...], ...] = ()  # of each field, counted from the end
    reason: str = "They agree in the other samples."

    def lengths(self, extents: Sequence[Extent]) -> list[tuple[int, ...]]:
        pairs = zip(extents, self.axes, strict=True)
        return [tuple(one.shape[axis] for axis in axes) for one, axes in pairs if len(one.shape) >= -axes[0]]

    def score(self, *extents: Extent) -> float:
        return float(len(set(self.lengths(extents))) > 1)

    def breach(self, *extents: Extent) -> str:
        names, lengths = map(name_of, self.paths), map(shape_text, self.lengths(extents))
        return (
            f"leaves the fields {' and '.join(names)} with unlike lengths, such as {' and '.join(lengths)}, in "
            f"{{samples}}. {self.reason}"
        )


def since_its_size(final: FieldVersion) -> FieldVersion:
    """The earliest version from which a field's size has not changed."""
    return list(takewhile(lambda one: Extent.of(one.field).size == Extent.of(final.field).size, final.lineage()))[-1]


class Survey:
    """The fields that some samples of a loader all have."""

    def __init__(self, samples: Sequence[SampleTrace]) -> None:
        self._first = first = samples[0]
        self._kinds = first.reading.kinds
        self._versions = {
            path: [sample.final[path] for sample in samples]
            for path in first.final
            if self._kinds[path] not in (Kind.METADATA, Kind.DETAIL) and all(path in one.final for one in samples)
        }
        extents = {path: [Extent.of(one.field) for one in versions] for path, versions in self._versions.items()}
        self._extents = dict(sorted(extents.items(), key=lambda item: not item[1][0].shape)[:_MOST_FIELDS])
        self._few = int(FEW * len(samples))

    def oddities(self) -> Iterator[Invariant]:
        """What `odd-sample` checks."""
        sized = [path for path, extents in self._extents.items() if all(one.shape for one in extents)]
        found = [*map(self._not_empty, sized), *map(self._same_range, self._extents)]
        return filter(None, [*found, *(self._in_proportion(pair) for pair in combinations(sized, 2))])

    def agreements(self) -> Iterator[Invariant]:
        """What `misaligned-fields` checks."""
        arrays = [path for path in self._extents if self._has_one_rank(path)]
        for pair in combinations(arrays, 2):
            kinds = [self._kinds[path] for path in pair]
            # Boxes are often filtered without their areas and flags, which nothing reads.
            is_sure = (any(one in _PER_ITEM_TARGETS for one in kinds) and kinds.count(Kind.OTHER) == 0) or (
                self._first.reading.model_input in pair and Kind.BOXES not in kinds
            )
            are_pictures = {Kind.IMAGE, Kind.MASK} & {*kinds}
            planes = [_plane_of(self._extents[path][0].shape) if are_pictures else () for path in pair]
            options = product(*([(axis,) for axis in range(-len(self._extents[path][0].shape), 0)] for path in pair))
            tried = (SameLength(pair, is_sure, axes=axes) for axes in ([tuple(planes)] if all(planes) else options))
            if found := next((one for one in tried if self._mostly_agree(one) or self._agreed_as_loaded(one)), None):
                yield found

    def _has_one_rank(self, path: Path) -> bool:
        ranks = {len(one.shape) if one.field.dtype != "str" else 0 for one in self._versions[path] if one.field.size}
        return len(ranks) == 1 and 0 not in ranks and bool(self._extents[path][0].shape)

    def _not_empty(self, path: Path) -> Invariant | None:
        extents, kinds = self._extents[path], self._kinds
        lengths = sorted(min(one.shape) if len(one.shape) > 1 else one.size for one in extents if one.size)
        if len(extents) - len(lengths) > self._few:
            return None
        is_target = kinds[path] in (Kind.LABEL, Kind.TOKENS, Kind.WAVEFORM) and Kind.BOXES not in kinds.values()
        shortest = _SHORTEST_INPUT if path == self._first.reading.model_input else _SHORTEST_TARGET
        may_be_sure = path == self._first.reading.model_input or is_target
        return NotEmpty((path,), may_be_sure and lengths[len(lengths) // 20] >= shortest)

    def _same_range(self, path: Path) -> Invariant | None:
        kind, first = self._kinds[path], self._versions[path][0]
        is_signal = kind in (Kind.IMAGE, Kind.WAVEFORM, Kind.SPECTROGRAM)
        is_quantity = first.is_float and (kind is Kind.LABEL or (kind is not Kind.MASK and first.field.size > 1))
        if not (is_signal or is_quantity):
            return None
        extents = sorted(self._extents[path], key=lambda one: one.peak)
        limit = math.log(_OTHER_SCALE if is_signal else _SURELY_OTHER_SCALE)
        peaks = np.log(np.maximum([one.peak for one in extents], 1e-30))
        usual = extents[: self._count_before_a_gap(peaks, limit)]
        if not 0 < usual[-1].peak <= _TIGHT * usual[len(usual) // 2].peak:
            return None
        lows = sorted(one.low for one in usual)
        # A floor of 0 holds for an image if all but a few keep to it, and none of those is just below it.
        is_floored = kind is Kind.IMAGE and not any(-usual[-1].peak / 2 <= one < 0 for one in lows)
        low = next((one for one in lows[: self._few + 1] if one >= 0 and is_floored), lows[0])
        typical = self._versions[path][self._extents[path].index(usual[len(usual) // 2])]
        high = max(one.high for one in usual)
        return SameRange((path,), True, limit, low=low, high=high, has_floor=is_floored and low >= 0, typical=typical)

    def _in_proportion(self, pair: tuple[Path, Path]) -> Invariant | None:
        sizes = np.log(np.maximum([[one.size for one in self._extents[path]] for path in pair], 1))
        ratios = sizes[0] - sizes[1]
        if not 2 * _spread(ratios) < min(map(_spread, sizes)):
            return None
        found = InProportion(pair, True, ratio=math.exp(np.median(ratios)), median=math.exp(np.median(sizes[0])))
        scores = np.sort(np.abs(ratios - np.median(ratios)))
        found.usual = float(scores[self._count_before_a_gap(scores, math.log(_DISPROPORTION) / 2) - 1])
        found.limit = max(math.log(_DISPROPORTION), 2 * found.usual)
        return found

    def _count_before_a_gap(self, ordered: np.ndarray, gap: float) -> int:
        """How many of some sorted numbers are left without the few highest, if a gap sets those apart."""
        start = len(ordered) - self._few - 1
        gaps = np.flatnonzero(np.diff(ordered[start:]) >= gap)
        return start + int(gaps[0]) + 1 if gaps.size else len(ordered)

    def _mostly_agree(self, agreement: SameLength) -> bool:
        rows = [agreement.lengths(pair) for pair in zip(*map(self._extents.__getitem__, agreement.paths), strict=True)]
        agreed = Counter(row[0] for row in rows if len(set(row)) == 1)
        broken = len(rows) - agreed.total()
        if broken > 2 * self._few:
            return False
        # Two lengths that one limit has cut agree too, but the shorter ones do not.
        by_nature = agreed.total() - max(agreed.values())
        return len(agreement.axes[0]) > 1 or (len(agreed) >= _FEWEST_LENGTHS and by_nature > 2 * broken)

    def _agreed_as_loaded(self, agreement: SameLength) -> bool:
        """Whether two rows began alike, and then lost unlike numbers of items. A shift or a stride does not count."""
        if len(agreement.axes[0]) > 1:
            return False
        sides = []
        for path, (axis,) in zip(agreement.paths, agreement.axes, strict=True):
            versions = [one for one in self._versions[path] if one.shape]
            loaded = [_before_selection(one, axis) for one in versions]
            sides.append(([one.shape[axis] for one in loaded], np.array([one.shape[axis] for one in versions]), loaded))
        (before, one, firsts), (their_before, other, their_firsts) = sides
        if before != their_before or len(set(before)) < _FEWEST_LENGTHS or not set(firsts).isdisjoint(their_firsts):
            return False
        is_strided = np.abs(one - other * np.median(one / np.maximum(other, 1))).max() <= 1 + one.sum() / other.sum()
        agreement.reason = "They agreed as they were loaded."
        return bool(np.ptp(one - other)) and not (is_strided and (one != other).all())


def _before_selection(final: FieldVersion, axis: int) -> FieldVersion:
    """The earliest version from which only items along one axis were taken away."""

    def rest(version: FieldVersion) -> list[int]:
        return [size for at, size in enumerate(version.shape, -len(version.shape)) if at != axis]

    def is_whole_of(version: FieldVersion) -> bool:
        is_alike = len(version.shape) == len(final.shape) and rest(version) == rest(final)
        return is_alike and version.field.dtype != "str" and version.shape[axis] >= final.shape[axis]

    return list(takewhile(is_whole_of, final.lineage()))[-1]


def _plane_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a picture's height and width, or none."""
    if not is_planar(shape):
        return ()
    return (-3, -2) if len(shape) > 2 and shape[-1] <= 4 else (-2, -1)


def _spread(numbers: np.ndarray) -> float:
    return float(np.median(np.abs(numbers - np.median(numbers))))
