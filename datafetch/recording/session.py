"""The state of one recorded run, and the policy that decides what is recorded of each batch."""

from __future__ import annotations

import dataclasses
import math
import os
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from datafetch.files.live import LiveFile
from datafetch.files.placement import Checkpoint
from datafetch.files.writing import checked_live_target
from datafetch.recording import watchdog
from datafetch.recording.arrivals import Arrival
from datafetch.recording.failed_steps import RecentBatches
from datafetch.recording.flight import JOURNAL_ONLY, NOT_FINITE, SPIKE, Flight
from datafetch.recording.request import RecordRequest
from datafetch.recording.sink import FOLLOW_UP
from datafetch.recording.step_counter import StepCounter
from datafetch.records.incidents import MOST_INCIDENTS, Incident
from datafetch.records.log import LIGHT, STATS, BatchLog, Origin
from datafetch.records.pages import JournalEntry
from datafetch.records.run import Spike
from datafetch.records.stages import unknown
from datafetch.records.store import Store, parse_budget

DEFAULT_BUDGET = "256MiB"
DEFAULT_STALL = 60.0
_DEPTHS = {"light": LIGHT, "stats": STATS, "values": STATS, "auto": STATS}
# A batch under a Trainer has two or three logs, so these cover the last dozen batches or so.
_RECENT_LOGS = 32
# They are held beside the budget, so of very large batches there are fewer.
_RECENT_BYTES, _FEWEST_RECENT_LOGS = 1 << 20, 4
_MOST_UNNUMBERED = 256


class Settings(NamedTuple):
    """The options of `enable`."""

    level: str = "values"
    budget: int = parse_budget(DEFAULT_BUDGET)
    every: int = 1
    to: Path | None = None
    lines: bool | None = None  # `None` leaves it to the level
    stall: float = DEFAULT_STALL

    @property
    def traces_lines(self) -> bool:
        return self.level == "auto" if self.lines is None else self.lines


def checked_settings(
    level: str,
    *,
    budget: int | str = DEFAULT_BUDGET,
    every: int = 1,
    to: str | os.PathLike[str] | None = None,
    lines: bool | None = None,
    stall: float = DEFAULT_STALL,
) -> Settings:
    if level not in _DEPTHS:
        raise ValueError(unknown("level", level, _DEPTHS))
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every={every!r} must be a whole number from 1 up: one batch in so many is recorded.")
    if level == "auto" and every != 1:
        raise ValueError(f"every={every} does not go with level 'auto', which chooses the batches to record itself.")
    target = None if to is None else checked_live_target(to)
    lines = None if lines is None else bool(lines)
    return Settings(level, parse_budget(budget), every, target, lines, checked_stall(stall))


def checked_stall(stall: object) -> float:
    if isinstance(stall, bool) or not isinstance(stall, Real) or not float(stall) > 0:
        raise ValueError(f"stall={stall!r} must be a number of seconds above 0, or inf to report no stall.")
    return float(stall)


class LoopFollower(Protocol):
    """Follows a plain training loop, by the batches that it gets."""

    def arrived(self, arrival: Arrival) -> None: ...

    def ended(self, origin: Origin, *, is_ahead: bool) -> None: ...


