"""Read the journal: the batches of a run in the order of their steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from datafetch.pickling import stored
from datafetch.records.filters import Filters, is_any, is_any_index, passes
from datafetch.records.journal import pages
from datafetch.records.journal.journal import Attempts, Journal
from datafetch.records.journal.pages import NONE, Page, unpack_indices
from datafetch.records.log import Origin
from datafetch.records.sequence import LazySequence
from datafetch.records.stages import SPLITS


@stored
class Step(NamedTuple):
    """One batch in the journal of a run. `Capture.steps` holds these.

    Attributes:
        step: The number at which the trainer logs that optimizer step. An evaluation has that of the step before it.
        split: `train`, `val`, `test` or `predict`.
        epoch: As in `Record`.
        batch: The batch's number within its epoch.
        rank: The global rank of the process.
        indices: The indices of its samples. Empty where only the finished batch was seen.
        loss: The loss of this batch, or `None` where none was seen.
        wait: The seconds for which the loop waited for it.
        finite: Whether it was free of NaN and inf, or `None` where that could not be told.
        loader: The loader's number within its split.
    """

    step: int
    split: str
    epoch: int
    batch: int
    rank: int
    indices: list[Any]
    loss: float | None
    wait: float
    finite: bool | None
    loader: int | None


@stored
@dataclass
class JournalTotal:
    """Sums over some of a loader's batches. The seconds are only of those that have no records."""

    batches: int = 0
    detailed: int = 0
    wait: float = 0.0
    busy: float = 0.0

    def add(self, rows: np.ndarray) -> None:
        is_plain = rows["flags"] & pages.DETAILED == 0
        self.batches += len(rows)
        self.detailed += len(rows) - int(is_plain.sum())
        self.wait += float(rows["wait"][is_plain].sum())
        self.busy += float(rows["busy"][is_plain].sum())


class PageRow(NamedTuple):
    """One row of a page, with all that a replay needs."""

    page: Page
    at: int

    @property
    def cells(self) -> Any:
        return _contents(self.page)[0][self.at]

    @property
    def step(self) -> int:
        return int(self.cells["step"])

    @property
    def indices(self) -> list[Any]:
        return unpack_indices(_contents(self.page)[1][self.at])

    @property
    def origin(self) -> Origin:
        head, cells = self.page.head, self.cells
        return Origin(
            head.split, head.loader, int(cells["epoch"]), int(cells["batch"]), self.has(pages.SANITY), head.rank
        )

    @property
    def worker(self) -> int | None:
        return None if (worker := int(self.cells["worker"])) == NONE else worker

    def has(self, flag: int) -> bool:
        return bool(self.cells["flags"] & flag)

    def states(self) -> dict[str, bytes]:
        return {name: self.page.source.state(digest) for name, digest in _digests(self.page).get(self.at, {}).items()}

    def as_step(self) -> Step:
        head = self.page.head
        step, batch, _, loss, wait, _, epoch, _, _, flags = self.cells.item()
        finite = True if flags & pages.FINITE else False if flags & pages.NOT_FINITE else None
        loss = loss if flags & pages.HAS_LOSS else None
        return Step(step, head.split, epoch, batch, head.rank, self.indices, loss, wait, finite, head.loader)


# The ranks' pages are read in turns.
@lru_cache(maxsize=64)
def _contents(page: Page) -> tuple[np.ndarray, list[bytes]]:
    return page.rows(), page.indices()


@lru_cache(maxsize=4)
def _digests(page: Page) -> dict[int, dict[str, str]]:
    return page.digests()


