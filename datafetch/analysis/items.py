"""Trace each field of a sample back to the field and the op that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datafetch.records.entry import Entry, OpInfo
from datafetch.records.log import BatchLog
from datafetch.records.totals import FieldTotal
from datafetch.values.arrays import numbers_of
from datafetch.values.frozen import Frozen
from datafetch.values.summary import Field, Summary
from datafetch.values.walk import Path, leaves


class Step(NamedTuple):
    """An op, or with no `op` the code of a stage that is outside any op."""

    stage: str
    op: OpInfo | None

    @property
    def label(self) -> str | None:
        return self.op.label if self.op else None

    @property
    def name(self) -> str:
        if self.op:
            return self.op.name
        return "The dataset" if self.stage == "load_sample" else f"The code of {self.stage}"

    @property
    def key(self) -> tuple[str, str | None]:
        return self.stage, self.label


class Value:
    """A kept value, thawed at most once."""

    def __init__(self, frozen: Frozen) -> None:
        self._frozen = frozen

    @cached_property
    def leaves(self) -> dict[Path, Any]:
        return dict(leaves(self._frozen.thaw()))


@dataclass(eq=False)
class Item:
    """One state of one field. Fields that an op hands on unchanged stay the same item."""

    field: Field
    step: Step
    parent: Item | None = None
    value: Value | None = None
    turn: int = 0  # items that one call made share it
    is_batch: bool = False
    members: Sequence[Item] = ()  # the samples' items, where this one pools them

    @property
    def leaf(self) -> Any:
        return self.value.leaves.get(self.field.path) if self.value else None

    @cached_property
    def numbers(self) -> np.ndarray | None:
        try:
            numbers = None if self.leaf is None else numbers_of(self.leaf)
        except Exception:
            return None
        return numbers if numbers is not None and numbers.dtype.kind in "biuf" and numbers.size else None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.field.shape or ()) if self.field.dtype else ()

    @property
    def is_float(self) -> bool:
        return "float" in (self.field.dtype or self.field.type)

    def lineage(self) -> Iterator[Item]:
        """This item and those that it came from, latest first. A batch goes on with its first sample."""
        item: Item | None = self
        while item is not None:
            if not item.members:
                yield item
            item = item.members[0] if item.members else item.parent


class Tracer:
    """Builds the items of one sample, or of the batch stages, from their entries."""

    def __init__(self, start: Sequence[Item] = ()) -> None:
        self.made: list[Item] = []
        self.latest: dict[Path, Item] = {}  # the fields of the last stage's output
        self.stages: dict[str, dict[Path, Item]] = {}
        self._known: dict[object, Item] = {}
        self._live = list(start)
        self._is_batch, self._turn = bool(start), 0

    def follow(self, entries: Sequence[tuple[BatchLog, Entry]]) -> None:
        for log, entry, inside in _nested(entries):
            self._follow(log, entry, inside, None)

    def _follow(self, log: BatchLog, entry: Entry, inside: list[Any], outer: OpInfo | None) -> None:
        self._is_batch |= entry.sample is None
        given = self._see(log, entry.given, entry.given_slot, Step(entry.stage, outer), None)
        for child in inside:
            self._follow(child[0], child[1], child[2], entry.op)
        sources = list(given.values()) if entry.op and not inside else None
        output = self._see(log, entry.summary, entry.slot, Step(entry.stage, entry.op), sources, entry.given)
        if entry.op is None and entry.summary:
            self.latest = self.stages[entry.stage] = output
            self._live = list(output.values())

    def _see(
        self,
        log: BatchLog,
        summary: Summary | None,
        slot: int | None,
        step: Step,
        sources: list[Item] | None,
        given: Summary | None = None,
    ) -> dict[Path, Item]:
        """With no `sources`, new fields come from code between ops, and so from whatever is still unused."""
        if summary is None:
            return {}
        self._turn += 1
        value = Value(log.values[slot]) if slot in log.values else None
        found = {field.path: self._known.get(_content(field)) for field in summary.fields}
        fresh = [field for field in summary.fields if found[field.path] is None]
        unused = [item for item in (self._live[::-1] if sources is None else sources) if item not in found.values()]
        # An item keeps the path that it was made under, but this op may have got it under another.
        paths = {field.path: self._known.get(_content(field)) for field in given.fields} if given and sources else {}
        parents = _parents(fresh, unused, paths, from_an_op=sources is not None)
        seen = {}
        for field in summary.fields:
            item = found[field.path]
            if item is None:
                item = Item(field, step, parents.get(field.path), value, self._turn, self._is_batch)
                self._known.setdefault(_content(field), item)
                self.made.append(item)
            seen[field.path] = item
        used = set(parents.values())
        self._live = [item for item in self._live if item not in used and item not in seen.values()] + list(
            seen.values()
        )
        return seen


def _content(field: Field) -> object:
    return object() if field.fingerprint is None else (field.fingerprint, field.shape, field.dtype)


def _parents(
    fresh: list[Field], unused: list[Item], paths: dict[Path, Item | None], *, from_an_op: bool
) -> dict[Path, Item]:
    found: dict[Path, Item] = {}
    for field in fresh:
        item = paths.get(field.path)
        if item is not None and (item.field.size > 1) == (field.size > 1):
            found[field.path] = item
    arrays = [item for item in unused if item.field.size > 1]
    tests: list[Callable[[Field, Item], bool]] = [
        lambda field, item: field.fingerprint is not None and field.fingerprint == item.field.fingerprint,
        lambda field, item: bool(field.path) and _name(field.path) == _name(item.field.path),
        lambda field, item: field.size > 1 and field.shape == item.field.shape,
        lambda field, item: field.size > 1 and field.size == item.field.size,
        lambda field, item: field.size > 1 and item.field.size > 1 and (from_an_op or bool(field.path)),
    ]
    for test in tests:
        for field in fresh:
            if field.path not in found:
                taken = set(found.values())
                if item := next((item for item in unused if item not in taken and test(field, item)), None):
                    found[field.path] = item
    if from_an_op and len(unused) == 1 and (arrays or len(fresh) == 1):
        # Views and patches all come from the one input.
        return {field.path: unused[0] for field in fresh if field.size > 1 or len(fresh) == 1} | found
    return found


def _name(path: Path) -> object:
    return next((key for key in reversed(path) if isinstance(key, str)), path)


def _nested(entries: Sequence[tuple[BatchLog, Entry]]) -> list[tuple[BatchLog, Entry, list[Any]]]:
    """An op's entry comes after those of the ops inside it."""
    top: list[tuple[BatchLog, Entry, list[Any]]] = []
    for log, entry in entries:
        inside: list[Any] = []
        while entry.op and top and top[-1][1].depth > entry.depth:
            inside.insert(0, top.pop())
        top.append((log, entry, inside))
    return top


def pooled(samples: Sequence[dict[Path, Item]]) -> list[Item]:
    """Each field of a batch's samples as one item, for collation's output to descend from."""
    pools = []
    for path, first in samples[0].items() if samples else ():
        members = [sample[path] for sample in samples if path in sample]
        total = total_of(members)
        shape = (len(members), *first.shape)
        figures = (total.min, total.max, total.mean, total.std) if total.finite else (None,) * 4
        field = Field(path, first.field.type, shape, first.field.dtype or first.field.type, None, None, *figures)
        field = field._replace(nan=total.nan, inf=total.inf, finite=total.finite)
        pools.append(Item(field, first.step, is_batch=True, members=members))
    return pools


def total_of(items: Sequence[Item]) -> FieldTotal:
    total = FieldTotal()
    for item in items:
        total.add(item.field)
    return total