class Session:
    """Owns all that a fetcher has recorded: the store, the live files and the latest batches.

    `peek`, `scan` and `replay` each subclass it, and override `request` and `receive` with their own policy.
    """

    has_iterated = False  # whether any loader was asked for a batch
    recent_batches: RecentBatches | None = None  # while a supervisor sees the steps

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.store = Store(self.settings.budget)
        self.recent: deque[BatchLog] = deque(maxlen=_RECENT_LOGS)  # without values, and whether or not they were kept
        self.loop: LoopFollower | None = None
        self.sinks: WeakSet[Any] = WeakSet()  # those of the sources that report here
        self.steps = StepCounter()
        self.flight = Flight(self.note)
        self.takes_losses = False  # whether a supervisor follows the steps
        self._unnumbered: deque[BatchLog] = deque(maxlen=_MOST_UNNUMBERED)  # stored logs whose step may yet change
        self._loaders = Counter[str]()
        self._files: dict[Path, LiveFile] = {}
        self._run_id = secrets.token_hex(8)  # shared by the processes of one run, which add to each other's files

    def __getstate__(self) -> dict[str, Any]:
        state = {name: item for name, item in vars(self).items() if name != "sinks"}
        return state | {"loop": None, "recent_batches": None, "_files": {}, "flight": None, "_copied_in": os.getpid()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sinks=WeakSet(), flight=Flight(self.note))
        # A spawned rank goes on with the run. A copy in the same process is another run, and leaves this one's file.
        if vars(self).pop("_copied_in", None) in (None, os.getpid()):
            self._run_id, self.settings = secrets.token_hex(8), self.settings._replace(to=None)

    @contextmanager
    def configured(self, settings: Settings) -> Iterator[None]:
        """Use other settings inside a block. One without a file goes on writing to the enclosing block's."""
        outer, began = self.settings, time.time()
        settings = settings._replace(to=settings.to or outer.to)
        try:
            self.settings = settings
            watchdog.wake()
            yield
        finally:
            self.settings = outer
            self.flight.forget()
            if settings.to and settings.to != outer.to:
                self._file(settings.to).close(began)

    def is_sampled(self, batch: int, workers: int) -> bool:
        """Whether a batch is the one in `every` that is recorded.

        Batches go to the workers in turn, so multiples of `every` reach only some workers if the two numbers share a
        factor. The choice then moves on by one batch each time that it has been round those workers.
        """
        every, workers = self.settings.every, max(workers, 1)
        shared = math.gcd(every, workers)
        if batch <= 0 or batch % every == batch // math.lcm(every, workers) % shared:
            return True
        self.store.run.every = every
        return False

    def request(self, batch: int) -> RecordRequest:
        """What to record of the batch with this number."""
        settings = self.settings
        self.store.set_budget(settings.budget)
        if self.is_journalling:
            return RecordRequest(STATS, lines=settings.traces_lines) if batch == FOLLOW_UP else JOURNAL_ONLY
        room = self.store.room_for_values if settings.level == "values" else 0
        return RecordRequest(_DEPTHS[settings.level], room, lines=settings.traces_lines)

    def receive(self, log: BatchLog) -> None:
        """Store the records of a batch, and write them to the live file."""
        self.store.set_budget(self.settings.budget)
        if not self.is_journalling:
            self._store(log, with_values=self.settings.level == "values")
        elif self.flight.admits(log):
            self._store_journalled(log, with_values=False)

    def _store(self, log: BatchLog, *, with_values: bool) -> BatchLog:
        # Another fetcher of the same loader may have asked for lines.
        log = self.store.add(log.without_lines() if self.settings.lines is False else log, with_values=with_values)
        self.recent.append(dataclasses.replace(log, values={}) if log.values else log)
        while len(self.recent) > _FEWEST_RECENT_LOGS and sum(len(one.packed) for one in self.recent) > _RECENT_BYTES:
            self.recent.popleft()
        if self.settings.to:
            self._file(self.settings.to).write(log)
        return log

    @property
    def is_journalling(self) -> bool:
        return self.settings.level == "auto"

    def wants_detail(self, origin: Origin, batch: int, workers: int, *, is_first: bool) -> bool:
        """Whether a batch of the journal is to have records too."""
        return self.flight.pacer_of(origin).is_due(batch, workers, is_first=is_first)

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        """Add a batch to the journal."""
        origin, to, store = entry.origin, self.settings.to, self.store
        if (latest := store.journal.entries(*origin[:2])) and latest[-1].origin.rank != origin.rank:
            self._begin_attempt()  # The process has joined its group, and a page is of one rank.
        is_training = origin.split == "train"
        entry.step = self.steps.arrived() if is_training else self.steps.current or 0
        self.flight.pacer_of(origin).made(entry.making, entry.size)
        self.flight.name_files(entry, dataset, only_new=to is not None)
        if is_training and self.takes_losses:
            self.flight.hold(origin, batch, self.settings.budget, is_in_use=store.run.losses > 0)
        store.run.count_batch(origin)
        store.journal.add(entry, self.settings.budget, has_file=to is not None and self._file(to).open(origin))

    def keep(self, origin: Origin, batch: Any, why: str, stage: str = "") -> None:
        """Record a batch of the journal that went wrong, with its values."""
        entry = self.store.journal.entry_of(origin)
        # A hook only passes on what the loader has made.
        if entry is not None and not (stage and entry.finite is False):
            if why == NOT_FINITE:
                self.store.journal.change(entry, finite=False)
            if log := self.flight.log_of(entry, batch, why, self.store.room_for_values, stage):
                self._store_journalled(log, with_values=bool(log.values))

    def _store_journalled(self, log: BatchLog, *, with_values: bool) -> None:
        journal = self.store.journal
        entry = journal.entry_of(log.origin)
        # The records of a hook that got several loaders' batches at once have no entry of their own.
        entry = entry or journal.entry_of(log.origin._replace(loader=0))
        log = dataclasses.replace(log, step=entry.step if entry else None, attempt=journal.attempt)
        self._unnumbered.append(self._store(log, with_values=with_values))

    def begin_training(self, *, is_resumed: bool) -> None:
        """A trainer begins, and will say the numbers of its steps. It calls `begin_at` before the first."""
        if self.is_journalling:
            if is_resumed and not self.store.run.losses:
                # What the program has only looked at must not pass for a new attempt at the first steps.
                self._renumber(None)
            self._begin_attempt()
            if self.settings.to:
                self._file(self.settings.to).begin_attempt(is_resumed=is_resumed)
        self.steps.has_trainer, self.steps.current = True, None

    def _begin_attempt(self) -> None:
        self.store.journal.begin_attempt()
        self._unnumbered.clear()
        self.flight.forget()  # Each attempt names its samples' files anew.

    def begin_at(self, step: int, weights: Callable[[], str | None]) -> None:
        """Say a trainer's first step, and its weights then. They tell which journal it goes on with, if any."""
        if self.is_journalling and self.settings.to:
            self._file(self.settings.to).begin_at(Checkpoint(step, weights()))

    def add_checkpoint(self, step: int, weights: Callable[[], str | None]) -> None:
        """Say that a later run may begin at this step, with these weights."""
        if self.is_journalling and self.settings.to:
            self._file(self.settings.to).add_checkpoint(Checkpoint(step, weights()))

    def add_states(self, origin: Origin, states: dict[str, bytes]) -> None:
        """Add to the generator states of a recent batch."""
        if entry := self.store.journal.entry_of(origin):
            self.store.journal.change(entry, states=entry.states | states)

    def set_step(self, origins: Sequence[Origin], step: int | None) -> None:
        """Say which step got these batches."""
        if step is None:
            return
        self.steps.current = step
        for origin in origins if self.is_journalling else ():
            entry = self.store.journal.entry_of(origin)
            if entry is not None and entry.step != step:
                self.store.journal.change(entry, step=step)
                if entry.is_detailed or entry.finite is False:
                    self._number_logs(origin, step)

    def step_of(self, origin: Origin) -> int | None:
        """The step that got a recent batch, at level `auto`."""
        entry = self.store.journal.entry_of(origin)
        return entry.step if entry else None

    def optimizer_stepped(self) -> None:
        if self.steps.optimizer_stepped() and self.is_journalling:
            self._renumber(0)
            if self.settings.to:
                self._file(self.settings.to).restart_steps(self.store.journal.attempt)

    def _renumber(self, step: int | None) -> None:
        """Give one step to all that this attempt has seen so far."""
        journal, run = self.store.journal, self.store.run
        for log in (*self.store.logs, *self._unnumbered, *self.recent):
            if log.attempt == journal.attempt:
                log.step = step
        run.spikes = [one._replace(step=step) if one.attempt == journal.attempt else one for one in run.spikes]
        for entry in journal.open_entries():
            journal.change(entry, step=step)

    def _number_logs(self, origin: Origin, step: int) -> None:
        for log in (*self._unnumbered, *self.recent):
            if log.origin in (origin, origin._replace(loader=None)) and log.attempt == self.store.journal.attempt:
                log.step = step

    def reset(self, split: str | None = None) -> None:
        """Go on with a new store, which lacks one split or all of them. Captures of the old one stay as they are."""
        self.store = Store(self.settings.budget) if split is None else self.store.without(split)
        self.flight = Flight(self.note)

    def number_loader(self, split: str) -> int:
        """The number of one more lone loader of a split, so that the records of several stay apart."""
        self._loaders[split] += 1
        return self._loaders[split] - 1

    def note(self, note: str) -> None:
        """Say in the capture what could not be seen or kept."""
        self.store.run.notes[note] = None

    def learn(self, origin: Origin, facts: dict[str, Any]) -> None:
        """Keep the facts of a loader and its dataset."""
        self.store.run.facts[origin.split, origin.loader] = facts

    def end_epoch(self, origin: Origin) -> None:
        """Take note that a loader ran out after `origin.batch` batches."""
        self.store.run.end(origin)

    def time_phase(self, phase: str, seconds: float) -> None:
        self.store.run.time(phase, seconds)

    def add_loss(self, origins: Sequence[Origin], loss: float, spikes: list[Spike]) -> None:
        """Take the loss of some batches, and keep the records of those for which it was a spike."""
        self.store.run.losses += 1
        for spike in spikes:
            self.store.run.add_spike(spike)
            self.store.protect(spike.origin)
        for origin in origins if self.is_journalling else ():
            batch, entry = self.flight.release(origin), self.store.journal.entry_of(origin)
            if entry is not None:
                self.store.journal.change(entry, loss=loss)
                if spikes and entry.finite is not False:
                    self.keep(origin, batch, SPIKE)

    def spike(self, origin: Origin, loss: float, usual: float | None) -> Spike:
        attempt = self.store.journal.attempt if self.is_journalling else 0
        return Spike(origin, loss, usual, self.step_of(origin), attempt)

    def add_incident(self, incident: Incident) -> None:
        """Keep an incident, and have it written at once. The watchdog's thread calls this too."""
        run = self.store.run
        if sum(one.code == incident.code for one in run.incidents) >= MOST_INCIDENTS:
            self.note(f"Only the first {MOST_INCIDENTS} incidents of {incident.code} were kept.")
            return
        run.incidents += (incident.without_code() if self.settings.lines is False else incident,)
        if self.settings.to:
            self._file(self.settings.to).commit_now(incident.origin)

    def recent_store(self, logs: list[BatchLog]) -> Store:
        """A store of some of the `recent` logs, for a check or a profile of just those."""
        store = Store(self.settings.budget)
        store.run, store.logs = self.store.run, logs
        store.journal.file = self.store.journal.file
        return store

    def _file(self, path: Path) -> LiveFile:
        if path not in self._files:
            self._files[path] = LiveFile(path, self._run_id, self.store)
        return self._files[path].use(self.store)
