"""The thread that does all of a live file's input and output."""

from __future__ import annotations

import copy
import secrets
import sqlite3
import threading
import time
from collections import deque
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datafetch.files import rows
from datafetch.files.atomic import replacing, writable
from datafetch.files.backlog import Backlog
from datafetch.files.claim import Claim, is_busy
from datafetch.files.container import repair
from datafetch.files.journal import JournalWriter
from datafetch.files.names import numbered_files, rank_file, rank_files
from datafetch.files.placement import Checkpoint, Stored, claim_beside, file_to_continue, set_aside, stored_in
from datafetch.files.writing import Writer, checked_target, with_versions
from datafetch.records.journal.pages import Page
from datafetch.records.log import BatchLog
from datafetch.records.run import Run
from datafetch.records.store import Store
from datafetch.records.totals import Totals

# Seconds. Each commit makes and deletes a file, so the ranks of a large job commit less often, to spare the server.
_COMMIT_EVERY, _COMMIT_EVERY_FOR_EACH_RANK, _COMMIT_AT_LEAST_EVERY = 0.5, 0.005, 5.0
# A commit outlives its process without a sync. Only the machine's own end needs one.
_SYNC_EVERY = 10.0
_RETRY_EVERY, _WAIT_FOR_READER = 0.05, 0.5
# The process that had this rank's name before the ranks joined their group is about to let go of it.
_WAIT_FOR_NAME = 10.0
_MOST_RENUMBERED, _MOST_CHECKPOINTS = 256, 1000
# A forked process must never collect its parent's connections: closing one would roll back the parent's transaction.
_OPEN: set[ExitStack] = set()


@dataclass
class Destination:
    """What the writers of one path in one process share."""

    path: Path  # as the user gave it
    run_id: str
    store: Store
    writer_id: str = field(default_factory=lambda: secrets.token_hex(8))
    earlier: Run | None = None  # what other processes have written of the run
    written: Path | None = None  # the file of the latest writer
    progress: int = 0  # goes up whenever a writer gets something done
    has_failed: bool = False
    warnings: list[str] = field(default_factory=list)  # for the loop's thread to give


