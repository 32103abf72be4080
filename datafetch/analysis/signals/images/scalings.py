"""What each step does to the scale of each field, over all samples."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.images.relations import Affine, Norm, fit, fit_summaries, norm_of, side_by_side
from datafetch.records.totals import FieldTotal
from datafetch.values.summary import Field

# Data that reaches this is not in 0..1 with some noise on top.
LEAST_BYTES = 16
# A fixed step shows its line within so many samples, or so many rows of a table that is at most so wide.
_MOST_FITS, _MOST_ROWS, _WIDEST_ROW = 24, 64, 512
# A line for each column needs this many rows, since any two rows lie on one.
_FEWEST_ROWS = 4
# The share of the samples that must agree on a line for the step to count as fixed.
_AGREEING = 0.8
# A slope this close to 1, or a shift this small, changes nothing that matters.
NEGLIGIBLE = 0.05
# A sample in 0..1 with a lower peak or spread than this may be a dark or quiet one of a larger scale.
_UNIT_PEAK, _UNIT_SPREAD = 0.3, 0.05
# So many samples on another scale than the rest are a source of their own, and no outliers.
FEWEST_OF_A_SOURCE = 8
# Keys or list positions that differ from sample to sample must not grow the table without end.
_MOST_SCALINGS = 1024


class Scale(enum.Enum):
    """The scale that a single sample is clearly on."""

    UNIT = enum.auto()  # floats that fill 0..1 or -1..1
    BYTES = enum.auto()


@dataclass
class Change:
    """The figures of some samples before and after a step."""

    evidence: Evidence
    from_float: bool
    before: FieldTotal = field(default_factory=FieldTotal)
    after: FieldTotal = field(default_factory=FieldTotal)

    def add(self, trace: SampleTrace, before: FieldVersion, after: FieldVersion) -> None:
        self.before.add_numbers(before.field)
        self.after.add_numbers(after.field)
        self.evidence.add(trace.samples)

    def __str__(self) -> str:
        return f"{span(self.before.min, self.before.max)} became {span(self.after.min, self.after.max)}"


@dataclass
class Scaling:
    """One step's effect on one field."""

    whole: Change
    is_picture: bool
    earlier: list[Scaling]  # those of the same field's earlier steps
    changes_shape: bool = False
    later: list[Scaling] = field(default_factory=list)
    previous: Scaling | None = None  # that of the step right before
    # A dataset may join sources of different scales, and then the figures of the whole fit none of them.
    parts: dict[Scale, Change] = field(default_factory=dict)
    fits: list[Affine | None] = field(default_factory=list)
    rows: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # of a table, before and after
    reversals: int = 0  # in how many of the fits it reversed the channels

    @property
    def step(self) -> Maker:
        return self.whole.evidence.step

    @property
    def loader(self) -> LoaderKey:
        return self.whole.evidence.loader

    def add(self, trace: SampleTrace, before: FieldVersion, after: FieldVersion) -> None:
        self.whole.add(trace, before, after)
        self.changes_shape |= before.shape != after.shape
        if scale := _scale_of(before):
            if scale not in self.parts:
                self.parts[scale] = Change(Evidence(self.loader, self.step), before.is_float)
            self.parts[scale].add(trace, before, after)
        is_row = len(after.sample_shape) == 1 and before.shape == after.shape and after.shape[-1] <= _WIDEST_ROW
        if is_row and len(self.rows) < _MOST_ROWS and before.numbers is not None and after.numbers is not None:
            self.rows += zip(np.atleast_2d(before.numbers), np.atleast_2d(after.numbers), strict=True)
        if len(self.fits) < _MOST_FITS and before.field.std:
            pair = side_by_side(after)
            self.fits.append(fit(*pair) if pair else fit_summaries(before.field, after.field))
            self.reversals += bool(pair and len(pair[0]) == 3 and not self.fits[-1] and fit(pair[0][::-1], pair[1]))

    def changes(self, scale: Scale) -> Iterator[Change]:
        """The change of all samples, and that of those on one scale. Where scales are mixed, the latter comes first."""
        part = [one for key, one in self.parts.items() if key is scale and one.evidence.hits >= FEWEST_OF_A_SOURCE]
        yield from [*part, self.whole] if len(self.parts) > 1 else [self.whole, *part]

    @cached_property
    def affine(self) -> Affine | None:
        """The line that the step applies to every sample alike. An augmentation has none. Ask only at the end."""
        if (norm := self._norm) and len(norm.mean) == len(norm.std):
            return Affine(1 / (norm.std * norm.top), -norm.mean / norm.std)
        found = [line for line in self.fits if line]
        are_lines = bool(found) and len(found) >= _AGREEING * len(self.fits)
        if are_lines and sum(line.is_like(found[0]) for line in found) >= _AGREEING * len(found):
            return found[0]
        rows = [pair for pair in self.rows if pair[0].shape == self.rows[0][0].shape]
        if len(rows) < _FEWEST_ROWS:
            return None
        before, after = (np.nan_to_num(np.array(side, np.float64).T) for side in zip(*rows, strict=True))
        return fit(before, after)

    @property
    def _norm(self) -> Norm | None:
        return None if self.step.is_statement else norm_of(self.step.op)

    @property
    def divisor(self) -> float:
        """What the line divides by, in the channel where that is least."""
        return 1 / float(np.abs(self.affine.slope).max()) if self.affine else 1.0

    @property
    def has_constants(self) -> bool:
        """Whether the op's own settings say that it standardises."""
        return self._norm is not None

    @property
    def standardises(self) -> bool:
        """Whether it both shifts and scales."""
        return self.scales and self.shifts

    @property
    def scales(self) -> bool:
        return self.affine is not None and bool(np.abs(self.affine.slope - 1).max() > NEGLIGIBLE)

    @property
    def shifts(self) -> bool:
        return self.affine is not None and bool(np.abs(self.affine.shift).max() > NEGLIGIBLE)

    @cached_property
    def with_previous(self) -> Scaling | None:
        """This statement and the one before as a single step, where one only shifts and the other only scales."""
        first, late = self.previous, self.affine
        if first is None or first.affine is None or late is None or self.standardises or first.standardises:
            return None
        early = first.affine
        are_statements = first.step.is_statement and self.step.is_statement
        # In `x / 255`, `x - mean`, `x / std`, the shift belongs with the division after it.
        is_taken = first.with_previous or any(one.previous is self and one.scales for one in self.later)
        is_pair = (first.shifts and self.scales) or (first.scales and self.shifts and not is_taken)
        if not (are_statements and is_pair and len(early.slope) == len(late.slope)):
            return None
        whole = dataclasses.replace(first.whole, after=self.whole.after)
        both = Scaling(whole, self.is_picture, first.earlier, later=self.later)
        both.affine = Affine(early.slope * late.slope, early.shift * late.slope + late.shift)
        return both

    @property
    def reverses_channels(self) -> bool:
        return self.reversals >= max(2, _AGREEING * len(self.fits))


