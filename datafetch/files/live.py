"""Write a capture while its run goes on, without ever holding the run up."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
import time
from pathlib import Path

from datafetch.files.live_writer import Destination, LiveWriter
from datafetch.files.names import numbered_files, rank_file, shown
from datafetch.files.patience import called_within
from datafetch.files.placement import Checkpoint, stored_in
from datafetch.interrupts import faults
from datafetch.records.alerts import warn
from datafetch.records.launch import launched_as
from datafetch.records.log import BatchLog, Origin
from datafetch.records.run import LoaderState
from datafetch.records.store import Store

# Seconds. The short waits let a healthy file exist after the first batch, and hold an incident before the run dies.
_WAIT_BRIEFLY, _WAIT_FOR_INCIDENT = 0.5, 1.0
_WAIT_AT_THE_END, _WAIT_WHILE_IT_WRITES = 5.0, 60.0
_LOOK_EVERY = 0.05
# A loop that takes its loader's state at every step spends at most this share of its time waiting for the file.
_SHARE_FOR_CHECKPOINTS = 0.01
# The logs that wait for the file may take this share of the budget, beside the records.
_SHARE_OF_BUDGET, _LEAST_ROOM = 1 / 4, 1 << 24


class LiveFile:
    """A run's side of the capture file that it writes. It never waits for the file system beyond a bound.

    The loop's thread calls all methods, and the watchdog's thread calls `commit_now`. They hand work to a `LiveWriter`,
    which begins with the first batch, since only then is the rank known. Another writer takes over whenever the
    choice of file may change: in a new block, when a trainer begins, and when the process joins its group.
    """

    def __init__(self, path: Path, run_id: str, store: Store) -> None:
        self._to = Destination(path, run_id, store)
        self._reset()

    def _reset(self) -> None:
        self._process, self._to = os.getpid(), Destination(self._to.path, self._to.run_id, self._to.store)
        self._lock = threading.RLock()
        self._writer: LiveWriter | None = None  # the one that takes the logs
        self._closed: list[LiveWriter] = []  # the latest before it, and those that have not ended
        self._ranks: tuple[int, int] | None = None
        self._launched_as = launched_as()
        self._is_resumed = False  # these two are for the next writer that starts
        self._begins_at: Checkpoint | None = None
        self._shown: tuple[Path | None, str] = None, ""
        self._at_exit: multiprocessing.util.Finalize[None] | None = None
        self._progress, self._waited = 0, 0.0  # the writers' latest, and for how long we have waited for more
        self._may_wait_at = 0.0
        self._said = self._dropped = 0  # warnings, and batches whose logs found no room
        self._last_dropped: Origin | None = None
        self._losses, self._note_on_losses = (0, 0, 0), ""

    def use(self, store: Store) -> LiveFile:
        """Follow this store from now on."""
        if self._process != os.getpid():
            self._reset()  # A forked process has neither the thread nor the locks.
        self._to.store = store
        return self

    def open(self, origin: Origin) -> bool:
        """Begin to write, if this is the first batch, and say whether the file is being written."""
        writer = self._writer_for(origin)
        # Which file a resumed run goes on with is known once its trainer has loaded the checkpoint.
        if not (self._is_resumed and self._begins_at is None) and self._start(writer):
            self._wait(writer.opened, _WAIT_BRIEFLY)
        self._tell()
        return not self._to.has_failed

    def write(self, log: BatchLog) -> None:
        if self.open(log.origin) and (writer := self._writer):
            store = self._to.store
            room = max(int(store.budget * _SHARE_OF_BUDGET), _LEAST_ROOM) - sum(
                one.backlog.size for one in self._closed
            )
            if writer.backlog.add(log, room, with_tokens=bool(store.run.vocabularies)):
                writer.wake()
            elif log.origin != self._last_dropped:
                self._dropped, self._last_dropped = self._dropped + 1, log.origin

    def commit_now(self, origin: Origin) -> None:
        """Have all that is known of the run written, and wait a moment for that."""
        self._start(writer := self._writer_for(origin))
        if not self._to.has_failed:
            self._wait(writer.hurry(), _WAIT_FOR_INCIDENT)

    def begin_attempt(self, *, is_resumed: bool) -> None:
        """A trainer begins. If it `is_resumed`, the batches wait until `begin_at` has said from where."""
        self._close_writer()
        self._is_resumed, self._begins_at = is_resumed, None

    def begin_at(self, checkpoint: Checkpoint) -> None:
        if self._writer is not None and self._writer.ident is not None:
            self.begin_attempt(is_resumed=True)  # An incident could not wait for this.
        self._begins_at = checkpoint

    def add_checkpoint(self, checkpoint: Checkpoint, *, may_be_frequent: bool = False) -> None:
        """Note that the run may be resumed from here. A job that is being preempted has little time left."""
        if self._writer is not None and self._writer.is_alive():
            self._writer.checkpoints.append(checkpoint)
            if (began := time.monotonic()) >= self._may_wait_at or not may_be_frequent:
                self._wait(self._writer.hurry(), _WAIT_BRIEFLY)
                self._may_wait_at = began + (time.monotonic() - began) / _SHARE_FOR_CHECKPOINTS

    def stored_states(self, rank: int) -> list[LoaderState]:
        """The loader states that this rank's file knows, and the one that was set aside last."""
        path = rank_file(self._to.path, rank) if self._ranks or rank or self._launched_as[1] > 1 else self._to.path

        def read() -> list[LoaderState]:
            files = filter(None, map(stored_in, (*numbered_files(path)[:1], path)))
            return [state for stored in files for state in stored.run.loader_states]

        call = called_within(_WAIT_AT_THE_END, read)
        return call.result() if call.done() and not call.exception() else []

    def restart_steps(self, attempt: int) -> None:
        if self._writer is not None:
            self._writer.restart_steps(attempt)

    def close(self, began: float | None = None) -> None:
        """End a block, which `began` at that time, and wait for the file while it takes data."""
        if self._writer is None and began is not None and not self._to.has_failed:
            self._writer_for(Origin(rank=self._launched_as[0])).unused_since = began
        self._tell()
        self._close_writer()
        self._is_resumed, self._begins_at = False, None
        if self._at_exit is not None:
            self._at_exit.cancel()
        if self._closed and not self._to.has_failed:
            last = self._closed[-1]
            if self._wait(last.complete, _WAIT_AT_THE_END, _WAIT_WHILE_IT_WRITES):
                last.join(_WAIT_AT_THE_END)
            else:
                warn(
                    f"datafetch: {self._to.path} is incomplete, as its file system is not answering. The rest is "
                    "written if that answers before this process ends. `capture.save` can write elsewhere."
                )
        elif self._closed and self._closed[-1].is_alive():
            self._closed[-1].join(_WAIT_BRIEFLY)  # It is clearing up.
        self._tell()

    def _writer_for(self, origin: Origin) -> LiveWriter:
        size = self._to.store.run.facts.get(origin[:2], {}).get("world_size", 1)
        if size == 1 and self._ranks is None and origin.rank == self._launched_as[0]:
            size = self._launched_as[1]
        with self._lock:
            if size > 1 and self._ranks != (origin.rank, size):
                self._close_writer()
                self._ranks = origin.rank, size
            if self._writer is None:
                self._writer = LiveWriter(self._to, self._ranks, self._closed[-1] if self._closed else None)
                if not (self._at_exit and self._at_exit.still_active()):
                    # A spawned rank never leaves the `with` block that its parent entered. This runs as it ends.
                    self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=10)
            return self._writer

    def _start(self, writer: LiveWriter) -> bool:
        """Start a writer's thread, and say whether it was still to start."""
        with self._lock:
            if writer.ident is not None or self._to.has_failed:
                return False
            writer.is_resumed, writer.begins_at = self._is_resumed, self._begins_at
            self._is_resumed, self._begins_at = False, None
            try:
                writer.start()
            except faults(RuntimeError) as error:  # the process may have no more threads, or is ending
                writer.fail(error)
            return not self._to.has_failed

    def _close_writer(self) -> None:
        with self._lock:
            writer, self._writer = self._writer, None
            if writer is not None:
                writer.close()
                self._start(writer)
                self._closed = [*filter(LiveWriter.is_alive, self._closed), writer]

    def _wait(self, event: threading.Event, patience: float, longest: float = 0.0) -> bool:
        """Wait for an event, but only until `patience` seconds in all have been spent since a writer last got on."""
        deadline = time.monotonic() + max(patience, longest)
        while not event.is_set():
            if self._progress != self._to.progress:
                self._progress, self._waited = self._to.progress, 0.0
            if self._waited >= patience or time.monotonic() >= deadline:
                return False
            event.wait(_LOOK_EVERY)
            self._waited += _LOOK_EVERY
        return True

    def _tell(self) -> None:
        """Give the writers' warnings, and keep the note on what the file lacks up to date."""
        to, journal, notes = self._to, self._to.store.journal, self._to.store.run.notes
        if (path := to.path if self._ranks else to.written or to.path) is not self._shown[0]:
            self._shown = path, shown(path)
        journal.file = self._shown[1]
        while self._said < len(to.warnings):
            message, self._said = to.warnings[self._said], self._said + 1
            notes[message] = None
            warn(message)
        if (losses := (self._dropped, journal.without_states, journal.unwritten)) != self._losses and any(losses):
            kinds = ("the records of {:,} batches", "what replays {:,} batches", "{:,} batches of the journal")
            lost = " and ".join(kind.format(count) for kind, count in zip(kinds, losses, strict=True) if count)
            whose = f"Rank {self._ranks[0]}'s file" if self._ranks else "The file"
            note = f"{whose} lacks {lost}: its file system or a reader held it up for longer than memory allowed."
            notes.pop(self._note_on_losses, None)
            notes[note] = None
            if not self._note_on_losses:
                warn(f"datafetch: {to.path} is not taking data, so some is dropped. The capture's notes say what.")
            self._losses, self._note_on_losses = losses, note
