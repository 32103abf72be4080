"""The journal of level `auto`: a row for every batch, in memory that does not grow with the run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from datafetch.pickling import stored
from datafetch.records.journal.pages import NONE, AtStepZero, JournalEntry, Page, PageHead, pack_page, without_states
from datafetch.records.log import Origin

_PAGE = 256
# A batch's step and loss come after it, so the latest entries stay open.
_OPEN = 128
# A loader that runs further ahead of the steps than this has its oldest batches packed without a step.
_MOST_OPEN = 1024 + _PAGE
_RECENT = 32
# Packed pages may take this share of the budget, beside the records.
_SHARE_OF_BUDGET = 1 / 8
# Where a file has them, they are only a cache.
_CACHED_BYTES = 1 << 20
# Those that wait for a file have this much room however small the budget is.
_LEAST_ROOM = 1 << 24


@stored
class Journal:
    """The pages of a run's batches, from every attempt at it and from every rank.

    A trainer that starts or resumes begins an attempt. Where a later attempt has run a step again, that one counts.

    The loop's thread makes all changes, and counts each in `version` once it is made. A live file's thread reads the
    version and then the pages, sets the `copy` of those that it has written, and calls `adopt`.
    """

    # These have plain defaults, which a journal that was pickled before they existed falls back on.
    without_states = unwritten = 0  # batches that lost their generator states, or all, while they waited for a file
    _adopted: Sequence[Page] = ()

    def __init__(self) -> None:
        self.pages: list[Page] = []  # those that are full
        self.attempt = time.time_ns() // 1000
        self.file: str | None = None  # its name, for the commands that findings give
        self.dropped = 0  # batches, for want of a file
        self.version = 0
        # By split and loader: the number of the next page, and its entries. A pair is replaced whole.
        self._open: dict[tuple[str, int | None], tuple[int, list[JournalEntry]]] = {}
        self._held: deque[Page] = deque()
        self._held_bytes = 0

    def __bool__(self) -> bool:
        return bool(self.pages or self._open or self._adopted)

    def add(self, entry: JournalEntry, budget: int, *, has_file: bool) -> None:
        key = entry.origin[:2]
        number, entries = self._open.get(key) or self._open.setdefault(key, (0, []))
        entries.append(entry)
        if len(entries) >= _PAGE + _OPEN and (entries[_PAGE - 1].step is not None or len(entries) >= _MOST_OPEN):
            self._hold(pack_page(self.attempt, number, entries[:_PAGE]))
            self._open[key] = number + 1, entries[_PAGE:]
            self._shrink(int(budget * _SHARE_OF_BUDGET), has_file)
        self.version += 1

    def change(self, entry: JournalEntry, **fields: Any) -> None:
        """Set some fields of an open entry."""
        for name, value in fields.items():
            setattr(entry, name, value)
        self.version += 1

    def _hold(self, page: Page) -> None:
        self.pages.append(page)
        self._held.append(page)
        self._held_bytes += page.bytes_in_memory

    def _shrink(self, room: int, has_file: bool) -> None:
        """Let go of the pages that a file has, then of the generator states that wait for it, then of the oldest."""
        if has_file:
            room = max(room, _LEAST_ROOM)
            while self._held_bytes > _CACHED_BYTES and self._held[0].copy:
                self._release(has_file)
            for page in self._held:
                if self._held_bytes > room and page.part("states"):
                    before, page.source = page.bytes_in_memory, without_states(page)
                    self._held_bytes -= before - page.bytes_in_memory
                    self.without_states += page.head.size
        while self._held_bytes > room:
            self._release(has_file)

    def _release(self, has_file: bool) -> None:
        page = self._held.popleft()
        self._held_bytes -= page.bytes_in_memory
        if page.copy:
            page.source = page.copy
            return
        self.pages.remove(page)
        if has_file:
            self.unwritten += page.head.size
        else:
            self.dropped += page.head.size

    def held_pages(self) -> list[Page]:
        """The full pages that are in memory."""
        return list(self._held)

    def begin_attempt(self) -> None:
        for page in self.open_pages():
            self._hold(page)
        self._open = {}
        self.version += 1
        self.attempt = max(self.attempt + 1, time.time_ns() // 1000)

    def without(self, split: str) -> Journal:
        """A new journal with the batches of all other splits."""
        journal = Journal()
        journal.pages = [page for page in self.all_pages() if page.head.split != split]
        return journal

    def adopt(self, pages: Iterable[Page]) -> None:
        """Take in the pages that earlier attempts have left in a file."""
        self._adopted = list(pages)
        self.version += 1

    def entries(self, split: str, loader: int | None) -> list[JournalEntry]:
        """A loader's latest entries, which can still be changed."""
        return self._open.get((split, loader), (0, []))[1]

    def open_entries(self) -> Iterator[JournalEntry]:
        return (entry for _, entries in list(self._open.values()) for entry in entries)

    def recent_wait_share(self, split: str) -> float:
        """The share of its time that the loop has waited for a split's latest batches."""
        tails = [entries[-_RECENT:] for key, (_, entries) in list(self._open.items()) if key[0] == split]
        # The first of an epoch, which waits for the workers to start, has no time before it.
        latest = [entry for entries in tails for entry in entries if entry.busy]
        return sum(one.wait for one in latest) / (sum(one.wait + one.busy for one in latest) or 1.0)

    def entry_of(self, origin: Origin) -> JournalEntry | None:
        """The entry of a recent batch. Only `change` may alter it."""
        for entry in reversed(self.entries(*origin[:2])):
            if entry.origin == origin:
                return entry
        return None

    def open_pages(self) -> list[Page]:
        """The open entries, as they are now."""
        attempt, tails = self.attempt, list(self._open.values())
        return [pack_page(attempt, number, list(entries)) for number, entries in tails if entries]

    def all_pages(self) -> list[Page]:
        """Every page, with each loader's in order."""
        # A page may fill up between these two reads, and then the full one counts.
        pages = {page.head[:5]: page for page in (*self._adopted, *self.open_pages(), *self.pages)}
        ordered = sorted(pages.values(), key=lambda page: (page.head.attempt, page.head.number))
        # A plain loop counts batches until its first optimizer step, and then gives step 0 to all so far. Full pages
        # are never written again, so it is a later page of their loader that says so.
        last_at_zero = {page.head[:4]: page.head.number for page in ordered if page.head.first == 0}
        return [
            Page(page.head._replace(first=0, last=0), AtStepZero(page))
            if page.head.last > 0 and page.head.number < last_at_zero.get(page.head[:4], 0)
            else page
            for page in ordered
        ]


@stored
class Attempts:
    """Tells which steps of an attempt were run again by a later one on the same rank."""

    def __init__(self, heads: Iterable[PageHead]) -> None:
        self._spans: dict[tuple[int, int], tuple[int, int]] = {}
        for head in heads:
            if head.split == "train" and head.first != NONE:
                first, last = self._spans.get((head.rank, head.attempt), (head.first, head.last))
                self._spans[head.rank, head.attempt] = min(first, head.first), max(last, head.last)

    def redone(self, rank: int, attempt: int) -> list[tuple[int, int]]:
        """The first and the last step of each later attempt."""
        return [span for key, span in self._spans.items() if key[0] == rank and key[1] > attempt]

    def counts(self, rank: int, attempt: int, step: int | None) -> bool:
        """Whether a batch still counts. One that never reached a step does so only in the latest attempt."""
        spans = self.redone(rank, attempt) if attempt else []
        return not any(step is None or first <= step <= last for first, last in spans)
