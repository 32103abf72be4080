"""Samples and batches that raised."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from datafetch.analysis.checks.base import Check, Key, Study, Tallies, called, times
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Step
from datafetch.analysis.trips import Journey, Trip
from datafetch.records.entry import Entry
from datafetch.values.summary import Field
from datafetch.values.walk import Path

# A form that fewer samples than this have is no rule that the others break.
_USUAL = 0.6
_MOST_SURVEYED = 2000


def _kind(field: Field) -> str:
    kind = "a number" if field.type in ("int", "float", "bool") else field.type
    return f"{kind} with {len(field.shape)} axes" if field.dtype and field.shape and "PIL" not in kind else kind


def _form(field: Field) -> str:
    return f"{field.type} {times(field.shape)}" if field.dtype and field.shape else _kind(field)


def _dtype(field: Field) -> str:
    return field.dtype or ""


_ASPECTS: tuple[Callable[[Field], str], ...] = (_form, _kind, _dtype)


class Failures(Check):
    codes = ("load-failure", "collate-failure")
    most_samples = None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._raised = Tallies(study)
        self._uncollated: list[tuple[Trip, Entry]] = []
        self._surveyed: Counter[Key] = Counter()
        self._calls: Counter[object] = Counter()
        self._forms: dict[object, dict[tuple[Path, int], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))

    def see(self, trip: Trip) -> None:
        self.ran = True
        failed = [log.entries[position] for log in trip.logs for position in log.failures]
        if self._surveyed[trip.key] < _MOST_SURVEYED:
            self._surveyed[trip.key] += len(trip.samples)
            for entry in (entry for journey in trip.samples for entry in journey.entries if entry.summary):
                step = (trip.key, Step(entry.stage, entry.op).key)
                self._calls[step] += 1
                for field in entry.summary.fields if entry.summary else ():
                    for aspect, describe in enumerate(_ASPECTS):
                        self._forms[step][field.path, aspect][describe(field)] += 1
        for entry in failed:
            journey = next((one for one in trip.journeys if one.sample == entry.sample), None)
            if entry.stage == "collate":
                self._uncollated.append((trip, entry))
            elif journey:
                self._raised.hit(journey, Step(entry.stage, entry.op), entry, (entry.error or "").partition(":")[0])

    def conclude(self) -> Iterator[Finding]:
        for tally in self._raised:
            entry = tally.evidence
            given = entry.given.fields[0] if entry.given else None
            got = f" It was given {_form(given)}." if given else ""
            advice = "Fix the op" if entry.sample is None else "Repair or remove the data, or handle the case"
            message = f"{tally.step.name} raised for {self._raised.which(tally)}. {_sentence(entry)}{got} {advice}."
            yield tally.finding("load-failure", "error", message)
        odd = Tallies(self.study)
        for trip, entry in self._uncollated:
            self._explain(trip, entry, odd)
        for tally in odd:
            entry, why = tally.evidence
            message = f"Collation failed on {odd.which(tally)}. {why} {_sentence(entry)}"
            yield tally.finding("collate-failure", "error", message)

    def _explain(self, trip: Trip, entry: Entry, odd: Tallies) -> None:
        done = [journey for journey in trip.samples if journey.output]
        for aspect in range(len(_ASPECTS)):
            oddities = [(one, found) for one in done if (found := self._oddity(one, one.entries[-1], aspect))]
            for journey, (path, mine, usual) in oddities:
                step = self._first_odd(journey)
                since = (
                    "It was loaded so."
                    if step.stage == "load_sample"
                    else f"It first differed at {step.label or step.stage}."
                )
                why = f"There {called(path)} is {mine}, where others have {usual}. {since} Convert it, or drop it."
                odd.hit(journey, step, (entry, why), (path, aspect))
            if oddities:
                return
        forms = self._forms[trip.key, ("per_sample_transform", None)]
        ragged = next((path for (path, aspect), seen in forms.items() if not aspect and len(seen) > 1), None)
        why = "No sample stands out: give a collate_fn that handles them, or convert them to tensors."
        if ragged is not None:
            shapes = ", ".join(list(forms[ragged, 0])[:3])
            why = f"The shape of {called(ragged)} varies: {shapes}. Resize or pad it, or give a collate_fn."
        odd.of(trip.key, Step(entry.stage, entry.op), None, (entry, why)).add(done)

    def _oddity(self, journey: Journey, entry: Entry, aspect: int) -> tuple[Path, str, str] | None:
        step = (journey.trip.key, Step(entry.stage, entry.op).key)
        mine = {field.path: _ASPECTS[aspect](field) for field in (entry.summary.fields if entry.summary else ())}
        for (path, of), seen in self._forms[step].items():
            (usual, count), lacking = seen.most_common(1)[0], self._calls[step] - seen.total()
            if lacking > count:
                usual, count = "missing", lacking
            if of == aspect and count >= _USUAL * self._calls[step] and mine.get(path, "missing") != usual:
                return path, mine.get(path, "missing"), "none" if usual == "missing" else usual
        return None

    def _first_odd(self, journey: Journey) -> Step:
        """The start of the last run of steps at which the sample stood out, or at which all samples differed."""
        first: Any = journey.entries[-1]
        for entry in reversed(journey.entries):
            if any(self._oddity(journey, entry, aspect) for aspect in range(len(_ASPECTS))):
                first = entry
            elif first.op or first.stage != journey.entries[-1].stage or entry.op is None:
                break
        return Step(first.stage, first.op)


def _sentence(entry: Entry) -> str:
    text = (entry.error or "").strip().splitlines()[0][:300]
    return text if text.endswith(".") else f"{text}."
