"""Write a capture while its run goes on."""

from __future__ import annotations

import glob
import multiprocessing.util
import os
import queue
import re
import threading
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

from datafetch.files import rows
from datafetch.files.container import connect_to_read
from datafetch.files.writing import Writer, checked_target, with_versions
from datafetch.records.alerts import warn
from datafetch.records.log import BatchLog
from datafetch.records.store import Store
from datafetch.records.totals import Totals

_COMMIT_EVERY = 0.5
_MOST_WAITING = 64


def rank_file(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def rank_files(path: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}\.rank\d+{re.escape(path.suffix)}")
    return sorted(one for one in path.parent.glob(f"{glob.escape(path.stem)}.rank*") if pattern.fullmatch(one.name))


def _set_aside(path: Path) -> None:
    """An earlier run's capture gets the first free number, as `run.1.db`."""
    if path.exists() and path.stat().st_size:
        with suppress(Exception), closing(connect_to_read(path)):
            pass  # opening rolls back what a killed writer left half done
        path.rename(
            next(
                one for one in (path.with_name(f"{path.stem}.{at}{path.suffix}") for at in count(1)) if not one.exists()
            )
        )


class LiveFile:
    """A thread commits twice a second, also while the loop is stuck.

    The file opens with the first batch, since only then is the rank known.
    """

    def __init__(self, path: Path) -> None:
        self._asked, self._path = path, path
        self._is_ours = False
        self._ranks: tuple[int, int] | None = None
        self._thread: threading.Thread | None = None
        self._queue: queue.Queue[BatchLog | None] = queue.Queue(_MOST_WAITING)
        self._error: BaseException | None = None
        self._warned = False

    def write(self, log: BatchLog, store: Store) -> None:
        self._store = store
        if self._thread is None and self._error is None:
            self._start(log.origin.rank, store.run.facts.get(log.origin[:2], {}).get("world_size", 1))
        if self._error is None:
            self._queue.put(log)
        else:
            self._warn()

    def close(self, store: Store, began: float) -> None:
        self._store = store
        # Under ddp_spawn the ranks have written the files, and this process has seen nothing.
        by_ranks = any(one.stat().st_mtime >= began - 1 for one in rank_files(self._asked))
        if self._thread is None and not (self._is_ours or by_ranks or self._error):
            self._start(0, 1)
        self._stop()

    def _start(self, rank: int, ranks: int) -> None:
        try:
            if not self._is_ours:
                if ranks > 1:
                    self._path, self._ranks = rank_file(self._asked, rank), (rank, ranks)
                for path in dict.fromkeys([self._path, *[self._asked] * (rank == 0)]):
                    _set_aside(checked_target(path))
                self._is_ours = True
            writer = Writer(self._path)
            writer.commit(self._about(finished=False))
        except Exception as error:
            self._error = error
            return
        self._thread = threading.Thread(target=self._work, args=(writer,), name="datafetch-writer", daemon=True)
        self._thread.start()
        # A spawned rank never leaves the `with` block that its parent entered. This runs as its process ends.
        self._at_exit = multiprocessing.util.Finalize(None, self._stop, exitpriority=10)
        self._process = os.getpid()

    def _stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and self._process == os.getpid():
            self._at_exit.cancel()
            self._queue.put(None)
            thread.join()
        if self._error is not None:
            self._warn()

    def _about(self, *, finished: bool) -> Any:
        store = self._store
        about = {"finished": finished, "budget": store.budget, "values_spent": store.values_spent, "ranks": self._ranks}
        for _ in range(10):
            with suppress(RuntimeError):  # the loop may be adding to one of the run's dicts
                return rows.run_node(with_versions(store.run), Totals(), None, **about)
        raise RuntimeError("the run's facts kept changing")

    def _work(self, writer: Writer) -> None:
        due, is_over, is_dirty = time.monotonic() + _COMMIT_EVERY, False, False
        while not is_over:
            try:
                with suppress(queue.Empty):
                    log = self._queue.get(timeout=max(0.0, due - time.monotonic()))
                    is_over, is_dirty = log is None, True
                    if log is not None and self._error is None:
                        writer.add(log)
                if is_over or time.monotonic() >= due:
                    due = time.monotonic() + _COMMIT_EVERY
                    if is_dirty and self._error is None:
                        writer.commit(self._about(finished=is_over))
                    is_dirty = False
            except Exception as error:
                # Keep emptying the queue, so that the loop never waits for a writer that has given up.
                self._error = error
                with suppress(Exception):
                    writer.connection.rollback()
        writer.close()

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            message = f"datafetch stopped writing {self._path}, and the run goes on: {self._error}"
            self._store.run.notes[message] = None
            warn(message)
