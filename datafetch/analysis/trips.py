"""The records of a capture, regrouped by batch and by sample."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from datafetch.analysis.items import Item, Tracer, pooled
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.records.selection import Records
from datafetch.values.walk import Path

_INPUT = re.compile(r"input|im(age|g)|pixel|feature|audio|wav|video|spec|^x$", re.IGNORECASE)
_NOT_INPUT = re.compile(r"mask|label|target|seg|box|^y$", re.IGNORECASE)
METADATA = re.compile(r"meta|affine|spacing|size|shape|info|scale_factor|transforms", re.IGNORECASE)


class Journey:
    """What happened to one sample or, with no `sample`, to the whole batch."""

    def __init__(self, trip: Trip, sample: int | None, entries: list[tuple[BatchLog, Entry]]) -> None:
        self.trip, self.sample, self.logged = trip, sample, entries
        self.entries = [entry for _, entry in entries]
        log = trip.logs[0]
        known = sample is not None and sample < len(log.indices)
        self.index: Any = log.indices[sample or 0] if known else None
        self.source = log.sources[sample or 0] if known else None

    @property
    def output(self) -> Entry | None:
        """The last stage's own entry, unless the journey ended in an error."""
        last = self.entries[-1]
        return last if last.op is None and last.summary else None

    @cached_property
    def _traced(self) -> Tracer:
        done = [journey.final for journey in self.trip.samples if journey.output] if self.sample is None else []
        tracer = Tracer(pooled(done))
        tracer.follow(self.logged)
        return tracer

    @property
    def made(self) -> list[Item]:
        return self._traced.made

    @property
    def changes(self) -> Iterator[tuple[Item, Item]]:
        """Each field that a step changed, before and after."""
        return ((item.parent, item) for item in self.made if item.parent)

    @property
    def final(self) -> dict[Path, Item]:
        return self._traced.latest

    def at(self, stage: str) -> dict[Path, Item]:
        return self._traced.stages.get(stage, {})

    @property
    def concerns(self) -> list[Journey]:
        return self.trip.samples if self.sample is None else [self]


class Trip:
    """One batch, from its loader and from the transfer hooks."""

    def __init__(self, parts: list[tuple[BatchLog, Any]]) -> None:
        self.logs = [log for log, _ in parts]
        self.origin, self.worker, self.depth = self.logs[0].origin, self.logs[0].worker, self.logs[0].depth
        self.split, self.key = self.origin.split, (self.origin.split, self.origin.loader)
        by_sample: dict[int | None, list[tuple[BatchLog, Entry]]] = {}
        for log, positions in parts:
            entries = log.entries
            for position in positions:
                by_sample.setdefault(entries[position].sample, []).append((log, entries[position]))
        whole = by_sample.pop(None, None)
        self.samples = [Journey(self, sample, entries) for sample, entries in by_sample.items()]
        self.batch = Journey(self, None, whole) if whole else None

    @property
    def journeys(self) -> list[Journey]:
        return [*self.samples, self.batch] if self.batch else self.samples

    @property
    def ends(self) -> list[Journey]:
        """What the model gets: the batch, or the samples of a bare dataset."""
        return [journey for journey in ([self.batch] if self.batch else self.samples) if journey.output]


def batches_of(records: Records) -> list[list[tuple[BatchLog, Any]]]:
    """The logs of each batch together, each with its selected positions."""
    groups: list[list[tuple[BatchLog, Any]]] = []
    latest: dict[object, list[tuple[BatchLog, Any]]] = {}
    for log, positions in records.parts:
        if not (log.follows and log.origin in latest):
            groups.append([])
            latest[log.origin] = groups[-1]
        latest[log.origin].append((log, positions))
    return groups


def model_input(fields: dict[Path, Item]) -> tuple[Path, Item] | None:
    """The field that is most likely the model's input: one named so, or else the first array."""
    arrays = [
        (path, item)
        for path, item in fields.items()
        if len(item.shape) > item.is_batch and item.field.min is not None and not METADATA.search(name(path))
    ]
    return min(
        arrays,
        key=lambda pair: (bool(_NOT_INPUT.search(name(pair[0]))), not _INPUT.search(name(pair[0]))),
        default=None,
    )


def name(path: Path) -> str:
    """The keys of a path, without its positions."""
    return ".".join(key for key in path if isinstance(key, str))
