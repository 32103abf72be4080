"""The journal's pages in a capture file."""

from __future__ import annotations

import sqlite3
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from datafetch.files.container import CaptureFileError, connect_to_read, digest_of, packed, unpacked
from datafetch.records.journal import Journal
from datafetch.records.pages import NONE, PARTS, ROW, InMemory, Page, PageHead, PageSource, unzipped
from datafetch.records.stages import SPLITS
from datafetch.records.steps import Steps


class JournalWriter:
    """Keeps a live file's journal up with that of its run."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._source = connection, PagesInFile(path)
        self._state: tuple[Journal, int] | None = None  # as last written
        self._uncommitted: list[Page] = []
        self._open_parts: dict[str, PageSource] = {}

    def stored_pages(self) -> list[Page]:
        return pages_in(self._connection, self._source)

    def is_behind(self, journal: Journal) -> bool:
        return bool(journal) and self._state != (journal, journal.version)

    def write(self, journal: Journal) -> None:
        if not self.is_behind(journal):
            return
        self._state = journal, journal.version
        # The open pages come first, since one of them may fill up meanwhile.
        opened, written = journal.open_pages(), self._open_parts
        self._open_parts = {page.head.key: page.source for page in opened}
        for page in opened:
            if written.get(page.head.key) != page.source:
                write_page(self._connection, page, written.get(page.head.key))
        for page in journal.held_pages():
            if page.copy is None and page not in self._uncommitted:
                write_page(self._connection, page, written.get(page.head.key))
                self._uncommitted.append(page)

    def committed(self) -> None:
        """Let the full pages that were written leave the memory."""
        for page in self._uncommitted:
            page.copy = self._source
        self._uncommitted.clear()


def has_journal(connection: sqlite3.Connection) -> bool:
    has_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'journal'").fetchone()
    return bool(has_table and connection.execute("SELECT 1 FROM journal").fetchone())


def write_page(connection: sqlite3.Connection, page: Page, earlier: PageSource | None = None) -> None:
    """Add a page, or replace what was written of it `earlier`."""
    parts = [page.source.part(page.head, name) for name in PARTS]
    head = packed([*page.head, list(map(digest_of, parts))])
    connection.execute("REPLACE INTO journal VALUES (?, ?, ?, ?, ?, ?)", (page.head.key, head, *parts))
    digests = {digest for digests in page.digests().values() for digest in digests.values()}
    for digest in digests.difference(earlier.states if isinstance(earlier, InMemory) else ()):
        connection.execute("INSERT OR IGNORE INTO buffers VALUES (?, ?)", (digest, page.source.state(digest)))


def selected_pages(steps: Steps) -> Iterator[Page]:
    """The pages for a file of a selection. Other batches of its loaders lose their steps, but stay for replays."""
    masks = {page: mask for page, _, mask in steps.by_page()}
    for page in filter(steps.is_of_selected_loader, steps.pages):
        rows = page.rows().copy()
        rows["step"][~masks.get(page, np.zeros(len(rows), bool))] = NONE
        numbers = rows["step"][rows["step"] != NONE].tolist() or [NONE]
        parts = {name: page.source.part(page.head, name) for name in PARTS} | {"rows": rows.tobytes()}
        states = {one: page.source.state(one) for some in page.digests().values() for one in some.values()}
        yield Page(page.head._replace(first=min(numbers), last=max(numbers)), InMemory(parts, states))


def pages_in(connection: sqlite3.Connection, source: PageSource) -> list[Page]:
    """The pages of a file. The last of each loader is read at once, since a live run goes on changing it."""
    if not has_journal(connection):
        return []
    heads = [_head_from(unpacked(head)) for (head,) in connection.execute("SELECT head FROM journal")]
    last = {head[:4]: head for head in sorted(heads, key=lambda head: head.number)}
    return [
        Page(head, _Overlay({name: read_part(connection, head, name) for name in PARTS}, source))
        if last[head[:4]] is head
        else Page(head, source)
        for head in heads
    ]


class _Overlay:
    """A page whose parts are in memory, and whose generator states are in a file."""

    def __init__(self, parts: dict[str, bytes], source: PageSource) -> None:
        self._parts, self._source = parts, source

    def part(self, head: PageHead, name: str) -> bytes:
        return self._parts[name]

    def state(self, digest: str) -> bytes:
        return self._source.state(digest)


class PagesInFile:
    """Reads back the pages that a live run has let go of. It opens the file at the first read."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def __reduce__(self) -> Any:
        return PagesInFile, (self._path,)

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def part(self, head: PageHead, name: str) -> bytes:
        return self._read(read_part, head, name)

    def state(self, digest: str) -> bytes:
        return self._read(_state, digest)

    def _read(self, read: Any, *args: Any) -> bytes:
        try:
            with self._lock:
                self._connection = self._connection or connect_to_read(self._path)
                data: bytes = read(self._connection, *args)
                return data
        except CaptureFileError:
            raise
        except (sqlite3.Error, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CaptureFileError(f"{self._path} is damaged, or no longer holds this run: {error}.") from None


def _head_from(node: Any) -> PageHead:
    head = PageHead(*node[:-1])
    numbers = (head.attempt, head.rank, head.loader or 0, head.number, head.size, head.first, head.last)
    is_whole = all(type(number) is int and NONE <= number < 2**62 for number in numbers)
    if head.split not in SPLITS or not is_whole or head.rank >= 2**31:
        raise ValueError("a page of its journal is of no split or size")
    return head


def read_part(connection: sqlite3.Connection, head: PageHead, name: str) -> bytes:
    found = connection.execute(f"SELECT head, {name} FROM journal WHERE key = ?", (head.key,)).fetchone()
    if found is None or digest_of(found[1]) != unpacked(found[0])[-1][PARTS.index(name)]:
        raise ValueError("a page of its journal is missing, or does not match its checksum")
    data: bytes = found[1]
    if name == "rows" and len(data) != head.size * ROW.itemsize:
        raise ValueError("a page of its journal has lost rows")
    if name in ("states", "names"):
        texts = [one for _, item in unzipped(data) for one in (item.values() if name == "states" else [item])]
        if not all(type(text) is str for text in texts):
            raise ValueError("a page of its journal has names that are no text")
    return data


def _state(connection: sqlite3.Connection, digest: str) -> bytes:
    found = connection.execute("SELECT data FROM buffers WHERE digest = ?", (digest,)).fetchone()
    if found is None or digest_of(found[0]) != digest:
        raise ValueError("a generator's state is missing, or does not match its checksum")
    data: bytes = found[0]
    return data
