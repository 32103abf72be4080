"""Level `auto`: a journal of every batch, records of a few, and the values of those that went wrong."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from datafetch.files.placement import Checkpoint
from datafetch.recording.request import FOLLOW_UP, RecordRequest
from datafetch.recording.sources import named_files
from datafetch.records.journal.journal import Journal
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import STATS, BatchLog, Origin
from datafetch.records.run import LoaderState, Spike
from datafetch.session.archive import Archive
from datafetch.session.file_names import FileNames
from datafetch.session.first_batches import FirstBatches
from datafetch.session.pacing import MOST_DETAIL_BYTES, Pacer
from datafetch.session.policy import Policy, Weights
from datafetch.session.step_counter import StepCounter
from datafetch.session.suspects import HeldBatches, log_of_repair, log_of_suspect

_JOURNAL_ONLY = RecordRequest(journal=True)
_NOT_FINITE, _SPIKE = "were not finite", "made the loss jump"
# Of the batches that went wrong in one way, so many have records, and so many of those have values.
_MOST_KEPT, _MOST_WITH_VALUES = 256, 16
_MOST_UNNUMBERED = 256


class AutoPolicy(Policy):
    """The journal's only writer.

    The thread that iterates a loader adds its batches, and the loop's thread adds their steps and losses. A live
    file's thread only reads the journal.
    """

    def __init__(self, archive: Archive, steps: StepCounter) -> None:
        super().__init__(archive)
        self.may_read_weights, self._steps = False, steps
        self._pacers: dict[tuple[str, int | None, bool], Pacer] = defaultdict(Pacer)
        self._detail_bytes = Counter[object]()  # by loader
        self._kept = Counter[str]()  # by what went wrong
        self._unnumbered: deque[BatchLog] = deque(maxlen=_MOST_UNNUMBERED)  # stored logs whose step may yet change
        self._first = FirstBatches(archive)
        self.pause()

    def pause(self) -> None:
        self._first.finish()
        self._held = HeldBatches()
        self._names: dict[tuple[str, int | None], FileNames] = {}

    @property
    def _journal(self) -> Journal:
        return self.archive.store.journal

    def _pacer(self, origin: Origin) -> Pacer:
        return self._pacers[origin.split, origin.loader, origin.sanity]

    def request(self, batch: int) -> RecordRequest:
        settings = self.archive.settings
        self.archive.store.set_budget(settings.budget)
        return RecordRequest(STATS, lines=settings.lines is not False) if batch == FOLLOW_UP else _JOURNAL_ONLY

    def detail_for(self, origin: Origin, batch: int, workers: int, *, is_first: bool) -> RecordRequest | None:
        if not self._pacer(origin).is_due(batch, workers, is_first=is_first):
            return None
        return self.request(FOLLOW_UP)._replace(room=self._first.room_for(origin))

    def receive(self, log: BatchLog) -> None:
        size = len(log.packed) + len(log.packed_statements) + sum(map(len, log.generators.values()))
        self._pacer(log.origin).recorded(log.timing.ours, size, follows=log.follows)
        # Another fetcher or a hook may ask for the records of every batch.
        self._detail_bytes[log.origin[:2]] += size
        if self._detail_bytes[log.origin[:2]] < 2 * MOST_DETAIL_BYTES or log.failures:
            self._first.add(self._store(log, with_values=False), log.values)

    def _store(self, log: BatchLog, *, with_values: bool) -> BatchLog:
        journal = self._journal
        # The records of a hook that got several loaders' batches at once have no entry of their own.
        entry = journal.entry_of(log.origin) or journal.entry_of(log.origin._replace(loader=0))
        log = dataclasses.replace(log, step=entry.step if entry else None, attempt=journal.attempt)
        self._unnumbered.append(stored := self.archive.add(log, with_values=with_values))
        return stored

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        origin, file, key = entry.origin, self.archive.file, entry.origin[:2]
        if (latest := self._journal.entries(*key)) and latest[-1].origin.rank != origin.rank:
            self._begin_attempt()  # The process has joined its group, and a page is of one rank.
        entry.step = self._steps.arrived() if self.archive.store.run.trains_on(origin) else self._steps.current or 0
        self._first.count(origin)
        self._pacer(origin).made(entry.making, entry.size)
        if key not in self._names or self._names[key].dataset is not dataset:
            self._names[key] = FileNames(dataset)
        entry.names = self._names[key].of_entry(entry, only_new=file is not None)
        self.archive.store.run.count_batch(origin)
        self._journal.add(entry, self.archive.settings.budget, has_file=file is not None and file.open(origin))

    def add_states(self, origin: Origin, states: dict[str, bytes]) -> None:
        if entry := self._journal.entry_of(origin):
            self._journal.change(entry, states=entry.states | states)

    def not_finite(self, origin: Origin, batch: Any, stage: str = "") -> None:
        entry = self._journal.entry_of(origin)
        # A hook may only pass on the NaN that the loader has made.
        if entry is not None and not (stage and entry.finite is False):
            self._journal.change(entry, finite=False)
            self._keep(entry, batch, _NOT_FINITE, stage)

    def finite_after(self, origin: Origin, batch: Any, stage: str) -> None:
        if (entry := self._journal.entry_of(origin)) is not None and entry.finite is False:
            self._journal.change(entry, finite=True)
            if self._kept[_NOT_FINITE] <= _MOST_KEPT:
                self._store(log_of_repair(entry, batch, stage), with_values=False)

    def await_loss(self, origin: Origin, batch: Any) -> None:
        self._held.hold(origin, batch, self.archive.settings.budget, is_in_use=self.archive.store.run.losses > 0)

    def add_loss(self, origins: Sequence[Origin], loss: float, usual: float | None, *, is_spike: bool) -> list[Spike]:
        for origin in origins:
            batch, entry = self._held.release(origin), self._journal.entry_of(origin)
            if entry is not None:
                self._journal.change(entry, loss=loss)
                if is_spike and entry.finite is not False:
                    self._keep(entry, batch, _SPIKE)
        return [
            Spike(origin, loss, usual, self.step_of(origin), self._journal.attempt) for origin in origins if is_spike
        ]

    def _keep(self, entry: JournalEntry, batch: Any, why: str, stage: str = "") -> None:
        """Record a batch that went wrong, with its values."""
        self._kept[why] += 1
        if self._kept[why] > _MOST_KEPT:
            self.archive.note(f"More than {_MOST_KEPT} batches {why}. The later ones are only in the journal.")
            return
        room = self.archive.store.room_for_values
        if self._kept[why] > _MOST_WITH_VALUES:
            self.archive.note(f"Only the first {_MOST_WITH_VALUES} batches that {why} have their values kept.")
            room = 0
        names = self._names.get(entry.origin[:2]) or FileNames(None)
        carried = named_files(batch, entry.size)
        files = [names.file_of(index) or name for index, name in zip(entry.indices, carried, strict=True)]
        log = log_of_suspect(entry, batch, files, room, stage, is_spike=why == _SPIKE)
        self._store(log, with_values=bool(log.values))

    def set_step(self, origins: Sequence[Origin], step: int) -> None:
        for origin in origins:
            entry = self._journal.entry_of(origin)
            if entry is not None and entry.step != step:
                self._journal.change(entry, step=step)
                has_logs, whole = entry.is_detailed or entry.finite is False, origin._replace(loader=None)
                for log in (*self._unnumbered, *self.archive.recent) if has_logs else ():
                    if log.origin in (origin, whole) and log.attempt == self._journal.attempt:
                        log.step = step

    def step_of(self, origin: Origin) -> int | None:
        entry = self._journal.entry_of(origin)
        return entry.step if entry else None

    def restart_steps(self) -> None:
        self._renumber(self._steps.current)
        if (file := self.archive.file) and not self._steps.current:
            file.restart_steps(self._journal.attempt)

    def _renumber(self, step: int | None) -> None:
        """Give one step to all that this attempt has seen so far."""
        journal, store = self._journal, self.archive.store
        for log in (*store.logs, *self._unnumbered, *self.archive.recent):
            if log.attempt == journal.attempt:
                log.step = step
        store.run.spikes = [
            one._replace(step=step) if one.attempt == journal.attempt else one for one in store.run.spikes
        ]
        for entry in journal.open_entries():
            journal.change(entry, step=step)

    def begin_training(self, *, is_resumed: bool) -> None:
        if is_resumed and not (self.archive.store.run.losses or self.archive.store.run.loader_states):
            # What the program has only looked at must not pass for a new attempt at the first steps.
            self._renumber(None)
        self._begin_attempt()
        self.archive.store.run.resumes += (self._journal.attempt,) * is_resumed
        if file := self.archive.file:
            file.begin_attempt(is_resumed=is_resumed)

    def state_taken(self, fingerprint: Weights, origin: Origin) -> None:
        if self._steps.has_trainer or not self._journal.entries(*origin[:2]):
            return
        state = LoaderState(str(fingerprint()), self._steps.upcoming, origin.loader, origin.epoch)
        self.archive.store.run.add_loader_states([state])
        if file := self.archive.file:
            file.add_checkpoint(Checkpoint(state.step, state.fingerprint), may_be_frequent=True)

    def resume_from(self, fingerprint: Weights, rank: int) -> LoaderState | None:
        if self._steps.has_trainer:
            return None
        wanted, file = fingerprint(), self.archive.file

        def found_in(states: Iterable[LoaderState]) -> LoaderState | None:
            return {one.fingerprint: one for one in states}.get(str(wanted))

        if state := found_in(self.archive.store.run.loader_states) or (file and found_in(file.stored_states(rank))):
            self.begin_training(is_resumed=True)
            self.begin_at(state.step, lambda: wanted)
            self._steps.resume_at(state.step)
        return state or None

    def _begin_attempt(self) -> None:
        self._journal.begin_attempt()
        self._unnumbered.clear()
        self.pause()  # Each attempt names its samples' files anew.

    def begin_at(self, step: int, weights: Weights) -> None:
        if file := self.archive.file:
            file.begin_at(Checkpoint(step, weights()))

    def add_checkpoint(self, step: int, weights: Weights) -> None:
        if file := self.archive.file:
            file.add_checkpoint(Checkpoint(step, weights()))

    def wait_share(self, split: str) -> float:
        return self._journal.recent_wait_share(split)