@stored
class Steps(LazySequence[Step]):
    """The journal's batches that pass some filters, by step and then by rank. It reads a page at a time."""

    _unread: frozenset[Page] = frozenset()  # the pages whose file did not answer

    def __init__(self, journal: Journal, filters: Filters = ()) -> None:
        self.pages, self._filters = journal.all_pages(), filters
        self.attempts = Attempts(page.head for page in self.pages)
        self._dropped = journal.dropped

    @cached_property
    def totals(self) -> dict[tuple[str, int | None, int], JournalTotal]:
        """The sums of each split, loader and rank."""
        totals: dict[tuple[str, int | None, int], JournalTotal] = defaultdict(JournalTotal)
        for page, rows, mask in self.by_page():
            if mask.any():
                totals[page.head.split, page.head.loader, page.head.rank].add(rows[mask])
        return dict(totals)

    def notes(self) -> list[str]:
        """How much of the run was seen in detail, and how much of the journal was dropped."""
        batches, detailed = (
            sum(getattr(one, name) for one in self.totals.values()) for name in ("batches", "detailed")
        )
        notes = []
        if detailed < batches:
            notes.append(
                f"Level auto recorded {detailed:,} of {batches:,} batches in detail. Of the others it saw the loss, "
                "the wait and whether they were finite."
            )
        if self._dropped:
            notes.append(
                f"The journal holds only the latest steps: {self._dropped:,} earlier batches were dropped. "
                "With to=, it keeps all."
            )
        if unread := sum(page.head.size for page in self._unread):
            notes.append(f"{unread:,} batches of the journal are left out, as the file that has them is not answering.")
        return notes

    def by_page(self) -> Iterator[tuple[Page, np.ndarray, np.ndarray]]:
        """Each page that may hold selected batches, with its rows and a mask of those."""
        for page in filter(self._may_hold, self.pages):
            try:
                rows = page.rows()
            except pages.NoAnswerError:
                self._unread |= {page}
                continue
            steps = rows["step"]
            mask = steps != NONE
            for first, last in self.attempts.redone(page.head.rank, page.head.attempt):
                mask &= (steps < first) | (steps > last)
            for key, wanted in self._filters:
                if key in ("step", "epoch", "batch"):
                    mask &= [is_any(number, wanted) for number in rows[key].tolist()]
                elif key == "index":
                    batches = map(unpack_indices, page.indices())
                    mask &= [any(is_any_index(index, wanted) for index in indices) for indices in batches]
            yield page, rows, mask

    def is_of_selected_loader(self, page: Page) -> bool:
        return passes(self._filters, split=page.head.split, loader=page.head.loader, rank=page.head.rank)

    def _may_hold(self, page: Page) -> bool:
        steps = (wanted for key, wanted in self._filters if key == "step" and isinstance(wanted, int))
        return self.is_of_selected_loader(page) and all(page.head.first <= one <= page.head.last for one in steps)

    @cached_property
    def _order(self) -> tuple[list[Page], np.ndarray, np.ndarray]:
        """The pages, and for each selected batch in turn the number of its page and of its row."""
        found: list[Page] = []
        columns = [np.empty((4, 0), np.int64)]
        for page, rows, mask in self.by_page():
            at = np.flatnonzero(mask)
            # Lightning's sanity check comes before the first step, and any other evaluation after its step.
            turn = np.where(rows["flags"][at] & pages.SANITY, 0, 1 + SPLITS.index(page.head.split)) << 32
            columns.append(np.stack([np.full(len(at), len(found)), at, turn + page.head.rank, rows["step"][at]]))
            found.append(page)
        table = np.concatenate(columns, axis=1)
        order = np.lexsort(table[2:])
        return found, table[0, order], table[1, order]

    def row(self, at: int) -> PageRow:
        found, page, row = self._order
        return PageRow(found[page[at]], int(row[at]))

    def rows(self) -> Iterator[PageRow]:
        return map(self.row, range(len(self)))

    def rows_before(self, row: PageRow) -> Iterator[PageRow]:
        """A row, and then those before it in its loader and attempt, whether they are selected or not."""
        for page in self._pages_before(row):
            yield from (PageRow(page, at) for at in range(row.at if page is row.page else page.head.size - 1, -1, -1))

    def _pages_before(self, row: PageRow) -> list[Page]:
        head = row.page.head
        return [page for page in self.pages[::-1] if page.head[:4] == head[:4] and page.head.number <= head.number]

    def sources_of(self, row: PageRow) -> list[str | None]:
        """The files that the dataset lists for a batch. Each is stored with the first batch that had its index."""
        indices = row.indices
        missing = {index for index in indices if type(index) is int}
        found: dict[int, str] = {}
        for page in self._pages_before(row):
            if not missing:
                break
            names = page.names()
            found |= {index: names[index] for index in missing & names.keys()}
            missing -= found.keys()
        return [found.get(index) if type(index) is int else None for index in indices]

    def __len__(self) -> int:
        return len(self._order[1])

    def _item(self, at: int) -> Step:
        if not -len(self) <= at < len(self):
            raise IndexError(f"There is no batch {at} in the journal: it has {len(self):,}.")
        return self.row(at).as_step()

    def __repr__(self) -> str:
        return f"<journal of {len(self):,} batches>"


def missing_step(steps: Steps, step: int) -> str:
    """The message for a step that was asked for, and is not among `steps`."""
    if not steps.pages:
        return f"The capture has no step {step}, since it has no journal. Only level 'auto' keeps one."
    span = f"Its steps go from {steps[0].step} to {steps[-1].step}." if steps else "None of its batches is selected."
    return f"The journal has no such batch at step {step}. {span}"
