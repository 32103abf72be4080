"""Random draws that repeat in training, or that happen in evaluation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from datafetch.analysis.checks.base import NEEDS_STATS, Check, Key, Study
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Step
from datafetch.analysis.trips import Journey, Trip
from datafetch.records.entry import Entry
from datafetch.records.log import PROBE, STATS
from datafetch.values.summary import Summary

_GLOBAL = {"torch": "torch's", "numpy": "NumPy's", "python": "Python's"}
_FIRST_BATCHES = 64


def _changed(entry: Entry) -> bool:
    return entry.given is None or entry.given != entry.summary


class RepeatedRandomness(Check):
    codes = ("repeated-randomness",)
    needs, most_samples = "two workers, ranks or epochs", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._contexts: dict[Key, Counter[Any]] = defaultdict(Counter)
        # By loader and generator, where each state was first seen: as (epoch, rank, worker) and sample.
        self._seen: dict[tuple[Key, str], dict[int, tuple[Any, Any]]] = defaultdict(dict)
        self._draws: dict[tuple[Key, str], Counter[Any]] = defaultdict(Counter)
        self._repeats: dict[tuple[Key, str], Counter[tuple[Any, str]]] = defaultdict(Counter)
        self._drawers: dict[tuple[Key, str], Step] = {}
        self._last: dict[tuple[Key, str, Any], tuple[int, Trip]] = {}

    def see(self, trip: Trip) -> None:
        context = (trip.origin.epoch, trip.origin.rank, trip.worker)
        self._contexts[trip.key][context] += 1
        if trip.split != "train" or self._contexts[trip.key][context] > _FIRST_BATCHES:
            return
        self.ran |= len(self._contexts[trip.key]) > 1
        if trip.depth >= PROBE:
            for journey in trip.journeys:
                for entry in journey.entries:
                    for generator, state in entry.draws.items() if entry.draws else ():
                        known = self._drawers.get((trip.key, generator))
                        if _changed(entry) and (known is None or (entry.op and not known.op)):
                            self._drawers[trip.key, generator] = Step(entry.stage, entry.op)
                        self._count(journey, generator, state, context)
        elif trip.samples:
            self._count_batches(trip, context)

    def _count_batches(self, trip: Trip, context: Any) -> None:
        """Without a scan's records, the states that batches began in, of generators that moved between batches."""
        for generator, state in trip.logs[0].generators.items():
            # The model draws from the consumer's generators, and albumentations draws a chance even for fixed ops.
            is_shared = trip.worker is None and generator in _GLOBAL
            if ":" in generator or is_shared or "py_random" in generator:
                continue
            last = self._last.get((trip.key, generator, context))
            self._last[trip.key, generator, context] = hash(state), trip
            if last and last[0] != hash(state):
                self._drawers.setdefault((trip.key, generator), _owner(generator, trip))
                self._count(last[1].samples[0], generator, last[0], context)

    def _count(self, journey: Journey, generator: str, state: int, context: Any) -> None:
        key, place = (journey.trip.key, generator), (journey.trip.origin.batch, journey.sample)
        first, first_place = self._seen[key].setdefault(state, (context, place))
        self._draws[key][context] += 1
        # Within one sample, the same seed for an image and for its mask is on purpose.
        if (first, first_place) != (context, place):
            kind = next(
                (
                    kind
                    for kind, one, other in zip(("epochs", "ranks", "workers"), first, context, strict=True)
                    if one != other
                ),
                "samples",
            )
            # Ops that draw a varying number of times drift apart, but they still began alike.
            self._repeats[key][context, kind] += 10**6 if self._draws[key][context] == 1 else 1
            self._tallies.of(journey.trip.key, Step("", None), generator).add(journey.concerns)

    def conclude(self) -> Iterator[Finding]:
        reported: set[tuple[Key, bool]] = set()
        for (key, generator), step in self._drawers.items():
            draws, repeats = self._draws[key, generator], self._repeats[key, generator]
            kinds = list(
                dict.fromkeys(
                    kind for (context, kind), count in repeats.items() if count >= max(2, 0.5 * draws[context])
                )
            )
            if kinds and (key, generator in _GLOBAL) not in reported:
                reported.add((key, generator in _GLOBAL))
                tally = self._tallies.of(key, Step("", None), generator)
                tally.step = step
                if generator in _GLOBAL:
                    whose = f"{_GLOBAL[generator]} global generator"
                    advice = "Do not seed it with a constant in an op or a worker_init_fn."
                else:
                    whose = f"a generator of its own ({generator.lstrip('.')})"
                    advice = (
                        "Each worker starts from a copy of it: seed it in worker_init_fn from get_worker_info().seed."
                    )
                advice = "Seed each rank differently." if kinds == ["ranks"] else advice
                message = (
                    f"{step.name} makes the same draws in different {' and '.join(kinds)}, from {whose}, in "
                    f"{tally.which()}. {advice}"
                )
                is_usual = kinds == ["ranks"] and generator in _GLOBAL and self.study.fact(key, "seeded_alike")
                yield tally.finding("repeated-randomness", "info" if is_usual else "warning", message)


