"""Data that is scaled twice or not at all."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_STATS, Check, Key, Study, Tallies, between
from datafetch.analysis.checks.photos import Photos
from datafetch.analysis.checks.relations import is_picture, side_by_side
from datafetch.analysis.checks.scalings import Scaling, Scalings
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.norms import norm_of
from datafetch.analysis.trips import Trip
from datafetch.records.log import STATS
from datafetch.records.totals import FieldTotal

# What bytes and 16-bit samples are divided by.
_DIVISORS = (127.5, 255, 32768, 65535)
# Data that reaches this is not in 0..1 with some noise on top.
_BYTES = 16


def _off_standard(total: FieldTotal) -> float:
    return abs(total.mean) + abs(math.log(total.std or 1e-30))


class Scale(Check):
    codes = ("double-scaling", "value-range")
    depth, needs = STATS, NEEDS_STATS

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._scalings, self._photos = Scalings(), Photos()
        self._clamps, self._cuts = Tallies(study), Tallies(study)

    def see(self, trip: Trip) -> None:
        self.ran = True
        for journey in trip.journeys:
            self._scalings.see(journey)
            self._photos.see(journey)
            for before, after in journey.changes:
                if not (is_picture(before) and before.is_float):
                    continue
                if _BYTES < (before.field.max or 0) <= 65535:
                    self._clamps.judged(journey, after.step)
                    if how := _spoilt_by_range(before, after):
                        self._clamps.hit(journey, after.step, (how, before.field))
                elif (before.field.min or 0) < -0.5:
                    self._cuts.judged(journey, after.step)
                    if _loses_negatives(before, after):
                        self._cuts.hit(journey, after.step, (self._scalings.along(trip.key, before), before.field))

    def conclude(self) -> Iterator[Finding]:
        found: dict[Key, Finding] = {}
        for tally in self._cuts.first_of_each(0.3):
            earlier, given = tally.evidence
            if first := next((one.step for one in earlier if one.standardises), None):
                message = (
                    f"{tally.step.name} expects floats in 0..1, but got {between(given.min, given.max)} and clamped "
                    f"them in {self._cuts.which(tally)}. Move it in front of {first.label or first.stage}."
                )
                found[tally.key] = tally.finding("value-range", "error", message)
        for scaling in self._scalings.values():
            if scaling.tally.key not in found and (verdict := _judge(scaling)):
                code, what, advice = verdict
                spans = (
                    f"{between(scaling.before.min, scaling.before.max)} became "
                    f"{between(scaling.after.min, scaling.after.max)}"
                )
                message = f"{scaling.step.name} {what}: {spans} in {scaling.tally.which()}. {advice}"
                found[scaling.tally.key] = scaling.tally.finding(code, "error", message)
        for tally in self._clamps.first_of_each(0.3):
            how, given = tally.evidence
            message = (
                f"{tally.step.name} expects floats in 0..1, but got {between(given.min, given.max)} and {how} them "
                f"in {self._clamps.which(tally)}. Divide by 255 before it."
            )
            found[tally.key] = tally.finding("value-range", "error", message)
        for key, finding in self._photos.findings():
            found.setdefault(key, finding)
        yield from found.values()


def _judge(scaling: Scaling) -> tuple[str, str, str] | None:
    line, before, after = scaling.affine, scaling.before, scaling.after
    if line is None or before.min is None or before.max is None:
        return None
    divisor, reach = 1 / float(np.abs(line.slope).max()), max(-before.min, before.max)
    is_known = norm_of(scaling.step.op) is not None
    if scaling.from_float and reach <= (1.5 if before.min >= 0 else 4):
        is_for_bytes = divisor > 30 and scaling.is_picture and scaling.standardises and (is_known or before.min >= 0)
        if is_for_bytes or any(math.isclose(divisor, usual, rel_tol=0.01) for usual in _DIVISORS):
            return (
                "double-scaling",
                f"divides by {divisor:.5g} what is already scaled",
                "Remove one of the two scalings.",
            )
    if not scaling.standardises:
        return None
    if scaling.is_picture and before.min >= -_BYTES and before.max > _BYTES and abs(after.mean) > 5:
        centre = -line.shift / line.slope
        if (centre >= 0).all() and (centre <= 1).all() and divisor <= (1 if is_known else 0.55):
            return "value-range", "has constants for data in 0..1", "Divide by 255 before it."
    earlier = [one for one in scaling.earlier if one.standardises and (one.after.min or 0) < 0]
    # A table that was stored standardised, and meets each column's constants again.
    is_by_column = len(line.slope) > 4 and abs(before.mean) < 0.3 and 0.7 < before.std < 1.4
    if before.min < 0 and (after.min or 0) < 0 and (earlier or is_known or is_by_column):
        repeats = any(one.affine and line.is_like(one.affine) for one in earlier)
        was_standard = bool(earlier) or (abs(before.mean) < 1.2 and 0.3 < before.std < 2)
        if repeats or (was_standard and _off_standard(after) > _off_standard(before) + 0.5):
            first = f" by {earlier[-1].step.label or earlier[-1].step.stage}" if earlier else ""
            return "double-scaling", f"standardises what was already standardised{first}", "Remove one of the two."
    return None


def _spoilt_by_range(before: Item, after: Item) -> str | None:
    given, made = before.field, after.field
    is_mask = given.distinct is not None and given.distinct <= 8
    if is_mask or (given.min or 0) < -_BYTES or not given.std:
        return None
    pair = side_by_side(before, after)
    if after.is_float and made.max == 1 and (made.mean or 0) > 0.7:
        bright = pair[1][pair[0] > 4] if pair else None
        # Data that was properly scaled is hardly ever exactly 1.
        is_flat = (bright == 1).mean() > 0.7 if bright is not None and bright.size else (made.mean or 0) > 0.97
        return (
            "clamped"
            if is_flat
            and (given.mean or 0) < 0.9 * (given.max or 0)
            and len(np.unique(pair[0] if pair else range(9))) > 8
            else None
        )
    if pair and made.dtype == "uint8" and np.abs(pair[0] - pair[1]).mean() > 8:
        miss = np.abs((pair[0] * 255 - pair[1] + 128) % 256 - 128)
        return "overflowed" if (miss <= 1.5).mean() > 0.95 else None
    return None


def _loses_negatives(before: Item, after: Item) -> bool:
    """A colour op clamps a standardised photo to 0..1."""
    if after.field.min != 0 or (after.field.max or 0) > 1 or (before.field.min or 0) < -4:
        return False
    pair = side_by_side(before, after)
    if pair is None or len(pair[0]) != 3:
        return False
    dark = pair[1][pair[0] < -0.3]
    return bool(dark.size > 0.05 * pair[0].size and (dark == 0).mean() > 0.5)
