"""Training makes the same random draws in several workers, ranks or epochs.

Why it matters: The augmentation is far less varied than it looks, so the model overfits sooner.

How it is detected: A generator is in the same state before two different samples, in the first 64 batches of each
worker, rank and epoch. A scan reads the generators around each op; other captures have their states before each batch.

When it can be wrong: A fixed augmentation is meant. Generators that are made afresh in each call are not seen. Ranks
that draw alike after `seed_everything` are only `info`.

Fix: Do not seed a global generator with a constant in an op or a `worker_init_fn`. Seed a generator that an op owns in
`worker_init_fn`, from `get_worker_info().seed`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, narrowed
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.log import PROBE
from datafetch.records.verdicts import SAMPLES, Verdict

_GLOBAL = {"torch": "torch's", "numpy": "NumPy's", "python": "Python's"}
# Seeds are set when a worker or an epoch starts, so a repeat shows in the first batches.
_FIRST_BATCHES = 64
# A finding needs at least 2 of a worker's draws, and half of them all, to repeat earlier ones.
_FEWEST_REPEATS, _LEAST_SHARE = 2, 0.5


class _Reader(NamedTuple):
    """One worker in one epoch."""

    epochs: int
    ranks: int
    workers: int | None


@dataclass
class _Generator:
    """What one generator of one loader did."""

    repeated: Evidence
    step: Maker | None = None  # the first that drew from it and changed the data
    first_seen: dict[int, tuple[_Reader, object]] = dataclasses.field(default_factory=dict)  # by state
    draws: Counter[_Reader] = dataclasses.field(default_factory=Counter)
    repeats: Counter[tuple[_Reader, str]] = dataclasses.field(default_factory=Counter)  # also by what differs
    began_alike: set[tuple[_Reader, str]] = dataclasses.field(default_factory=set)

    def drew(self, trace: SampleTrace, state: int, reader: _Reader) -> None:
        place = (trace.batch.origin.batch, trace.sample)
        first, first_place = self.first_seen.setdefault(state, (reader, place))
        self.draws[reader] += 1
        # Within one sample, the same seed for an image and for its mask is on purpose.
        if (first, first_place) != (reader, place):
            differences = (name for name in _Reader._fields if getattr(first, name) != getattr(reader, name))
            key = (reader, next(differences, "samples"))
            self.repeats[key] += 1
            # Ops that draw a varying number of times drift apart, but they still began alike.
            if self.draws[reader] == 1:
                self.began_alike.add(key)
            self.repeated.add(trace.samples)

    def repeats_across(self) -> list[str]:
        """Which of "epochs", "ranks", "workers" and "samples" draw alike."""
        keys = [
            key
            for key, count in self.repeats.items()
            if key in self.began_alike or count >= max(_FEWEST_REPEATS, _LEAST_SHARE * self.draws[key[0]])
        ]
        return list(dict.fromkeys(across for _, across in keys))


class RepeatedRandomness(Rule):
    code, topic = "repeated-randomness", Topic.ORDER
    needs, every_epoch, compares_ranks = "two workers, ranks or epochs", True, True

    def begin(self) -> None:
        self._batches: dict[LoaderKey, Counter[_Reader]] = defaultdict(Counter)
        self._generators: dict[tuple[LoaderKey, str], _Generator] = {}
        self._previous: dict[tuple[LoaderKey, str, _Reader], tuple[int, SampleTrace]] = {}

    def see(self, batch: BatchTrace) -> None:
        reader, batches = _Reader(batch.origin.epoch, batch.origin.rank, batch.worker), self._batches[batch.loader]
        batches[reader] += 1
        if batch.split != "train" or batches[reader] > _FIRST_BATCHES:
            return
        self.ran |= len(batches) > 1
        if batch.depth >= PROBE:
            self._see_ops(batch, reader)
        elif batch.samples:
            self._see_states(batch, reader)

    def _generator(self, loader: LoaderKey, name: str) -> _Generator:
        if (loader, name) not in self._generators:
            is_stream = bool(self.context.fact(loader, "stream"))
            self._generators[loader, name] = _Generator(Evidence(loader, is_stream=is_stream))
        return self._generators[loader, name]

    def _see_ops(self, batch: BatchTrace, reader: _Reader) -> None:
        for trace in batch.traces:
            for entry in trace.entries:
                for name, state in entry.draws.items() if entry.draws else ():
                    generator = self._generator(batch.loader, name)
                    is_better = generator.step is None or (entry.op and not generator.step.op)
                    if is_better and entry.given != entry.summary:
                        generator.step = _first_to_draw(trace, entry, name)
                    generator.drew(trace, state, reader)

    def _see_states(self, batch: BatchTrace, reader: _Reader) -> None:
        """Count the states that batches began in, for generators that moved from one batch to the next."""
        for name, state in batch.logs[0].generators.items():
            # The model draws from the consumer's generators, and albumentations draws a chance even for fixed ops.
            if ":" in name or (batch.worker is None and name in _GLOBAL) or "py_random" in name:
                continue
            previous = self._previous.get((batch.loader, name, reader))
            self._previous[batch.loader, name, reader] = hash(state), batch.samples[0]
            if previous and previous[0] != hash(state):
                generator = self._generator(batch.loader, name)
                generator.step = generator.step or _owner(name, batch.samples[0])
                generator.drew(previous[1], previous[0], reader)

    def conclude(self) -> Iterator[Verdict]:
        reported: set[tuple[LoaderKey, bool]] = set()
        for (loader, name), generator in self._generators.items():
            across, is_global = generator.repeats_across(), name in _GLOBAL
            if self.context.ranks_of_a_replica(loader) > 1:
                across = [one for one in across if one != "ranks"]  # the parts of one model must get equal batches
            if generator.step is None or not across or (loader, is_global) in reported:
                continue
            reported.add((loader, is_global))
            generator.repeated.step = generator.step
            whose = f"{_GLOBAL[name]} global generator" if is_global else f"a generator of its own ({name.lstrip('.')})"
            if across == ["ranks"]:
                advice = "Seed each rank differently."
            elif is_global:
                advice = "Do not seed it with a constant, here or in a worker_init_fn."
            else:
                advice = "Each worker starts from a copy of it: seed it in worker_init_fn from get_worker_info().seed."
            message = (
                f"{generator.step.name} makes the same draws in different {' and '.join(across)}, from {whose}, in "
                f"{SAMPLES}. {advice}"
            )
            is_usual = across == ["ranks"] and is_global and self.context.fact(loader, "seeded_alike")
            doubt = self.context.may_be_told_the_epoch(loader) if across == ["epochs"] else ""
            yield self.verdict(generator.repeated, "info" if is_usual or doubt else "warning", message + doubt, 0)


def _first_to_draw(trace: SampleTrace, entry: Entry, generator: str) -> Maker:
    """The statement that seeds a generator or, failing that, the first that draws from this one."""
    step = narrowed(trace, entry, lambda one: any(call.endswith("seed") for call in syntax_of(one.line).calls))
    return step if step.is_statement else narrowed(trace, entry, lambda one: generator in (one.draws or ()))


def _owner(generator: str, sample: SampleTrace) -> Maker:
    """The op whose place is the longest start of the generator's path."""
    path = generator.replace(".transforms.", ".").replace("._modules.", ".") + "."
    entries = [entry for entry in sample.entries if entry.op and f".{entry.op.place}." in path]
    entry = max(entries, key=lambda entry: len(entry.op.place if entry.op else ""), default=None)
    return Maker.of(entry) if entry else NO_STEP
