"""Open capture files, reading each batch only when it is asked for."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from datafetch.files import rows
from datafetch.files.container import CaptureFileError, explained, unpacked
from datafetch.files.journal import PagesInFile, pages_in, read_buffer
from datafetch.files.kept import decode_value
from datafetch.files.names import rank_file, rank_files
from datafetch.files.reader import Reader
from datafetch.files.typed import rebuilt
from datafetch.records.entry import Entry
from datafetch.records.identity import Ledger
from datafetch.records.log import BatchLog, Origin
from datafetch.records.renaming import Recorded, renamed
from datafetch.records.stages import SPLITS
from datafetch.records.store import Store
from datafetch.records.totals import LoaderTotal

# Files up to this size together are checked whole as they open; larger ones as their parts are read.
_CHECKED_AT_ONCE = 1 << 23
# The attributes of a log that are read from its header when they are asked for.
_IN_HEADER = (*rows.HEADER_LISTS, "timing", "values", "generators", "files", "untraced")


class _File:
    def __init__(self, path: Path, into_memory: bool = False) -> None:
        self.path, self._reader = path, Reader(path)
        if into_memory:
            self._reader.move_into_memory()
        self._reader.read(self._open)

    def _open(self, connection: sqlite3.Connection) -> None:
        run = connection.execute("SELECT data FROM run").fetchone()
        heads = [unpacked(head) for (head,) in connection.execute("SELECT head FROM logs ORDER BY id")]
        self.pages = pages_in(connection, PagesInFile(self._reader))
        if run is None:
            raise ValueError("it has no description of its run")
        run = unpacked(run[0])
        if [head[0] for head in heads] != list(range(1, run["logs"] + 1)):
            raise ValueError("some of its batches are missing")
        self.run, self.dropped, self.ledger, self.about = rows.run_from(run["about"])
        self.logs = [_StoredLog(self, *head) for head in heads]
        self.budget, self.ranks = int(self.about["budget"]), self.about["ranks"]

    def reading(self) -> AbstractContextManager[None]:
        return explained(self.path)

    def part(self, log: int, name: str) -> Any:
        return self._reader.read(_part, log, name)

    def buffer(self, digest: str) -> bytes:
        return self._reader.read(read_buffer, digest)

    def check_whole(self) -> None:
        with self.reading():
            digests = set()
            for log in self.logs:
                header = _header(log)
                digests.update(header["generators"].values())
                for name in ("entries", "statements")[: 1 + bool(header["statements"])]:
                    self.part(log.number, name)
                digests.update(
                    one for slot in header["slots"] for one in self.part(log.number, f"value {slot}")["buffers"]
                )
            for page in self.pages:
                page.indices(), page.names()
                digests.update(page.distinct_digests())
            for digest in digests:
                self.buffer(digest)


def _part(connection: sqlite3.Connection, log: int, name: str) -> Any:
    found = connection.execute("SELECT data FROM parts WHERE log = ? AND name = ?", (log, name)).fetchone()
    if found is None:
        raise ValueError(f"the part {name} is missing")
    return unpacked(found[0])


class _StoredValue:
    """In the place of a `Frozen`."""

    def __init__(self, log: _StoredLog, slot: int) -> None:
        self._log, self._slot = log, slot

    def thaw(self) -> Any:
        file = self._log.file
        with file.reading():
            node = file.part(self._log.number, f"value {self._slot}")
            # One copy of each buffer however often it is named, so that a small file cannot fill the memory.
            buffers = {digest: bytearray(file.buffer(digest)) for digest in set(node["buffers"])}
            return decode_value(node["value"], [buffers[digest] for digest in node["buffers"]])


@lru_cache(maxsize=16)
def _header(log: _StoredLog) -> dict[str, Any]:
    with log.file.reading():
        node = log.file.part(log.number, "header")
        found = rows.header_from(node)
        if not all(type(at) is int and 0 <= at < log.size for at in found["failures"]):
            raise ValueError("a failure is of no record")
        values = {slot: _StoredValue(log, slot) for slot in node["slots"]}
        found["statements"] = int(node.get("statements", 0))
        return found | {"generators": dict(node["generators"]), "slots": node["slots"], "values": values}


@lru_cache(maxsize=8)
def _entries(log: _StoredLog) -> tuple[Entry, ...]:
    with log.file.reading():
        entries = rows.entries_from(log.file.part(log.number, "entries"))
        if len(entries) != log.size:
            raise ValueError("a batch has lost records")
        return entries


@lru_cache(maxsize=8)
def _statements(log: _StoredLog) -> tuple[Entry, ...]:
    count = _header(log)["statements"]
    with log.file.reading():
        statements = rows.entries_from(log.file.part(log.number, "statements")) if count else ()
        if len(statements) != count or not all(entry.statement and entry.line for entry in statements):
            raise ValueError("a batch has lost lines")
        return statements


class _StoredLog(BatchLog):
    """Only what is needed to find a batch is held. The slots that stay unset are read from the file."""

    def __init__(self, file: _File, number: int, *head: Any) -> None:
        self.file, self.number, self.origin = file, number, rebuilt(Origin, head[:6])
        self.size, self.depth, self.follows, self.worker, self.finite, self.suspect = head[6:12]
        self.screen, self.passed_over = None, 0
        self.step, self.attempt = rebuilt(tuple[int | None, int], head[12:] or (None, 0), "a batch's step")
        counts = self.size, self.depth, self.origin.loader or 0, *self.origin[2:4], self.origin.rank
        if self.origin.split not in SPLITS or not all(type(count) is int and 0 <= count < 2**40 for count in counts):
            raise ValueError("a batch is of no split or size")

    def moved_to(self, origin: Origin) -> BatchLog:
        self.origin = origin  # Only its file holds it so far.
        return self

    @property
    def entries(self) -> tuple[Entry, ...]:
        return _entries(self)

    @property
    def statements(self) -> tuple[Entry, ...]:
        return _statements(self)

    def __getattr__(self, name: str) -> Any:
        if name not in _IN_HEADER:
            raise AttributeError(name)
        found = _header(self)[name]
        with self.file.reading():
            return {key: self.file.buffer(digest) for key, digest in found.items()} if name == "generators" else found


def read(paths: Sequence[str | os.PathLike[str]], *, into_memory: bool = False) -> Store:
    """With `into_memory`, the files may be deleted afterwards."""
    if not paths:
        raise TypeError("load() needs the path of a capture file.")
    named = [Path(path).expanduser() for path in paths]
    found = [one for path in named for one in ([path] if path.exists() else _of_the_last_run(path) or [path])]
    files = [_File(path, into_memory) for path in {path.resolve(): path for path in found}.values()]
    if len(files) == 1 and _has_ranks(files[0]):
        files += [_File(path, into_memory) for path in _of_the_last_run(files[0].path)]
    if not into_memory and sum(file.path.stat().st_size for file in files) <= _CHECKED_AT_ONCE:
        for file in files:
            file.check_whole()
    store = Store(max(file.budget for file in files))
    store.ledger, store.journal.file = Ledger(), str(paths[0]) if len(paths) == 1 else None
    for file in sorted(files, key=lambda file: file.ranks or ()):
        with file.reading():
            _merge(store, store.ledger, file)
    present = {file.ranks[0] for file in files if file.ranks}
    expected = max((file.ranks[1] for file in files if file.ranks), default=0)
    if missing := [str(rank) for rank in range(min(expected, 100_000)) if rank not in present]:
        store.run.notes[f"The file of rank {', '.join(missing)} is missing, of {expected} ranks."] = None
    return store


def _has_ranks(file: _File) -> bool:
    """Whether this is only what a process read before it joined its group, or before it started the ranks."""
    with suppress(CaptureFileError, OSError):
        run_id = file.about.get("run_id")
        return bool(run_id) and _File(rank_file(file.path, 0)).about.get("run_id") == run_id
    return False


def _of_the_last_run(path: Path) -> list[Path]:
    """An earlier run with more ranks has left files that this one did not replace."""
    paths = rank_files(path)
    ranks = _File(max(paths, key=lambda one: one.stat().st_mtime)).ranks if paths else None
    if not ranks or len(paths) <= ranks[1]:
        return paths
    return [one for one in (rank_file(path, rank) for rank in range(ranks[1])) if one in paths]


def _merge(store: Store, ledger: Ledger, file: _File) -> None:
    run, logs, pages, dropped = renamed(Recorded(file.run, list(file.logs), file.pages, file.dropped))
    store.logs += logs
    store.journal.pages += pages
    store.journal.dropped += int(file.about.get("dropped_from_journal", 0))
    store.values_spent |= bool(file.about["values_spent"])
    store.run.absorb(run)
    for key, total in dropped.items():
        store.dropped_totals.setdefault(key, LoaderTotal()).merge(total)
    for part, columns in file.ledger.items():
        ledger.extend(part, *columns)
    if not file.about["finished"]:
        whose = f"Rank {file.ranks[0]}'s capture" if file.ranks else "The capture"
        why = "its run was killed, could not write on, or is still going"
        store.run.notes[f"{whose} is unfinished: {why} ({file.path.name})."] = None
