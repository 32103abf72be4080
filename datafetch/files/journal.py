"""The journal's pages in a capture file."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from datafetch.files.container import digest_of, insert, packed, unpacked
from datafetch.files.patience import called_within
from datafetch.files.reader import Reader, signature_of
from datafetch.pickling import stored
from datafetch.records.journal.pages import (
    NONE,
    PARTS,
    ROW,
    InMemory,
    NoAnswerError,
    Page,
    PageHead,
    PageSource,
    unzipped,
)
from datafetch.records.journal.steps import Steps
from datafetch.records.stages import SPLITS

_WAIT_FOR_PAGE = 2.0  # seconds


class JournalWriter:
    """Keeps a live file's journal up with that of its run."""

    def __init__(self, path: Path) -> None:
        self._source = PagesOfRun(Reader(path))
        self._uncommitted: list[Page] = []
        self._open_parts: dict[str, PageSource] = {}  # as last written

    def stored_pages(self, connection: sqlite3.Connection) -> list[Page]:
        return pages_in(connection, self._source)

    def write(self, connection: sqlite3.Connection, opened: list[Page], full: list[Page]) -> None:
        written, self._open_parts = self._open_parts, {page.head.key: page.source for page in opened}
        self._uncommitted = [page for page in full if page.copy is None]
        for page in (*opened, *self._uncommitted):
            if written.get(page.head.key) != page.source:
                # The loop may give a full page another source meanwhile.
                write_page(connection, Page(page.head, page.source), written.get(page.head.key))

    def committed(self, connection: sqlite3.Connection) -> None:
        """Let the full pages that were written leave the memory."""
        self._source.reader.signature = self._source.reader.signature or signature_of(connection)
        for page in self._uncommitted:
            page.copy = self._source


def heads_in(connection: sqlite3.Connection) -> list[PageHead]:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'journal'").fetchone():
        return []
    return [_head_from(unpacked(head)) for (head,) in connection.execute("SELECT head FROM journal")]


def write_page(connection: sqlite3.Connection, page: Page, earlier: PageSource | None = None) -> None:
    """Add a page, or replace what was written of it `earlier`."""
    parts = page.parts().values()
    head = packed([*page.head, list(map(digest_of, parts))])
    connection.execute("REPLACE INTO journal VALUES (?, ?, ?, ?, ?, ?)", (page.head.key, head, *parts))
    fresh = set(page.distinct_digests()).difference(earlier.states if isinstance(earlier, InMemory) else ())
    insert(connection, "buffers", [(digest, page.source.state(digest)) for digest in fresh])


def selected_pages(steps: Steps) -> Iterator[Page]:
    """The pages for a file of a selection. Other batches of its loaders lose their steps, but stay for replays."""
    masks = {page: mask for page, _, mask in steps.by_page()}
    for page in filter(steps.is_of_selected_loader, steps.pages):
        rows = page.rows().copy()
        rows["step"][~masks.get(page, np.zeros(len(rows), bool))] = NONE
        numbers = rows["step"][rows["step"] != NONE].tolist() or [NONE]
        parts = page.parts() | {"rows": rows.tobytes()}
        states = {one: page.source.state(one) for one in page.distinct_digests()}
        yield Page(page.head._replace(first=min(numbers), last=max(numbers)), InMemory(parts, states))


def pages_in(connection: sqlite3.Connection, source: PageSource) -> list[Page]:
    """The pages of a file. The last of each loader is read at once, since a live run goes on changing it."""
    heads = heads_in(connection)
    last = {head[:4]: head for head in sorted(heads, key=lambda head: head.number)}
    return [
        Page(head, _Overlay({name: read_part(connection, head, name) for name in PARTS}, source))
        if last[head[:4]] is head
        else Page(head, source)
        for head in heads
    ]


@stored
class _Overlay:
    """A page whose parts are in memory, and whose generator states are in a file."""

    def __init__(self, parts: dict[str, bytes], source: PageSource) -> None:
        self._parts, self._source = parts, source

    def part(self, head: PageHead, name: str) -> bytes:
        return self._parts[name]

    def state(self, digest: str) -> bytes:
        return self._source.state(digest)


@stored
class PagesInFile:
    """The `PageSource` of a file. It holds on to the latest page, since the ranks' files are read in turns."""

    def __init__(self, reader: Reader | Path) -> None:
        self.reader = reader if isinstance(reader, Reader) else Reader(reader)  # Version 0.2 pickled a path.
        self._latest: dict[str, tuple[PageHead, bytes]] = {}  # by part

    def __reduce__(self) -> Any:
        return type(self), (self.reader,)

    def part(self, head: PageHead, name: str) -> bytes:
        latest = self._latest.get(name)
        if latest is None or latest[0] != head:
            latest = self._latest[name] = head, self._read(read_part, head, name)
        return latest[1]

    def state(self, digest: str) -> bytes:
        return self._read(read_buffer, digest)

    def _read(self, function: Callable[..., bytes], *args: Any) -> bytes:
        return self.reader.read(function, *args)


@stored
class PagesOfRun(PagesInFile):
    """Reads back the pages that a live run has let go of. The loop may ask, so it gives up on a silent file.

    Each read runs in a thread of its own, which is left behind if the file does not answer.
    """

    _unanswered: Future[bytes] | None = None

    def _read(self, function: Callable[..., bytes], *args: Any) -> bytes:
        if self._unanswered is None or self._unanswered.done():
            if (call := called_within(_WAIT_FOR_PAGE, lambda: self.reader.read(function, *args))).done():
                return call.result()
            self._unanswered = call
        raise NoAnswerError(
            f"{self.reader.path} holds this part of the journal, and is not answering. Try again later."
        )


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


def read_buffer(connection: sqlite3.Connection, digest: str) -> bytes:
    found = connection.execute("SELECT data FROM buffers WHERE digest = ?", (digest,)).fetchone()
    if found is None or digest_of(found[0]) != digest:
        raise ValueError("a buffer is missing, or does not match its checksum")
    data: bytes = found[0]
    return data
