"""Data that is scaled twice, or not at all, or widened to float64."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_STATS, Check, Key, Study, Tallies, between, called
from datafetch.analysis.checks.relations import is_picture, side_by_side
from datafetch.analysis.checks.scalings import Scaling, Scalings
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.norms import norm_of
from datafetch.analysis.trips import METADATA, Journey, Trip, model_input, name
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
        self._scalings, self._clamps, self._inputs = Scalings(), Tallies(study), Tallies(study)
        self._finals: dict[Key, FieldTotal] = {}

    def see(self, trip: Trip) -> None:
        self.ran = True
        for journey in trip.journeys:
            self._scalings.see(journey)
            for before, after in journey.changes:
                if is_picture(before) and before.is_float and _BYTES < (before.field.max or 0) <= 65535:
                    self._clamps.judged(journey, after.step)
                    if how := _spoilt_by_range(before, after):
                        self._clamps.hit(journey, after.step, (how, before.field))
        for end in trip.ends:
            if (
                (found := model_input(end.final))
                and is_picture(first := list(found[1].lineage())[-1])
                and first.is_float
            ):
                self._finals.setdefault(trip.key, FieldTotal()).add(first.field)
                self._inputs.hit(end, first.step)

    def conclude(self) -> Iterator[Finding]:
        found: dict[Key, Finding] = {}
        for tally in self._inputs:
            loaded = self._finals[tally.key]
            if loaded.finite and (loaded.min or 0) >= 0 and 0.7 < (loaded.max or 0) * 255 < 1.001:
                message = (
                    f"{tally.step.name} gives images in {between(loaded.min, loaded.max)}, as if divided by 255 twice."
                )
                found.setdefault(tally.key, tally.finding("double-scaling", "error", f"{message} Divide once."))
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
    if before.min < 0 and (after.min or 0) < 0 and (earlier or is_known):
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


class Float64(Check):
    codes = ("float64",)
    depth, needs = STATS, NEEDS_STATS

    def see(self, trip: Trip) -> None:
        self.ran = True
        if "64" in self.study.fact(trip.key, "precision", ""):
            return
        for end in trip.ends:
            main = model_input(end.final)
            for path, item in end.final.items() if main else ():
                is_input = main and item.field.size * 4 >= main[1].field.size and len(item.shape) > item.is_batch
                if item.field.dtype == "float64" and is_input and not METADATA.search(name(path)):
                    self._trace(end, item, called(path, "the input"))

    def _trace(self, end: Journey, item: Item, what: str) -> None:
        while item.parent is not None and item.parent.field.dtype == "float64":
            item = item.parent
        for sample in end.concerns if item.members else [end]:
            mine = next((one for one in sample.final.values() if one in item.members), item)
            while mine.parent is not None and mine.parent.field.dtype == "float64":
                mine = mine.parent
            if mine.field.dtype == "float64" and not mine.members:
                self._tallies.hit(sample, mine.step, (mine, what))

    def conclude(self) -> Iterator[Finding]:
        for tally in self._tallies:
            item, what = tally.evidence
            which, advice = self._tallies.which(tally), "It takes twice the memory, and float32 models reject it."
            if item.parent is not None:
                message = (
                    f"{tally.step.name} widens {what} from {item.parent.field.dtype or item.parent.field.type} to "
                    f"float64 in {which}."
                )
            else:
                message = f"{tally.step.name} gives {what} as float64 in {which}."
            # A table may be stored as float64 on purpose; no photo is.
            is_fault = item.parent is not None or item.step.op is not None or is_picture(item)
            yield tally.finding("float64", "warning" if is_fault else "info", f"{message} {advice} Cast to float32.")
