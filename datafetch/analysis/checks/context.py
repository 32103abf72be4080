"""What the rules share during one pass over the data."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

from datafetch.analysis.checks.wording import folders_to_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.signals.text.sequences import Sequences, sequences_of
from datafetch.records.identity import Ledger
from datafetch.records.incidents import Incident
from datafetch.records.journal.steps import Steps
from datafetch.records.run import Run, Spike
from datafetch.records.screen import Screen
from datafetch.records.selection import Selection
from datafetch.records.sketches import Sketches
from datafetch.values.fields.roles import Reading

Signal = TypeVar("Signal")
HELD_OUT = ("val", "test")


class CheckContext:
    """The facts of the run, and the measurements that several rules read.

    There is no `selection` while a scan is still running.
    """

    def __init__(self, run: Run, selection: Selection | None = None) -> None:
        self.run, self._selection = run, selection
        self.is_streaming = selection is None
        self.epoch_sizes: Counter[tuple[LoaderKey, int]] = Counter()  # the samples that were seen in each epoch
        self.examples: list[SampleTrace] = []  # the first cases of each fault, whose values a scan keeps
        self.tables: list[Any] = []  # every rule's `EvidenceTable`s
        self.is_screened = False  # whether the batch that is being judged was only screened
        self.passed_over: Counter[LoaderKey] = Counter()  # the screened samples before those that stood out
        self.readings: dict[LoaderKey, Reading] = {}  # of the latest sample in detail, by which screened ones are read
        self._signals: dict[type, Any] = {}
        self._sequences: list[Sequences] = []  # of the latest batch

    def fact(self, loader: LoaderKey, name: str, default: Any = None) -> Any:
        """Something that was noted of a loader when it was iterated, such as whether it is a "stream"."""
        return self.run.facts.get(loader, {}).get(name, default)

    def is_outside_a_group(self, loader: LoaderKey) -> bool:
        """Whether a loader ran in no process group. A launcher's ranks are then each on their own."""
        return bool(self.fact(loader, "world_size") == 1)

    def should_shuffle(self, loader: LoaderKey) -> bool:
        """Whether it is a training loader. A bare dataset has no order, and `overfit_batches` fixes it on purpose."""
        return loader[0] == "train" and not (self.fact(loader, "bare") or self.fact(loader, "overfits"))

    def may_be_told_the_epoch(self, loader: LoaderKey) -> str:
        """A sentence, if a dataset has a `set_epoch` that a scan did not call, and that the user's loop may."""
        if not self.fact(loader, "has_set_epoch") or self.fact(loader, "told_epoch"):
            return ""
        return " That is no fault if your loop calls the dataset's set_epoch. Lightning does not, nor did this scan."

    def ranks_of_a_replica(self, loader: LoaderKey) -> int:
        """How many ranks may get the same samples, as those do that hold parts of one copy of the model."""
        if self.is_outside_a_group(loader):
            return len({key[3] for key in self.run.lengths}) or 1
        ranks: int = self.fact(loader, "world_size", 1)
        return max(1, ranks // (self.fact(loader, "replicas") or ranks))

    @property
    def spikes(self) -> list[Spike]:
        return self._selection.spikes() if self._selection else self.run.spikes

    @property
    def steps(self) -> Steps | None:
        return self._selection.steps if self._selection else None

    def replay_command(self, loader: LoaderKey, step: int) -> str:
        """What to type, or without a file what to call, to make the batches of a step again."""
        file, split = self._selection.store.journal.file if self._selection else None, loader[0]
        flags = f"--step {step}" + ("" if split == "train" else f" --split {split}")
        if self.fact(loader, "no_loader"):
            return "your own code, as a loop with no DataLoader cannot be replayed"
        if self.run.command and file is None:
            return f"--replay FILE {flags}, after a run with --save FILE"
        if self.run.command:
            return f" --replay {shlex.quote(file or '')} {flags} ".join(self.run.command)
        if file is None:
            return f"replay(source, capture, step={step}{'' if split == 'train' else f', split={split!r}'})"
        return f"datafetch replay TARGET {shlex.quote(file)} {flags}"

    def signal(self, kind: type[Signal]) -> Signal:
        """The one instance of a class in `signals/`, so that all rules read the same measurements."""
        if kind not in self._signals:
            self._signals[kind] = kind()
        found: Signal = self._signals[kind]
        return found

    def sequences_of(self, batch: BatchTrace) -> list[Sequences]:
        """The token sequences of a batch, read once for all the rules."""
        if not (self._sequences and self._sequences[0].trace.batch is batch):
            self._sequences = list(sequences_of(batch, self.run))
        return self._sequences

    @property
    def incidents(self) -> tuple[Incident, ...]:
        """What went wrong with the selected batches."""
        return self.run.incidents if self._selection is None else self._selection.incidents()

    @cached_property
    def ledger(self) -> Ledger:
        """Who each selected sample was, also where a scan dropped its records."""
        ledger = Ledger()
        if self._selection is None:
            return ledger
        for log, _ in self._selection.records.parts:
            ledger.add(log)
        for key, columns in self._selection.dropped_samples().items():
            ledger.extend(key, *columns)
        return ledger

    @cached_property
    def loaders(self) -> list[LoaderKey]:
        """Those of which all was selected, also if they gave no batch."""
        return [key for key in self.run.facts if self._selection is None or self._selection.holds_all(*key)]

    @cached_property
    def sketches(self) -> Sketches:
        """What a scan has kept of every sample of those loaders."""
        return self.run.sketches if self._selection is None else self._selection.run().sketches

    def with_sources(self, loader: LoaderKey, indices: list[int]) -> list[tuple[int, str | None]]:
        """Each index with its sample's file, if the dataset is map-style and the sample's records were kept."""
        parts = self._selection.records.parts if self._selection and not self.fact(loader, "stream") else ()
        logs = (log for log, _ in parts if log.origin[:2] == loader)
        samples = (pair for log in logs for pair in zip(log.indices, log.sources, strict=False))
        sources = {index: source for index, source in samples if type(index) is int}
        screened = self.run.sources.get(loader, {})
        return [(index, sources.get(index, screened.get(index))) for index in indices]

    def labels_in(self, batch: BatchTrace, screen: Screen) -> dict[int, Any]:
        """The class label of each screened sample that has one, by its position."""
        reading = self.readings.get(batch.loader)
        return screen.labels(reading.class_label) if reading else {}

    def folders_to_name(self, loader: LoaderKey, files: Iterable[str | None]) -> int:
        """How many folders a message must name, to tell these files from each other and from the loader's others."""
        return folders_to_name(self._selection.store.logs if self._selection else (), loader, files)

    def size_of(self, loader: LoaderKey) -> int:
        """How many samples the loader's fullest epoch had."""
        sizes = self.epoch_sizes.copy()
        for key, columns in self._selection.dropped_samples().items() if self._selection else ():
            sizes[key[:2], key[2]] += len(columns[0])
        return max((size for (key, _), size in sizes.items() if key == loader), default=0)


def train_and_held_out(
    loaders: Collection[LoaderKey], *, every_train: bool = False
) -> Iterator[tuple[LoaderKey, LoaderKey]]:
    """Pair each validation or test loader with the first training loader, or with every one."""
    train = [loader for loader in loaders if loader[0] == "train"]
    return product(train if every_train else train[:1], [loader for loader in loaders if loader[0] in HELD_OUT])
