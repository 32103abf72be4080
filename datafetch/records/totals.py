"""Running totals for each stage and op: the numbers of the stage table."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from datafetch.pickling import stored
from datafetch.records.entry import Entry, OpInfo
from datafetch.records.log import BatchLog
from datafetch.values.summary import Field, Summary
from datafetch.values.walk import Path

# A list with more items than this holds samples, patches or boxes: its items are totalled as one field.
_LONGEST_RECORD = 4
# Keys that differ from sample to sample must not grow the totals without end.
_MOST_FIELDS, _MOST_VARIANTS = 128, 4
_MOST_CLASSES = 1024


@stored
@dataclass
class FieldTotal:
    """The summaries of one field in many calls, added up."""

    seen: int = 0
    types: dict[str, None] = field(default_factory=dict)  # the dicts are ordered sets
    dtypes: dict[str, None] = field(default_factory=dict)
    devices: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    shapes: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # by rank, each axis's range
    nbytes: int | None = None
    min: float | None = None
    max: float | None = None
    finite: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean
    nan: int = 0
    inf: int = 0
    text: str | None = None
    # How often each whole number came, where that is known. It is `None` for a field that can hold no class labels.
    classes: dict[int, int] | None = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"classes": None} | state)  # version 0.1 did not count them

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.finite)

    def add(self, one: Field, times: int = 1) -> None:
        self.seen += times
        labels = (self.types, one.type), (self.dtypes, one.dtype), (self.devices, one.device), (self.notes, one.note)
        for known, label in labels:
            if label and len(known) < _MOST_VARIANTS:
                known[label] = None
        if one.shape is not None:
            axes = self.shapes.get(len(one.shape)) or [(size, size) for size in one.shape]
            self.shapes[len(one.shape)] = [
                (min(low, size), max(high, size)) for (low, high), size in zip(axes, one.shape, strict=True)
            ]
        if one.nbytes is not None:
            self.nbytes = (self.nbytes or 0) + one.nbytes * times
        if self.text is None:
            self.text = one.text
        self.add_numbers(one, times)
        if one.finite and self.classes is not None:
            self._add_classes(_classes_of(one), times)

    def _add_classes(self, more: Iterable[tuple[float, int]] | None, times: int = 1) -> None:
        classes = self.classes
        if classes is None or more is None or len(classes) > _MOST_CLASSES:
            self.classes = None
            return
        for label, count in more:
            classes[int(label)] = classes.get(int(label), 0) + count * times

    def add_numbers(self, one: Field, times: int = 1) -> None:
        """Add only the range, mean, spread and counts."""
        self.nan += (one.nan or 0) * times
        self.inf += (one.inf or 0) * times
        if one.finite and one.min is not None and one.max is not None and one.mean is not None:
            self.min = one.min if self.min is None else min(self.min, one.min)
            self.max = one.max if self.max is None else max(self.max, one.max)
            more, step, std = one.finite * times, one.mean - self.mean, one.std or 0.0
            count = self.finite + more
            self.squares += std * std * more + step * self.finite * step * more / count
            self.mean += step * more / count
            self.finite = count

    def merge(self, other: FieldTotal) -> None:
        std = other.std if other.finite else None
        figures = other.min, other.max, other.mean, std, other.nan, other.inf, other.finite
        self.add(Field((), "", None, None, None, other.nbytes, *figures, text=other.text))
        self._add_classes(None if other.classes is None else other.classes.items())
        for rank, axes in other.shapes.items():
            pairs = zip(self.shapes.get(rank, axes), axes, strict=True)
            self.shapes[rank] = [(min(one[0], two[0]), max(one[1], two[1])) for one, two in pairs]
        self.seen += other.seen - 1
        for name in ("types", "dtypes", "devices", "notes"):
            getattr(self, name).update(getattr(other, name))


def _classes_of(one: Field) -> Iterable[tuple[float, int]] | None:
    """The counts of a whole number or a short row of them, as far as its summary tells them."""
    if not one.type:
        return ()  # it stands for a total, which brings its own
    if not (one.dtype or one.type).startswith(("int", "uint", "bool")) or sum(size > 1 for size in one.shape or ()) > 1:
        return None
    return [(one.min, one.size)] if one.min is not None and one.min == one.max else one.counts or ()


@stored
@dataclass
class RowTotal:
    """All calls of one op, or all outputs of one stage. Times are sums, in seconds."""

    stage: str
    op: OpInfo | None
    depth: int
    calls: int = 0
    duration: float = 0.0
    own: float = 0.0
    decode: float = 0.0
    fired: int | None = None
    changed: int | None = None  # the calls whose output differs from their input
    errors: int = 0
    first_error: str | None = None
    fields: dict[Path, FieldTotal] = field(default_factory=dict)
    given: dict[Path, FieldTotal] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def add(self, alike: list[Entry]) -> None:
        """Add entries that differ only in their times."""
        entry, times = alike[0], len(alike)
        self.calls += times
        self.duration += sum([one.duration for one in alike])
        self.own += sum([one.own for one in alike])
        self.decode += sum([one.decode for one in alike])
        if entry.params and "fired" in entry.params:
            self.fired = (self.fired or 0) + bool(entry.params["fired"]) * times
        if entry.error:
            self.errors += times
            self.first_error = self.first_error or entry.error
        if entry.note and len(self.notes) < _MOST_VARIANTS:
            self.notes[entry.note] = None
        if entry.summary:
            _add_fields(self.fields, entry.summary, times)
            if entry.given:
                _add_fields(self.given, entry.given, times)
                if any(one.fingerprint is not None for one in entry.summary.fields):
                    self.changed = (self.changed or 0) + (entry.given != entry.summary) * times

    def merge(self, other: RowTotal) -> None:
        _sum_into(self, other, ("calls", "duration", "own", "decode", "fired", "changed", "errors"))
        self.first_error, self.notes = self.first_error or other.first_error, self.notes | other.notes
        for mine, theirs in ((self.fields, other.fields), (self.given, other.given)):
            for path, total in theirs.items():
                mine.setdefault(path, FieldTotal()).merge(total)


def _sum_into(total: object, other: object, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(other, name) is not None:
            setattr(total, name, (getattr(total, name) or 0) + getattr(other, name))


def _add_fields(totals: dict[Path, FieldTotal], summary: Summary, times: int) -> None:
    long = {
        one.path[:at]
        for one in summary.fields
        for at, key in enumerate(one.path)
        if isinstance(key, int) and key >= _LONGEST_RECORD
    }
    for one in summary.fields:
        path = one.path
        if long:
            path = tuple("*" if isinstance(key, int) and path[:at] in long else key for at, key in enumerate(path))
        if path not in totals and len(totals) >= _MOST_FIELDS:
            path, one = ("...",), Field((), "...", note="cut short: more fields")
        (totals.get(path) or totals.setdefault(path, FieldTotal())).add(one, times)


@stored
@dataclass
class LoaderTotal:
    """All batches of one loader."""

    batches: int = 0
    samples: int = 0
    records: int = 0
    wait: float = 0.0
    step: float = 0.0
    transfer: float = 0.0
    ours: float = 0.0
    rows: list[RowTotal] = field(default_factory=list)  # in running order
    notes: dict[str, None] = field(default_factory=dict)
    by_key: dict[tuple[str, str | None], RowTotal] = field(default_factory=dict)
    faulty: int = 0  # the batches in which something raised, was not finite or made the loss jump

    def add(self, log: BatchLog, entries: Sequence[Entry]) -> None:
        self.records += len(entries)
        self.notes.update(dict.fromkeys(log.notes))
        if not log.follows:
            self.batches += 1
            self.samples += len({entry.sample for entry in entries} - {None})
            self.faulty += log.faulty
        timing = log.timing
        self.transfer += timing.transfer
        self.ours += timing.ours + timing.ours_after
        if timing.step is not None:
            self.wait += timing.wait - (timing.ours if log.worker is None else 0)
            self.step += timing.step
        # At level light most samples look the same, and are then counted together.
        groups: dict[object, tuple[RowTotal, list[Entry]]] = {}
        before: RowTotal | None = None
        for entry in entries:
            parts = id(entry.op), id(entry.summary), id(entry.given), id(entry.params)
            form = entry.stage, parts, entry.error, entry.note
            if form not in groups:
                groups[form] = self._row(entry, before), []
            before, alike = groups[form]
            alike.append(entry)
        for row, alike in groups.values():
            row.add(alike)

    def merge(self, other: LoaderTotal) -> None:
        _sum_into(self, other, ("batches", "samples", "records", "wait", "step", "transfer", "ours", "faulty"))
        self.notes |= other.notes
        before = None
        for row in other.rows:
            before = self._row(Entry(row.stage, row.op, depth=row.depth), before)
            before.merge(row)

    def _row(self, entry: Entry, before: RowTotal | None) -> RowTotal:
        key = (entry.stage, entry.op.label if entry.op else None)
        if key not in self.by_key:
            self.by_key[key] = RowTotal(entry.stage, entry.op, entry.depth)
            self._insert(self.by_key[key], before)
        return self.by_key[key]

    def _insert(self, row: RowTotal, before: RowTotal | None) -> None:
        """Put a new row after the one that ran before it, and after any branches that its container lists first."""
        if before is None:
            self.rows.append(row)
            return
        at = next(at for at, known in enumerate(self.rows) if known is before) + 1
        while at < len(self.rows) and listed_earlier(self.rows[at], row):
            at += 1
        self.rows.insert(at, row)


def listed_earlier(one: RowTotal, other: RowTotal) -> bool:
    """Whether two ops are branches of one container, which lists `one` first."""
    if not (one.op and other.op and one.stage == other.stage):
        return False
    for mine, theirs in zip(one.op.place.split("."), other.op.place.split("."), strict=False):
        if mine != theirs:
            return mine.isdigit() and theirs.isdigit() and int(mine) < int(theirs)
    return False


@stored
class Totals(dict[tuple[str, int | None], LoaderTotal]):
    """The totals of each loader, by its split and number."""

    def add(self, log: BatchLog, positions: Iterable[int] | None = None) -> None:
        entries = log.entries
        chosen = entries if positions is None else [entries[position] for position in positions]
        self.setdefault((log.origin.split, log.origin.loader), LoaderTotal()).add(log, chosen)
