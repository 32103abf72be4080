"""What each op and statement of a loader costs over its first batches, with the calls that show what it does."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.stages import function_of
from datafetch.values.summary import Field


class Call(NamedTuple):
    trace: SampleTrace
    entry: Entry
    files: tuple[str, ...]  # those that no earlier statement of the sample had read


@dataclass(eq=False)
class Cost:
    """The calls of one op, statement or stage. Times are seconds, from the median call, which no hiccup moves."""

    step: Maker
    calls: list[Call] = field(default_factory=list)

    @cached_property
    def own(self) -> float:
        """Without the ops and statements inside it, but with any lazy decoding that it set off."""
        return self._total(one.entry.own + (0 if one.entry.statement else one.entry.decode) for one in self.calls)

    @cached_property
    def whole(self) -> float:
        return self._total(one.entry.duration for one in self.calls)

    def _total(self, times: Iterator[float]) -> float:
        return statistics.median(times) * len(self.calls)


class Costs:
    """The steps of one loader. The first sample of each reader, which may open files and fill caches, is left out."""

    def __init__(self, batches: Sequence[BatchTrace], facts: dict[str, Any]) -> None:
        self.facts, self.samples, self._by_key = facts, list[SampleTrace](), dict[object, Cost]()
        readers, read = set[object](), list[float]()
        for batch in batches:
            is_first = (reader := (batch.origin.epoch, batch.origin.rank, batch.worker)) not in readers
            readers.add(reader)
            self.samples += batch.finished[is_first:]
            for trace in (*batch.finished[is_first:], *batch.ends[: batch.delivered is not None]):
                self._add(trace)
            if not is_first and batch.finished and (count := batch.logs[0].timing.read) is not None:
                read.append(count / len(batch.finished))
        self.read = statistics.median(read) if read else None  # bytes from files, for each sample
        # An op's time includes that of its statements, and a stage's that of the statements outside its ops.
        self.parts = [one for one in self if one.step.is_statement != (one.step.op is not None)]
        traced = {function_of(one.step.stage) for one in self.parts if one.step.is_statement}
        self.parts += [one for one in self.stages if function_of(one.step.stage) not in traced]
        self.total = sum(one.own for one in self.parts) or 1.0

    def __iter__(self) -> Iterator[Cost]:
        return iter(self._by_key.values())

    @property
    def stages(self) -> list[Cost]:
        return [one for one in self if not (one.step.op or one.step.is_statement)]

    def of(self, entry: Entry) -> Cost:
        return self._by_key[Maker.of(entry).key]

    def _add(self, trace: SampleTrace) -> None:
        seen: set[str] = set()
        for entry in (*trace.entries, *trace.statements):
            files = tuple(file for file in (entry.statement.files if entry.statement else ()) if file not in seen)
            seen.update(files)
            step = Maker.of(entry)
            self._by_key.setdefault(step.key, Cost(step)).calls.append(Call(trace, entry, files))


def largest(fields: Sequence[Field]) -> Field | None:
    return max((one for one in fields if one.dtype and one.dtype != "str"), key=lambda one: one.size, default=None)


def by_place(fields: Sequence[Field]) -> list[list[Field]]:
    """The arrays of a value, with those together that differ only by their first position in a list."""
    groups = defaultdict(list)
    for one in (one for one in fields if one.dtype and one.size > 1):
        at = next((at for at, key in enumerate(one.path) if isinstance(key, int)), len(one.path))
        groups[one.path[:at], one.path[at + 1 :]].append(one)
    return list(groups.values())
