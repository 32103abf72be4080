"""Ops that write into the data that the dataset stores."""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.base import NEEDS_SCAN, Check, Study
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Step
from datafetch.analysis.trips import Journey, Trip
from datafetch.records.log import PROBE

_MOST_REMEMBERED = 20_000


class MutatedDataset(Check):
    codes = ("mutated-dataset",)
    depth, needs, most_samples = PROBE, NEEDS_SCAN, None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._written: dict[object, tuple[Step, set[int | None]]] = {}

    def see(self, trip: Trip) -> None:
        self.ran = True
        for journey in trip.samples:
            writer = next((Step(entry.stage, entry.op) for entry in journey.entries if entry.wrote), None)
            if journey.sample in trip.logs[0].rewritten:
                self._tallies.hit(journey, writer or Step("load_sample", None))
            elif writer:
                self._compare_with_earlier(journey, writer)

    def _compare_with_earlier(self, journey: Journey, writer: Step) -> None:
        """For stores that cannot be looked into: the next load gives what an op left behind."""
        key = (journey.trip.key, None if self.study.fact(journey.trip.key, "stream") else repr(journey.index))
        loaded = {item.field.fingerprint for item in journey.at("load_sample").values() if item.field.size > 1}
        step, left = self._written.get(key, (writer, set()))
        if loaded & left and journey.trip.origin.epoch:
            self._tallies.hit(journey, step)
        elif len(self._written) < _MOST_REMEMBERED and len(left) < _MOST_REMEMBERED:
            written = (entry.summary for entry in journey.entries if entry.wrote and entry.summary)
            left |= {field.fingerprint for summary in written for field in summary.fields} - loaded
            self._written[key] = writer, left

    def conclude(self) -> Iterator[Finding]:
        for tally in self._tallies.first_of_each():
            message = (
                f"{tally.step.name} writes into the data that the dataset stores, in {self._tallies.which(tally)}. "
                "The next epoch starts from the changed data. Copy the sample first, or turn inplace off."
            )
            yield tally.finding("mutated-dataset", "error", message)
