"""Data in 0..255, or standardised data, meets an op that is made for 0..1.

Why it matters: The op clamps most of the picture to white or black, or the model gets inputs hundreds of times too
large.

How it is detected: By a step that applies constants for 0..1 to large values; by output that is clamped to 0..1, or
that overflows a byte; or, where the steps are not seen apart, by images that end between 400 and 1400. Samples in
0..255 are judged apart from the rest, so one source among several is found. So is a single image in
0..255 where all others are scaled.

When it can be wrong: A float image is thresholded on purpose.

Fix: Divide by 255 before the op, or move a colour op in front of the normalisation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from datafetch.analysis.checks.evidence import Evidence, EvidenceTable
from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.ranges import NORMALISED_BYTES, ImageRanges
from datafetch.analysis.signals.images.relations import is_comparison, side_by_side
from datafetch.analysis.signals.images.scalings import LEAST_BYTES, Scale, Scalings, standardising
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field

# The share of a stretch of samples that an op must spoil. A random op fires on about half.
_LEAST_SHARE = 0.3
# Nothing above 16 bits is a picture that someone forgot to scale.
_HIGHEST_PIXEL = 65535
# The lowest pixel of a standardised photo lies between -0.5 and -4.
_STANDARDISED_LOW = (-0.5, -4)
# Output with a mean beyond this was not standardised by its own constants.
_FAR_FROM_ZERO = 5
# Data in 0..1 has no larger spread than this. An op whose settings we can read may have any up to 1.
_MOST_UNIT_SPREAD = 0.55
# What 255 becomes at most under the usual constants.
_MOST_NORMALISED_BYTES = 1400
# A picture with no more levels than this is a mask, which people clamp to make it binary.
_MOST_MASK_LEVELS = 8
# Clamping turns over 70% of a picture white. Where only statistics were kept, its mean must be above 0.97.
_MOSTLY, _NEARLY_ALL = 0.7, 0.97
# Pixels above 4 that come out as 1 were clamped, unless the picture was white: its mean was 90% of its peak.
_NOT_BLACK, _NEAR_WHITE = 4, 0.9
# An overflow moves the pixels by over 8 levels on average, and must account for 95% of the output.
_LEAST_MOVE, _EXPLAINED = 8, 0.95
# A clamp has cut off the negatives if 5% of a picture was below -0.3, and over half of those pixels became 0.
_DARK, _LEAST_DARK, _LOST = -0.3, 0.05, 0.5
# A few images are unscaled if they are at most 2% of the others, and each peaks at least 12 times as high as any other.
_RARE, _GAP = 0.02, 12


@dataclass
class _Peaks:
    """The images of one loader, in two groups by whether they peak as bytes do."""

    unscaled: Evidence
    least_unscaled: float = math.inf
    most_unscaled: float = 0.0
    scaled: int = 0
    low: float = math.inf  # these two are of the scaled ones
    high: float = -math.inf

    def add(self, rows: Sequence[int], lows: Sequence[float], highs: Sequence[float]) -> list[int]:
        """Count some images, and return the rows of those that peak as bytes do."""
        found = []
        for row, low, high in zip(rows, lows, highs, strict=False):
            if high > LEAST_BYTES:
                self.least_unscaled, self.most_unscaled = min(self.least_unscaled, high), max(self.most_unscaled, high)
                found.append(row)
            else:
                self.scaled, self.low, self.high = self.scaled + 1, min(self.low, low), max(self.high, high)
        return found


class ValueRange(StatisticsRule):
    code, topic = "value-range", Topic.VALUES
    explains = ("double-scaling",)

    def begin(self) -> None:
        self._scalings, self._ranges = self.context.signal(Scalings), self.context.signal(ImageRanges)
        self._of_standardised = EvidenceTable(self.context)
        self._peaks: dict[LoaderKey, _Peaks] = {}

    def see(self, batch: BatchTrace) -> None:
        self._scalings.see(batch)
        self._ranges.see(batch)
        for sample in batch.finished:
            self._see_peak(sample)
        for trace in batch.traces:
            for before, after in trace.changes:
                if not (before.is_picture and before.is_float) or is_comparison(after):
                    continue
                if LEAST_BYTES < (before.field.max or 0) <= _HIGHEST_PIXEL:
                    self.evidence.judged(trace, after.step)
                    if how := _damage_to_bytes(before.field, after):
                        self.evidence.hit(trace, after.step, (how, before.field))
                elif (before.field.min or 0) < _STANDARDISED_LOW[0]:
                    self._of_standardised.judged(trace, after.step)
                    if _loses_negatives(before.field, after):
                        earlier = self._scalings.along(batch.loader, before)
                        self._of_standardised.hit(trace, after.step, (earlier, before.field))

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        reading = self.context.readings.get(batch.loader)
        if reading and reading.model_input is not None and (peaks := self._peaks.get(batch.loader)):
            for column in screen.of(reading.model_input):
                if unscaled := peaks.add(column.rows, column.lows, column.highs):
                    peaks.unscaled.add_rows(batch, unscaled)

    def _see_peak(self, sample: SampleTrace) -> None:
        image, loader = sample.picture, sample.batch.loader
        if image and image in sample.of_kind(Kind.IMAGE).values() and image.field.min is not None:
            is_stream = bool(self.context.fact(loader, "stream"))
            peaks = self._peaks.setdefault(loader, _Peaks(Evidence(loader, is_stream=is_stream)))
            if peaks.add([0], [image.field.min], [image.field.max or 0]):
                peaks.unscaled.add([sample], image)

    def conclude(self) -> Iterator[Verdict]:
        found: dict[LoaderKey, Verdict] = {}
        for evidence, message in (*self._clamps(), *self._constants(), *self._unscaled(), *self._images()):
            found.setdefault(evidence.loader, self.verdict(evidence, "error", message))
        yield from found.values()

    def _clamps(self) -> Iterator[tuple[Evidence, str]]:
        for evidence in self.evidence:
            if self.evidence.peak_share(evidence) >= _LEAST_SHARE:
                how, given = evidence.detail
                yield evidence, f"{_expects(evidence, given)} and {how} them in {SAMPLES}. Divide by 255 before it."
        for evidence in self._of_standardised:
            earlier, given = evidence.detail
            first = next((scaling.step for scaling in standardising(earlier)), None)
            if first and self._of_standardised.peak_share(evidence) >= _LEAST_SHARE:
                advice = f"Move it in front of {first.place}."
                yield evidence, f"{_expects(evidence, given)} and clamped them in {SAMPLES}. {advice}"

    def _constants(self) -> Iterator[tuple[Evidence, str]]:
        for scaling in self._scalings:
            if not (scaling.affine and scaling.is_picture and scaling.standardises):
                continue
            centre = -scaling.affine.shift / scaling.affine.slope
            most_spread = 1 if scaling.has_constants else _MOST_UNIT_SPREAD
            if not ((centre >= 0).all() and (centre <= 1).all() and scaling.divisor <= most_spread):
                continue
            for change in scaling.changes(Scale.BYTES):
                are_bytes = (change.before.min or 0) >= -LEAST_BYTES and (change.before.max or 0) > LEAST_BYTES
                is_scaled_later = scaling.step.is_statement and any(one.divisor > LEAST_BYTES for one in scaling.later)
                if are_bytes and abs(change.after.mean) > _FAR_FROM_ZERO and not is_scaled_later:
                    what = f"{scaling.step.name} has constants for data in 0..1"
                    yield change.evidence, f"{what}: {change} in {SAMPLES}. Divide by 255 before it."

    def _unscaled(self) -> Iterator[tuple[Evidence, str]]:
        for peaks in self._peaks.values():
            is_rare = 0 < peaks.unscaled.hits <= _RARE * peaks.scaled
            if is_rare and peaks.least_unscaled >= _GAP * max(-peaks.low, peaks.high) > 0:
                what = f"Pixels reach the model unscaled, up to {peaks.most_unscaled:.4g}, in {SAMPLES}"
                yield peaks.unscaled, f"{what}. All others stay within {span(peaks.low, peaks.high)}. Scale them alike."

    def _images(self) -> Iterator[tuple[Evidence, str]]:
        for images in self._ranges:
            low, high = images.total.min, images.total.max or 0
            if images.is_colour and images.is_normalised and NORMALISED_BYTES < high < _MOST_NORMALISED_BYTES:
                start = f"{images.evidence.step.name} gives images in {span(low, high)} in {SAMPLES}"
                yield (
                    images.evidence,
                    f"{start}, as if 0..255 was normalised with constants for 0..1. Divide by 255 first.",
                )


def _expects(evidence: Evidence, given: Field) -> str:
    return f"{evidence.step.name} expects floats in 0..1, but got {span(given.min, given.max)}"


def _damage_to_bytes(given: Field, after: FieldVersion) -> str | None:
    """Whether a step "clamped" or "overflowed" floats in 0..255."""
    made = after.field
    is_mask = given.distinct is not None and given.distinct <= _MOST_MASK_LEVELS
    if is_mask or (given.min or 0) < -LEAST_BYTES or not given.std:
        return None
    if after.is_float and made.max == 1 and (made.mean or 0) > _MOSTLY:
        pair = side_by_side(after)
        bright = pair[1][pair[0] > _NOT_BLACK] if pair else np.empty(0)
        is_white = (bright == 1).mean() > _MOSTLY if bright.size else (made.mean or 0) > _NEARLY_ALL
        was_white = (given.mean or 0) >= _NEAR_WHITE * (given.max or 0)
        had_tones = pair is None or len(np.unique(pair[0])) > _MOST_MASK_LEVELS
        return "clamped" if is_white and had_tones and not was_white else None
    if made.dtype == "uint8" and (pair := side_by_side(after)) and np.abs(pair[0] - pair[1]).mean() > _LEAST_MOVE:
        miss = np.abs((pair[0] * 255 - pair[1] + 128) % 256 - 128)
        return "overflowed" if (miss <= 1.5).mean() > _EXPLAINED else None
    return None


def _loses_negatives(given: Field, after: FieldVersion) -> bool:
    """Whether a colour op clamped a standardised photo to 0..1."""
    if after.field.min != 0 or (after.field.max or 0) > 1 or (given.min or 0) < _STANDARDISED_LOW[1]:
        return False
    pair = side_by_side(after)
    if pair is None or len(pair[0]) != 3:
        return False
    dark = pair[1][pair[0] < _DARK]
    return bool(dark.size > _LEAST_DARK * pair[0].size and (dark == 0).mean() > _LOST)
