"""The records of a store that pass some filters, as a sequence that unpacks one batch at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, overload

from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog, Origin
from datafetch.records.record import Record
from datafetch.records.stages import SPLITS
from datafetch.records.store import Store
from datafetch.records.totals import Totals

Filters = tuple[tuple[str, Any], ...]


class Records(Sequence[Record]):
    def __init__(self, logs: Iterable[BatchLog], filters: Filters = ()) -> None:
        of_batch = [(key, wanted) for key, wanted in filters if key in Origin._fields]
        of_entry = [(key, wanted) for key, wanted in filters if key not in Origin._fields]
        self.parts: list[tuple[BatchLog, Sequence[int]]] = []
        for log in logs:
            if all(_is_any(getattr(log.origin, key), wanted) for key, wanted in of_batch):
                positions = _positions(log, of_entry) if of_entry else range(log.size)
                if positions:
                    self.parts.append((log, positions))
        self._ends = list(accumulate(len(positions) for _, positions in self.parts))

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    @overload
    def __getitem__(self, at: int) -> Record: ...
    @overload
    def __getitem__(self, at: slice) -> list[Record]: ...
    def __getitem__(self, at: int | slice) -> Record | list[Record]:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        if not -len(self) <= at < len(self):
            raise IndexError(f"There is no record {at}: there are {len(self)}.")
        at %= len(self)
        part = bisect_right(self._ends, at)
        log, positions = self.parts[part]
        position = positions[at - self._ends[part]]
        return Record(log, position, log.entries[position])

    def __iter__(self) -> Iterator[Record]:
        for log, positions in self.parts:
            entries = log.entries
            for position in positions:
                yield Record(log, position, entries[position])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{len(self):,} records>"


def _is_any(found: object, wanted: object) -> bool:
    return found in wanted if isinstance(wanted, tuple) else found == wanted


def _positions(log: BatchLog, filters: list[tuple[str, Any]]) -> list[int]:
    if any(key == "index" and wanted is not None and not _holds(log, wanted) for key, wanted in filters):
        return []
    return [
        position
        for position, entry in enumerate(log.entries)
        if all(_passes(log, entry, key, wanted) for key, wanted in filters)
    ]


def _holds(log: BatchLog, wanted: Any) -> bool:
    return any(is_index(index, wanted) for index in log.indices)


def is_index(index: Any, wanted: Any) -> bool:
    """With `batch_size=None` one fetch may take a list of indices."""
    return bool(index == wanted or (isinstance(index, list) and wanted in index))


def _passes(log: BatchLog, entry: Entry, key: str, wanted: Any) -> bool:
    if key == "stage":
        return _is_any(entry.stage, wanted)
    if key == "op":
        return (
            wanted is None if entry.op is None else wanted in (entry.op.label, entry.op.name, *entry.op.name.split(":"))
        )
    if key == "sample":
        return entry.sample in (wanted, None)
    known = entry.sample is not None and entry.sample < len(log.indices)
    return is_index(log.indices[entry.sample or 0] if known else None, wanted)


class Selection:
    """A store, seen through filters. It follows the store as that grows."""

    def __init__(self, store: Store, filters: Filters = ()) -> None:
        self.store, self.filters = store, filters
        self._cached: tuple[int, Records] | None = None

    @property
    def records(self) -> Records:
        if self._cached is None or self._cached[0] != self.store.version:
            self._cached = self.store.version, Records(self.store.logs, self.filters)
        return self._cached[1]

    def dropped(self) -> Totals:
        """The totals of the batches that the budget dropped, where the filters can be applied to totals."""
        if any(key not in ("split", "loader") for key, _ in self.filters):
            return Totals()
        return Totals(
            ((split, loader), total)
            for (split, loader), total in self.store.dropped.items()
            if all(_is_any({"split": split, "loader": loader}[key], wanted) for key, wanted in self.filters)
        )

    def totals(self) -> Totals:
        totals = self.dropped()
        for log, positions in self.records.parts:
            totals.add(log, positions)
        return Totals(
            sorted(totals.items(), key=lambda item: (SPLITS.index(item[0][0]), item[0][1] is None, item[0][1]))
        )

    def notes(self) -> list[str]:
        store, logs = self.store, [log for log, _ in self.records.parts]
        notes = [*store.run.notes, *(note for log in logs for note in log.notes)]
        notes += [note for total in self.dropped().values() for note in total.notes]
        budget = f"The budget of {store.budget / 2**20:.4g} MiB"
        if store.values_spent:
            kept = sum(record.kept for record in self.records)
            notes.append(f"{budget} held the values of {kept:,} records; the values of the others were dropped.")
        if dropped := store.dropped:
            batches, records = (sum(getattr(one, what) for one in dropped.values()) for what in ("batches", "records"))
            counted = "The table counts them." if self.dropped() else "This selection does not count them."
            notes.append(f"{budget} was spent: {records:,} records of {batches:,} batches were dropped. {counted}")
        return list(dict.fromkeys(notes))