def _owner(generator: str, trip: Trip) -> Step:
    """The op whose place is the longest start of the generator's path."""
    path = generator.replace(".transforms.", ".").replace("._modules.", ".") + "."
    entries = [entry for entry in trip.samples[0].entries if entry.op and f".{entry.op.place}." in path]
    entry = max(entries, key=lambda entry: len(entry.op.place if entry.op else ""), default=None)
    return Step(entry.stage, entry.op) if entry else Step("load_sample", None)


class RandomEval(Check):
    codes = ("random-eval",)
    depth, needs, most_samples = STATS, f"val or test, with {NEEDS_STATS}", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._outputs: dict[object, object] = {}
        self._seen: Counter[object] = Counter()
        self._rewritten: set[Key] = set()

    def see(self, trip: Trip) -> None:
        part = (trip.key, trip.origin.epoch, trip.origin.sanity, trip.origin.rank)
        if trip.split not in ("val", "test") or self._seen[part] >= 512:
            return
        self.ran = True
        self._seen[part] += len(trip.samples) or 1
        if any(log.rewritten for log in trip.logs) or any(
            entry.wrote and entry.given for one in trip.samples[:1] for entry in one.entries[1:2]
        ):
            self._rewritten.add(trip.key)
        for journey in trip.journeys:
            before: object = None if self.study.fact(trip.key, "stream") else repr(journey.index)
            if journey.sample is None:
                before = tuple(_arrays(one.entries[-1].summary, every_field=True) for one in trip.samples) or None
            blamed, calls = False, Counter[object]()
            for entry in journey.entries:
                step, made = Step(entry.stage, entry.op), _arrays(entry.summary) + _texts(entry)
                given = _arrays(entry.given, every_field=True) if entry.op else before
                calls[step.key] += 1
                if given and made:
                    differs = (
                        self._outputs.setdefault(
                            (trip.key, step.key, repr(journey.index), calls[step.key], given), made
                        )
                        != made
                    )
                    if (differs or _admits_chance(entry)) and not blamed:
                        blamed = True
                        self._tallies.hit(journey, step, entry)
                before = (before, _arrays(entry.summary, every_field=True))

    def conclude(self) -> Iterator[Finding]:
        first: dict[Key, Any] = {}
        for tally in self._tallies:
            if not (tally.step.stage == "load_sample" and tally.step.op is None and tally.key in self._rewritten):
                first.setdefault(tally.key, tally)
        for tally in first.values():
            entry = tally.evidence
            # Masking tokens afresh is how masked language models are usually evaluated.
            is_masking = any(field.min == -100 for field in entry.summary.fields)
            message = (
                f"{tally.step.name} is random in the {tally.key[0]} split, in {tally.which()}. Scores will vary from "
                "run to run. Give this split its own fixed transforms; a Subset shares its dataset's."
            )
            yield tally.finding("random-eval", "info" if is_masking else "warning", message)


def _arrays(summary: Summary | None, *, every_field: bool = False) -> tuple[int | None, ...]:
    """Fingerprints, without those of lone numbers and names, which may be times or counters."""
    return tuple(field.fingerprint for field in (summary.fields if summary else ()) if every_field or field.size > 1)


def _texts(entry: Entry) -> tuple[int | None, ...]:
    """Fingerprints of the texts that an op got and gave back."""
    given = {field.path for field in entry.given.fields if field.type == "str"} if entry.op and entry.given else ()
    return tuple(field.fingerprint for field in (entry.summary.fields if entry.summary else ()) if field.path in given)


def _admits_chance(entry: Entry) -> bool:
    """Workers that copy a generator repeat it in every epoch, so equal outputs do not prove an op fixed."""
    if entry.op is None or not _changed(entry):
        return False
    chance = entry.op.settings.get("p", entry.op.settings.get("prob"))
    by_chance = isinstance(chance, float) and 0 < chance < 1 and (entry.params or {}).get("fired")
    drew = entry.op.name.startswith("Rand") and set(entry.params or ()) - {"fired"}
    return bool(
        by_chance or drew or any(name.startswith(".") and "py_random" not in name for name in entry.draws or ())
    )