def standardising(steps: list[Scaling]) -> list[Scaling]:
    """Those of some steps that standardise, alone or with the statement before."""
    return [one for one in (step.with_previous or step for step in steps) if one.standardises]


def has_tones(one: Field) -> bool:
    """Whether it has many levels. The darkest picture in 0..255 has only two, and so does the quietest sound."""
    return one.distinct is None or one.distinct > LEAST_BYTES


def _scale_of(version: FieldVersion) -> Scale | None:
    one = version.field
    low, high = one.min or 0, one.max or 0
    if low >= 0 and high > LEAST_BYTES:
        return Scale.BYTES
    fills_unit_range = _UNIT_PEAK < max(-low, high) <= 1 and (one.std or 0) > _UNIT_SPREAD
    return Scale.UNIT if version.is_float and has_tones(one) and fills_unit_range else None


class Scalings:
    """The `Scaling` of every step and field, in the order in which the steps ran."""

    def __init__(self) -> None:
        self._scalings: dict[object, Scaling] = {}
        self._latest: BatchTrace | None = None

    def see(self, batch: BatchTrace) -> None:
        if batch is self._latest:
            return
        self._latest = batch
        for trace in batch.traces:
            for before, after in trace.changes:
                if after.field.size > 1 and before.field.finite and after.field.finite:
                    key = _key(batch.loader, after)
                    if key not in self._scalings and len(self._scalings) < _MOST_SCALINGS:
                        self._scalings[key] = self._begin(batch.loader, before, after)
                    if key in self._scalings:
                        self._scalings[key].add(trace, before, after)

    def _begin(self, loader: LoaderKey, before: FieldVersion, after: FieldVersion) -> Scaling:
        earlier = self.along(loader, before)
        previous = self._scalings.get(_key(loader, before))
        # An op may standardise as a whole where none of its statements does.
        wholes = [one for one in self.along(loader, before.by_op) if one.step.op and one not in earlier]
        whole = Change(Evidence(loader, after.step), before.is_float)
        scaling = Scaling(whole, after.is_picture, [*wholes, *earlier], previous=previous)
        for one in earlier:
            one.later.append(scaling)
        return scaling

    def along(self, loader: LoaderKey, version: FieldVersion) -> list[Scaling]:
        """The scalings of the steps that made a version, earliest first."""
        keys = [_key(loader, one) for one in version.lineage()]
        return [self._scalings[key] for key in reversed(keys) if key in self._scalings]

    def __iter__(self) -> Iterator[Scaling]:
        """Ask only at the end. A pair of statements comes after the second of them."""
        for scaling in self._scalings.values():
            yield scaling
            if scaling.with_previous:
                yield scaling.with_previous


def _key(loader: LoaderKey, version: FieldVersion) -> object:
    # One op may be called twice in a row on the same field.
    step = version.step
    alike = (one.step for one in version.lineage() if one.step.op is step.op and one.step.stage == step.stage)
    repeats = sum(one.key == step.key for one in alike)
    return loader, step.key, version.field.path, repeats
