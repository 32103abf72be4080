"""The data is scaled or standardised twice.

Why it matters: The input shrinks to a sliver of its range, or moves away from what pretrained weights expect. Training
still runs, but learns slowly and ends worse.

How it is detected: A line is fitted to what each step does to each field. The finding is a step that divides small
floats by 255, 127.5, 32768 or 65535, or a second fixed shift and scale that repeats the first or leads away from mean 0
and spread 1. Where the steps are not seen apart, it is images that end at 1/255, or normalised images that are nearly
flat. Samples that are already scaled are judged apart from the rest, so one source among several is found.

When it can be wrong: Two such steps are meant, as when a model expects its own constants after the dataset's.

Fix: Remove one of the two steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.checks.wording import span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.images.ranges import ONE_LEVEL, ImageRanges
from datafetch.analysis.signals.images.relations import MOST_CHANNELS
from datafetch.analysis.signals.images.scalings import Change, Scale, Scaling, Scalings, standardising
from datafetch.records.totals import FieldTotal
from datafetch.records.verdicts import SAMPLES, Verdict

# What bytes and 16-bit samples are divided by.
_DIVISORS = (127.5, 255, 32768, 65535)
# Data counts as already scaled if it stays within 0..1.5, or within -4..4 where it has negative numbers.
_SCALED_UNSIGNED, _SCALED_SIGNED = 1.5, 4
# No spread of data in 0..1 is this large, so a step that standardises by it is meant for bytes.
_LEAST_BYTE_SPREAD = 30
# What counts as standardised, as (largest mean, lowest std, highest std): for a table, and more loosely for images.
_STANDARD_TABLE, _ROUGHLY_STANDARD = (0.3, 0.7, 1.4), (1.2, 0.3, 2)
# How much further from mean 0 and spread 1 a second step must lead to be no mere refinement.
_FURTHER_OFF = 0.5
# The brightest pixel of a set of photos is at least this share of white.
_BRIGHTEST = 0.7
# The usual constants stretch a range by more than 1 and by less than this.
_MOST_STRETCH = 6


class DoubleScaling(StatisticsRule):
    code, topic = "double-scaling", Topic.VALUES

    def begin(self) -> None:
        self._scalings, self._ranges = self.context.signal(Scalings), self.context.signal(ImageRanges)

    def see(self, batch: BatchTrace) -> None:
        self._scalings.see(batch)
        self._ranges.see(batch)

    def conclude(self) -> Iterator[Verdict]:
        found: dict[LoaderKey, Verdict] = {}
        for evidence, message in (*self._steps(), *self._images()):
            found.setdefault(evidence.loader, self.verdict(evidence, "error", message))
        yield from found.values()

    def _steps(self) -> Iterator[tuple[Evidence, str]]:
        for scaling in (scaling for scaling in self._scalings if scaling.affine):
            name = scaling.step.name
            for change in scaling.changes(Scale.UNIT):
                if _divides_again(scaling, change) and not _is_undone(scaling):
                    what = f"{name} divides by {scaling.divisor:.5g} what is already scaled"
                    yield change.evidence, f"{what}: {change} in {SAMPLES}. Remove one of the two scalings."
            earlier = [one for one in standardising(scaling.earlier) if (one.whole.after.min or 0) < 0]
            if _standardises_again(scaling, earlier):
                first = f" by {earlier[-1].step.place}" if earlier else ""
                what = f"{name} standardises what was already standardised{first}"
                yield scaling.whole.evidence, f"{what}: {scaling.whole} in {SAMPLES}. Remove one of the two."

    def _images(self) -> Iterator[tuple[Evidence, str]]:
        for images in self._ranges:
            low, high, evidence = images.total.min or 0, images.total.max or 0, images.evidence
            start = f"{evidence.step.name} gives images in {span(low, high)} in {SAMPLES}"
            is_photo = images.is_colour or evidence.step.key == NO_STEP.key
            if is_photo and low >= 0 and _BRIGHTEST * ONE_LEVEL < high < ONE_LEVEL:
                yield evidence, f"{start}, as if divided by 255 twice. Divide once."
            elif images.is_normalised and 1 < max(images.widths, default=0) * 255 < _MOST_STRETCH:
                yield evidence, f"{start}, nearly flat, as if divided by 255 twice and then normalised. Divide once."


def _divides_again(scaling: Scaling, change: Change) -> bool:
    low, high = change.before.min or 0, change.before.max or 0
    if not change.from_float or max(-low, high) > (_SCALED_UNSIGNED if low >= 0 else _SCALED_SIGNED):
        return False
    is_for_bytes = scaling.divisor > _LEAST_BYTE_SPREAD and scaling.is_picture and scaling.standardises
    if is_for_bytes and (scaling.has_constants or low >= 0):
        return True
    return any(math.isclose(scaling.divisor, usual, rel_tol=0.01) for usual in _DIVISORS)


def _is_undone(scaling: Scaling) -> bool:
    """Whether a later step makes up for a statement's division, as in `x / 255 / (std / 255)`."""
    return scaling.step.is_statement and any(one.divisor < 1 / _LEAST_BYTE_SPREAD for one in scaling.later)


def _standardises_again(scaling: Scaling, earlier: list[Scaling]) -> bool:
    line, before, after = scaling.affine, scaling.whole.before, scaling.whole.after
    if line is None or not scaling.standardises or (before.min or 0) >= 0 or (after.min or 0) >= 0:
        return False
    # Code that standardises channel by channel leaves the others alone each time.
    if scaling.step.is_statement and (np.isclose(line.slope, 1) & np.isclose(line.shift, 0, atol=1e-6)).any():
        return False
    # A table that was stored standardised, and meets each column's constants again.
    is_by_column = len(line.slope) > MOST_CHANNELS and _is_within(before, _STANDARD_TABLE)
    if not (earlier or scaling.has_constants or is_by_column):
        return False
    if any(one.affine and line.is_like(one.affine) for one in earlier):
        return True
    was_standard = bool(earlier) or _is_within(before, _ROUGHLY_STANDARD)
    return was_standard and _distance_from_standard(after) > _distance_from_standard(before) + _FURTHER_OFF


def _is_within(total: FieldTotal, bounds: tuple[float, float, float]) -> bool:
    largest_mean, least_spread, most_spread = bounds
    return abs(total.mean) < largest_mean and least_spread < total.std < most_spread


def _distance_from_standard(total: FieldTotal) -> float:
    return abs(total.mean) + abs(math.log(total.std or 1e-30))
