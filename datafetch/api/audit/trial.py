"""What one run of an audit is told to do, and what it brings back."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.recording.request import RecordRequest
from datafetch.records.journal.pages import JournalEntry, identities_in
from datafetch.records.log import BatchLog, Origin
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from datafetch.values.identities import identities_of_rows


class Stop(NamedTuple):
    """Where a checkpoint is saved: after so many batches of an epoch, or with `None` once that has ended."""

    epoch: int
    batches: int | None
    words: str

    @property
    def name(self) -> str:
        return f"{self.epoch}-{self.batches}"


class Plan(NamedTuple):
    """One run: from the start or from a checkpoint, up to the end of an epoch."""

    folder: Path  # of the checkpoints
    epochs: int
    length: int  # the batches of an epoch
    is_cut: bool  # whether the loader has more than that
    saves: tuple[Stop, ...] = ()
    resumes: Stop | None = None

    def checkpoint(self, stop: Stop) -> Path:
        return self.folder / stop.name


class Served(NamedTuple):
    origin: Origin
    worker: int | None
    identities: np.ndarray


@dataclass
class Trial:
    """What one rank got."""

    served: list[Served] = field(default_factory=list)
    cuts: dict[Stop, int] = field(default_factory=dict)  # for each checkpoint, how many of those came before it
    facts: dict[Any, dict[str, Any]] = field(default_factory=dict)
    lengths: dict[Any, tuple[int, bool]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # by split, from its first batch to its last
    is_dispatched: bool = False  # whether Accelerate would load all batches on one rank


class TrialPolicy(Policy):
    """Asks for nothing but the journal's entries, and keeps the samples of those batches that are `taken`."""

    def __init__(self) -> None:
        super().__init__(Archive(Settings(stall=float("inf"))))
        self.may_read_weights, self.trial = False, Trial()
        self._waiting: dict[Origin, Served] = {}
        self._began: dict[str, float] = {}

    def fetcher(self) -> BaseDataFetcher:
        fetcher = BaseDataFetcher(enabled=True)
        fetcher._session = Session(self)
        return fetcher

    def request(self, batch: int) -> RecordRequest:
        return RecordRequest(journal=True)

    def receive(self, log: BatchLog) -> None:
        """A batch that raises ends the trial."""

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        ids = (
            identities_in(entry.packed_indices)
            if entry.packed_indices
            else np.array(identities_of_rows(batch), np.uint64)
        )
        self._waiting[entry.origin] = Served(entry.origin, entry.worker, ids)
        if not entry.packed_indices:
            self.archive.store.run.facts.setdefault(entry.origin[:2], {})["stream"] = True
        self.archive.store.run.count_batch(entry.origin)
        split, now = entry.origin.split, time.monotonic()
        self.trial.seconds[split] = now - self._began.setdefault(split, now)

    def set_step(self, origins: Any, step: int) -> None:
        self.trial.served += [self._waiting.pop(one) for one in origins if one in self._waiting]

    def take_all(self, epoch: int) -> None:
        """Take the batches that have come as trained on in this epoch, in a loop of our own."""
        self.trial.served += [one._replace(origin=one.origin._replace(epoch=epoch)) for one in self._waiting.values()]
        self._waiting.clear()

    def saved(self, stop: Stop) -> None:
        self.trial.cuts[stop] = len(self.trial.served)

    def result(self) -> Trial:
        run = self.archive.store.run
        if failures := [note for note in run.notes if "fault of its own" in note]:
            raise RuntimeError(failures[0])
        self.trial.facts, self.trial.lengths = run.facts, run.lengths
        return self.trial
