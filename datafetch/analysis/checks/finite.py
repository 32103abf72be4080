"""NaN or inf that reaches the batch."""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.base import Check, between
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item, Step
from datafetch.analysis.trips import Journey, Trip, name
from datafetch.records.log import STATS


def _is_bad(item: Item) -> bool:
    return bool(item.field.nan or item.field.inf)


class NonFinite(Check):
    codes = ("non-finite",)
    most_samples = None

    def see(self, trip: Trip) -> None:
        self.ran = True
        for end in trip.ends:
            fields = end.output.summary.fields if end.output and end.output.summary else ()
            spoilt = [field.path for field in fields if field.is_spoilt]
            # A hook that changed nothing is not measured at level light, nor is what lies past a cut.
            verdicts = [log.finite for log in trip.logs if log.finite is not None]
            if spoilt or (end.sample is None and verdicts[-1:] == [False]):
                is_aside = bool(spoilt) and all("meta" in name(path).lower() for path in spoilt)
                self._trace(end, [end.final[path] for path in spoilt], is_aside)

    def _trace(self, end: Journey, spoilt: list[Item], is_aside: bool) -> None:
        trip = end.trip
        spoilt = spoilt or [item for item in end.made if item.field.is_spoilt][-1:]
        origin = _origin(spoilt[0]) if spoilt else None
        if end.sample is not None:
            return self._blame([end], origin, is_aside)
        if origin is None or origin.members or origin.parent is None or trip.depth < STATS:
            found = False
            for journey in trip.samples:
                mine = [item for item in journey.final.values() if item.field.is_spoilt]
                mine = [item for item in mine if not (origin and origin.members) or item in origin.members]
                if mine and journey.output:
                    self._blame([journey], _origin(mine[0]), is_aside)
                    found = True
            if found:
                return None
        rows = origin.field.bad_rows if origin and origin.shape[:1] == (len(trip.samples),) else None
        return self._blame([trip.samples[row] for row in rows] if rows else trip.samples, origin, is_aside, trip)

    def _blame(self, journeys: list[Journey], origin: Item | None, is_aside: bool, trip: Trip | None = None) -> None:
        trip = trip or journeys[0].trip
        step = origin.step if origin else Step("collate", None)
        self._tallies.of(trip.key, step, is_aside, (origin, is_aside, trip.depth)).add(journeys)

    def conclude(self) -> Iterator[Finding]:
        for tally in self._tallies:
            origin, is_aside, depth = tally.evidence
            what = "NaN" if origin is None or origin.field.nan else "inf"
            which = self._tallies.which(tally)
            if depth < STATS:
                message = f"{what} reached the batch in {which}. To see which op made it, replay() the sample."
            elif origin is None or origin.parent is None:
                message = f"{tally.step.name} gave {what} in {which}. Impute the missing values, or drop the sample."
            else:
                message = f"{tally.step.name} made {what} in {which}. {_advice(origin.parent, what)}"
            yield tally.finding("non-finite", "info" if is_aside else "error", message)


def _origin(item: Item) -> Item:
    """The earliest state in the unbroken run of bad ones. NaN that an op made of inf has that inf's cause."""
    while item.parent is not None and _is_bad(item.parent):
        item = item.parent
    return item


def _advice(given: Item, what: str) -> str:
    low, high = given.field.min, given.field.max
    if low is None or given.is_batch:
        return "Guard its division, log or root, or drop the sample."
    if low == high:
        culprit = "division" if what == "NaN" else "division or log"
        return f"Its input was all {'zeros' if low == 0 else f'{low:.3g}'}. Guard the {culprit}, or drop the sample."
    return f"Its input spanned {between(low, high)}. Guard its division, log, root or cast, or drop the sample."