class LiveWriter(threading.Thread):
    """Writes one stretch of a run, in which its rank and its trainer's attempt stay the same.

    Other threads add to `backlog` and `checkpoints`, and call `hurry`, `restart_steps` and `close`, none of which
    touches a file or waits. This thread waits for the writer before it, settles on a file, and commits to it until it
    is closed. It only reads the store. It sets `opened` after the first commit, and `complete` after the last.
    """

    def __init__(
        self, destination: Destination, ranks: tuple[int, int] | None, previous: LiveWriter | None = None
    ) -> None:
        super().__init__(name="datafetch-writer", daemon=True)
        self.ranks, self.backlog = ranks, Backlog()
        self.checkpoints: deque[Checkpoint] = deque(maxlen=_MOST_CHECKPOINTS)
        self.opened, self.complete = threading.Event(), threading.Event()
        self.is_resumed = False  # these three are set before it starts
        self.begins_at: Checkpoint | None = None
        self.unused_since: float | None = None  # when a block began that has recorded nothing
        self._to, self._previous = destination, previous
        self._has_moved = previous is not None and previous.ranks != ranks
        self._path = rank_file(destination.path, ranks[0]) if ranks else destination.path
        self._interval = min(
            max(_COMMIT_EVERY, _COMMIT_EVERY_FOR_EACH_RANK * (ranks or (0, 1))[1]), _COMMIT_AT_LEAST_EVERY
        )
        self._wake = threading.Event()
        self._awaited: deque[threading.Event] = deque()
        self._last_pages: tuple[list[Page], list[Page]] | None = None  # the journal as it was at `close`
        self._version: Any = None  # of what the file has
        self._stored_checkpoints: list[Checkpoint] = []
        self._latest: dict[int, tuple[BatchLog, int | None]] = {}  # by number, with the step that the file has
        self._restarted: deque[int] = deque()

    def wake(self) -> None:
        self._wake.set()

    def hurry(self) -> threading.Event:
        """Ask for a commit. The event is set once the file holds all that is known now."""
        self._awaited.append(committed := threading.Event())
        self.wake()
        return committed

    def restart_steps(self, attempt: int) -> None:
        """Give step 0 to the logs that the file has of an attempt."""
        self._restarted.append(attempt)

    def close(self) -> None:
        """End the stretch. What the journal gets from now on is for the next writer."""
        self._last_pages = self._pages()
        self.wake()

    def _pages(self) -> tuple[list[Page], list[Page]]:
        # The open pages come first, since one of them may fill up meanwhile.
        journal = self._to.store.journal
        pages = journal.open_pages(), journal.held_pages()
        return self._last_pages or pages

    def run(self) -> None:
        if self._previous is not None:
            self._previous.join()
            self._previous = None
        _OPEN.add(stack := ExitStack())
        try:
            with stack:
                if not self._to.has_failed and not self._is_needless():
                    self._write(stack)
        except Exception as error:
            self.fail(error)
        finally:
            _OPEN.discard(stack)
            self.backlog, self._latest = Backlog(), {}
            for event in (self.opened, self.complete, *list(self._awaited)):
                event.set()

    def fail(self, error: Exception) -> None:
        if not self._to.has_failed:
            self._to.warnings.append(f"datafetch stopped writing {self._path}, and the run goes on: {error}")
            self._to.has_failed = True

    def _is_needless(self) -> bool:
        """Whether an empty capture would only push a journal aside, or stand in front of the ranks' files."""
        if self.unused_since is None:
            return False
        # Under ddp_spawn the ranks have written the files, and this process has seen nothing.
        others = [] if self.ranks else rank_files(self._path)
        if any(one.stat().st_mtime >= self.unused_since - 1 for one in others):
            return True
        found = (stored_in(one) for one in (self._path, *others[:1]))
        return any(one and one.has_journal and one.run_id != self._to.run_id for one in found)

    def _write(self, stack: ExitStack) -> None:
        self._clear_the_way()
        # A new file is as private as the one before it, which rank 0 may have set aside just now.
        like = next(filter(Path.exists, (self._path, self._to.path, *numbered_files(self._to.path)[:1])), None)
        wanted, (self._path, claim) = self._path, claim_beside(self._path, like, _WAIT_FOR_NAME * self._has_moved)
        stack.enter_context(closing(claim))
        self._to.written = self._path
        if self._path != wanted:
            self._to.warnings.append(
                f"Another run is writing {wanted}, so datafetch writes this one to {self._path.name}."
            )
        stored = file_to_continue(self._path, self._to.run_id, self.begins_at, is_resumed=self.is_resumed)
        is_ours = stored is not None and stored.writer_id == self._to.writer_id
        self._to.earlier = self._to.earlier if is_ours else stored and stored.run
        if stored is None:
            self._create(like)
        stack.enter_context(writable(self._path))
        # SQLite leaves its rollback journal behind after some errors.
        stack.callback(repair, self._path)
        writer = stack.enter_context(closing(Writer(self._path, has_locks=claim.is_lock)))
        self._journal = JournalWriter(self._path)
        if stored is not None:
            self._go_on_from(stored, writer, is_ours=is_ours)
        try:
            self._write_until_closed(writer, claim)
            self._finish(writer)
        except Exception as error:
            self.fail(error)
            with suppress(Exception), writer.transaction():  # There may be room left to say so.
                writer.write_run(self._about(writer, finished=False))

    def _clear_the_way(self) -> None:
        """Set aside a file under the plain name, which `load` would take instead of the ranks' files."""
        path = self._to.path
        is_from_before = self._has_moved and self._to.written == path  # before this rank joined its group
        if self.ranks and (self.ranks[0] == 0 or is_from_before) and path.exists() and (claim := Claim.take(path)):
            with closing(claim):
                stored = stored_in(path)
                # `load` merges it with the ranks' files if it is of the run of rank 0.
                if bool(stored and stored.run_id == self._to.run_id) != (self.ranks[0] == 0):
                    set_aside(path)

    def _create(self, like: Path | None) -> None:
        """Put a capture without batches in place. An earlier one makes way only once that has been written."""
        is_empty = checked_target(self._path).exists() and not self._path.stat().st_size
        if self._path.is_symlink() and like and not is_empty:
            like = like.resolve()
            set_aside(self._path)  # The link makes way, and the capture that it points to stays.
        with nullcontext(self._path) if is_empty else replacing(self._path, like) as draft:
            with closing(Writer(draft, is_new=True)) as writer, writer.transaction():
                writer.write_run(self._about(writer, finished=False))
            if not is_empty:
                set_aside(self._path)

    def _go_on_from(self, stored: Stored, writer: Writer, *, is_ours: bool) -> None:
        self._stored_checkpoints = stored.checkpoints
        writer.tokens = {token for _, one in stored.run.vocabularies for token in one.texts}
        if not is_ours:
            self._to.store.journal.adopt(self._journal.stored_pages(writer.connection))

    def _write_until_closed(self, writer: Writer, claim: Claim) -> None:
        due, synced, is_synced = 0.0, time.monotonic(), True
        while self._last_pages is None:
            self._wake.clear()
            if self._awaited or self.backlog.fills_a_commit or time.monotonic() >= due:
                due = time.monotonic() + self._interval
                if self._awaited or self.backlog or self._version != self._current_version():
                    is_synced = False
                    if not self._commit(writer, finished=False):
                        time.sleep(_RETRY_EVERY)
                        due = 0.0
                    self.opened.set()
                if not is_synced and time.monotonic() >= synced + _SYNC_EVERY:
                    writer.sync()
                    synced, is_synced = time.monotonic(), True
                claim.renew()
            elif not self.backlog.pack_next() and self._last_pages is None:
                self._wake.wait(due - time.monotonic())

    def _finish(self, writer: Writer) -> None:
        deadline = time.monotonic() + _WAIT_FOR_READER
        while not self._commit(writer, finished=True):
            if time.monotonic() > deadline:
                # The reader keeps the old file, and a complete copy takes its name.
                with replacing(self._path) as draft, closing(writer.copy_to(draft)) as other:
                    self._commit(other, finished=True)
                break
            time.sleep(_RETRY_EVERY)
        self.complete.set()
        writer.sync()

    def _current_version(self) -> Any:
        journal = self._to.store.journal
        return journal, journal.version, len(self._to.store.run.notes)

    def _commit(self, writer: Writer, *, finished: bool) -> bool:
        """Write all that is known now, and say whether that went through. A reader's lock may prevent it."""
        awaited, version, left = len(self._awaited), self._current_version(), len(self.backlog)
        while True:
            logs, pages = self.backlog.oldest(), self._pages()
            left -= len(logs)
            try:
                with writer.transaction():
                    self._renumber(writer)
                    for number, one in enumerate(logs, writer.count + 1):
                        if one.log.attempt:
                            self._latest[number] = one.log, one.log.step
                    writer.add(logs)
                    self._journal.write(writer.connection, *pages)
                    writer.write_run(self._about(writer, finished=finished and left <= 0))
            except sqlite3.OperationalError as error:
                if is_busy(error):
                    return False
                raise
            self._journal.committed(writer.connection)
            self.backlog.remove(len(logs))
            self._to.progress += 1
            if left <= 0:
                break
        self._version = version
        for _ in range(awaited):
            self._awaited.popleft().set()
        return True

    def _renumber(self, writer: Writer) -> None:
        """Write the steps that logs have got since they were written."""
        while self._restarted:
            writer.restart_steps(self._restarted.popleft())
            self._latest = {number: (log, 0) for number, (log, _) in self._latest.items()}
        for number, (log, step) in self._latest.items():
            if log.step != step:
                self._latest[number] = log, log.step
                writer.write_head(number, log)
        self._latest = dict(list(self._latest.items())[-_MOST_RENUMBERED:])

    def _about(self, writer: Writer, *, finished: bool) -> Any:
        to, store = self._to, self._to.store
        about: dict[str, Any] = {"finished": finished, "budget": store.budget, "values_spent": store.values_spent}
        about |= {"ranks": self.ranks, "run_id": to.run_id, "writer_id": to.writer_id}
        checkpoints = dict.fromkeys([*self._stored_checkpoints, *list(self.checkpoints)])
        about["checkpoints"] = [list(one) for one in checkpoints][-_MOST_CHECKPOINTS:]
        for _ in range(100):
            with suppress(RuntimeError):  # the loop may be adding to one of the run's dicts
                run = store.run
                if to.earlier is not None:
                    run = copy.deepcopy(to.earlier)
                    run.absorb(store.run)
                run = replace(run, notes=run.notes | dict.fromkeys(to.warnings), lengths=dict(run.lengths))
                return rows.run_node(with_versions(run), Totals(), None, writer.tokens, **about)
        raise RuntimeError("the run's facts kept changing")
