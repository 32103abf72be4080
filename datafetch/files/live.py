"""Write a capture while its run goes on."""

from __future__ import annotations

import copy
import glob
import multiprocessing.util
import os
import queue
import re
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

from datafetch.files import rows
from datafetch.files.claim import Claim, is_busy
from datafetch.files.container import connect_to_read, repair, unpacked
from datafetch.files.journal import JournalWriter, has_journal
from datafetch.files.writing import Writer, checked_target, with_versions
from datafetch.records.alerts import warn
from datafetch.records.log import BatchLog, Origin
from datafetch.records.run import Run
from datafetch.records.store import Store
from datafetch.records.totals import Totals

_COMMIT_EVERY, _RETRY_EVERY, _WAIT_AT_THE_END = 0.5, 0.05, 0.5  # seconds
_WAIT_FOR_COMMIT = 5.0  # seconds; a reader's lock or a hung disk must not hold up the run
_MOST_WAITING, _MOST_RENUMBERED = 64, 256
_MOST_UNCOMMITTED = 1 << 28
# A forked process must never collect its parent's connections: closing one would roll back the parent's transaction.
_OPEN: set[ExitStack] = set()


def rank_file(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def rank_files(path: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}\.rank\d+{re.escape(path.suffix)}")
    return sorted(one for one in path.parent.glob(f"{glob.escape(path.stem)}.rank*") if pattern.fullmatch(one.name))


def _numbered(path: Path) -> tuple[Path, Claim]:
    """The first free name such as `run.1.db`, with the claim on it."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    while True:
        if not (free := next(names)).exists() and (claim := Claim.take(free)):
            if not free.exists():
                return free, claim
            claim.close()


def _set_aside(path: Path) -> None:
    """Rename an earlier run's capture to the first free number. The caller must hold the claim on `path`."""
    if checked_target(path).exists() and path.stat().st_size:
        with suppress(sqlite3.Error):
            repair(path)
        free, claim = _numbered(path)
        with closing(claim):
            path.rename(free)


def _is_of_run(path: Path, run_id: str, *, is_resumed: bool) -> bool:
    """Whether a run wrote this file or, if it is resumed, an earlier attempt did. The caller must hold the claim."""
    with suppress(Exception):
        repair(path)
        with closing(connect_to_read(path)) as connection:
            written_by = unpacked(connection.execute("SELECT data FROM run").fetchone()[0])["about"].get("run_id")
            return bool(written_by == run_id or (is_resumed and written_by and has_journal(connection)))
    return False


class LiveFile:
    """A capture file to which a thread commits twice a second, also while the training loop is stuck.

    The file opens with the first batch, since only then is the rank known. If it has the same `run_id`, it is added
    to, so the new processes of each stage of a Trainer go on with the files of the last.
    """

    def __init__(self, path: Path, run_id: str) -> None:
        self._asked, self._run_id = path, run_id
        self.goes_on = False  # with the journal of an earlier attempt, as when a trainer resumes
        self._reset()

    def _reset(self) -> None:
        self._process, self._path = os.getpid(), self._asked
        self._has_started = self._warned = False
        self._ranks: tuple[int, int] | None = None
        self._count: int | None = None  # how many logs the file had when this object last wrote to it
        self._earlier: Run | None = None  # what other processes of the run have written
        self._latest: dict[int, tuple[BatchLog, int | None]] = {}  # by number, with the step that the file has
        self._thread: threading.Thread | None = None
        self._queue: queue.Queue[BatchLog | threading.Event | None] = queue.Queue(_MOST_WAITING)
        self._starting = threading.Lock()  # the watchdog's thread may be the first to write
        self._error: BaseException | None = None

    def open(self, origin: Origin, store: Store) -> bool:
        """Begin to write, if this is the first batch, and say whether the file is being written."""
        self._store = store
        if self._process != os.getpid():
            self._reset()  # A forked process has neither the thread nor the locks.
        if self._thread is None:
            self._start_once(origin)
        if self._error is not None:
            self._warn()
        return self._error is None

    def write(self, log: BatchLog, store: Store) -> None:
        if self.open(log.origin, store):
            self._queue.put(log)

    def commit_now(self, origin: Origin, store: Store) -> None:
        """Return once the file holds all that is known of the run. Any thread may call this."""
        self._store = store
        if self._process != os.getpid():
            self._reset()
        self._start_once(origin)
        if self._error is None:
            committed = threading.Event()
            self._queue.put(committed)
            committed.wait(_WAIT_FOR_COMMIT)

    def _start_once(self, origin: Origin) -> None:
        with self._starting:
            if self._thread is None and self._error is None:
                self._start(origin.rank, self._store.run.facts.get(origin[:2], {}).get("world_size", 1))

    def close(self, store: Store, began: float) -> None:
        self._store = store
        if self._process != os.getpid():
            return
        # Under ddp_spawn the ranks have written the files, and this process has seen nothing.
        by_ranks = any(one.stat().st_mtime >= began - 1 for one in rank_files(self._asked))
        if not (self._has_started or by_ranks or self._error):
            self._start(0, 1)
        self._stop()

    def _start(self, rank: int, ranks: int) -> None:
        try:
            if ranks > 1 and not self._has_started:
                self._path, self._ranks = rank_file(self._asked, rank), (rank, ranks)
                if rank == 0 and (claim := Claim.take(self._asked)):
                    with closing(claim):  # load() would prefer that file to the ranks'.
                        _set_aside(self._asked)
            with ExitStack() as stack:
                stack.enter_context(closing(self._claim_file()))
                writer = stack.enter_context(closing(Writer(self._path)))
                self._journal, journal = JournalWriter(writer.connection, self._path), self._store.journal
                journal.file = os.path.relpath(self._asked if self._ranks else self._path)
                if writer.count != self._count:
                    self._earlier = writer.stored_run()
                    journal.adopt(self._journal.stored_pages())
                if stored := writer.stored_run():
                    writer.tokens = {token for _, one in stored.vocabularies for token in one.texts} or None
                self._commit(writer, finished=False)
                opened = stack.pop_all()
        except Exception as error:
            self._error = error
            return
        self._has_started, self._is_closing = True, False
        _OPEN.add(opened)
        self._thread = threading.Thread(target=self._work, args=(writer, opened), name="datafetch-writer", daemon=True)
        self._thread.start()
        # A spawned rank never leaves the `with` block that its parent entered. This runs as its process ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._stop, exitpriority=10)

    def _claim_file(self) -> Claim:
        """Settle on a path that no one else is writing, and move another run's capture out of the way."""
        if (claim := Claim.take(self._path)) is None:
            wanted, (self._path, claim) = self._path, _numbered(self._path)
            self._say(f"Another run is writing {wanted}, so datafetch writes this one to {self._path.name}.")
        try:
            if not _is_of_run(self._path, self._run_id, is_resumed=self.goes_on):
                _set_aside(self._path)
        except BaseException:
            claim.close()
            raise
        return claim

    def _stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._at_exit.cancel()
            self._queue.put(None)
            thread.join()
        if self._error is not None:
            self._warn()

    def _about(self, tokens: set[int], *, finished: bool) -> Any:
        store = self._store
        about = {"finished": finished, "budget": store.budget, "values_spent": store.values_spent, "ranks": self._ranks}
        for _ in range(10):
            with suppress(RuntimeError):  # the loop may be adding to one of the run's dicts
                run = store.run
                if self._earlier is not None:
                    run = copy.deepcopy(self._earlier)
                    run.absorb(store.run)
                return rows.run_node(with_versions(run), Totals(), None, tokens, run_id=self._run_id, **about)
        raise RuntimeError("the run's facts kept changing")

    def _commit(self, writer: Writer, *, finished: bool) -> bool:
        """Whether the commit went through. While a reader prevents it, the logs wait in SQLite's memory."""
        try:
            self._write_steps(writer)
            writer.commit(self._about(writer.tokens or set(), finished=finished))
            self._journal.committed()
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise
            return False
        return True

    def _write_steps(self, writer: Writer) -> None:
        """Write the journal, and the steps that logs have got since they were written."""
        self._journal.write(self._store.journal)
        for number, (log, step) in self._latest.items():
            if log.step != step:
                self._latest[number] = log, log.step
                writer.write_head(number, log, log.size)

    def _work(self, writer: Writer, opened: ExitStack) -> None:
        try:
            with opened:
                self._write_until_closed(writer)
                self._finish(writer)
                self._count = writer.count
        except Exception as error:
            self._error = error
        _OPEN.discard(opened)
        # Keep emptying the queue, so that the loop never waits for a writer that has given up.
        while not self._is_closing:
            self._is_closing = self._queue.get() is None

    def _write_until_closed(self, writer: Writer) -> None:
        due, is_dirty, is_blocked = time.monotonic() + _COMMIT_EVERY, writer.connection.in_transaction, False
        while True:
            with suppress(queue.Empty):
                log = self._queue.get(timeout=max(0.0, due - time.monotonic()))
                if log is None:
                    self._is_closing = True
                    return
                if isinstance(log, threading.Event):
                    is_dirty = is_blocked = not self._commit(writer, finished=False)
                    log.set()
                    continue
                if is_blocked and writer.uncommitted_bytes > _MOST_UNCOMMITTED:
                    self._store.run.notes[f"A reader kept {self._path.name} locked, so it lacks some batches."] = None
                else:
                    if writer.tokens is None and self._store.run.vocabularies:
                        writer.tokens = set()
                    self._add(writer, log)
                is_dirty = True
            if time.monotonic() >= due:
                is_dirty |= self._journal.is_behind(self._store.journal)
                is_dirty = is_blocked = is_dirty and not self._commit(writer, finished=False)
                due = time.monotonic() + (_RETRY_EVERY if is_blocked else _COMMIT_EVERY)

    def _add(self, writer: Writer, log: BatchLog) -> None:
        step = log.step
        writer.add(log)
        if log.attempt:
            self._latest[writer.count] = log, step
            self._latest.pop(writer.count - _MOST_RENUMBERED, None)

    def _finish(self, writer: Writer) -> None:
        deadline = time.monotonic() + _WAIT_AT_THE_END
        while not self._commit(writer, finished=True):
            if time.monotonic() > deadline:
                writer.replace_file(self._path)
                return
            time.sleep(_RETRY_EVERY)

    def _say(self, message: str) -> None:
        self._store.run.notes[message] = None
        warn(message)

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            self._say(f"datafetch stopped writing {self._path}, and the run goes on: {self._error}")
