"""Input that is widened to float64."""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.base import NEEDS_STATS, Check, called
from datafetch.analysis.checks.relations import is_picture
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.trips import METADATA, Journey, Trip, model_input, name
from datafetch.records.log import STATS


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
