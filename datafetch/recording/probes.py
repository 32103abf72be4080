"""The measurements that only a scan takes: which steps draw random numbers, and which write in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from datafetch.interrupts import ignoring
from datafetch.ops.datasets import inner_datasets, locate
from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.describe import summarise
from datafetch.values.generators import get_states
from datafetch.values.reach import attributes_of
from datafetch.values.statistics import Statistics, text_fingerprint
from datafetch.values.summary import Summary


class Draws:
    """Tells which generators have been drawn from."""

    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators, self._states = dict(generators), get_states(generators)

    def add(self, generators: dict[str, Any]) -> None:
        self._generators |= generators
        self._states |= get_states(generators)

    def since(self) -> dict[str, int]:
        """The generators that moved since the last call, each with the fingerprint of its new state."""
        before, self._states = self._states, get_states(self._generators)
        return {name: text_fingerprint(state) for name, state in self._states.items() if state != before[name]}


def _contents(summary: Summary) -> dict[Any, int | None]:
    return {field.path: field.fingerprint for field in summary.fields}


def _fingerprints(value: Any) -> Summary:
    return summarise(value, _NoStatistics())


class _NoStatistics(dict[Any, Any]):
    """A memo that claims to know every array, so that only fingerprints are computed."""

    def get(self, key: object, default: object = None) -> Any:
        return Statistics(None, None, None, None, 0, 0, 0)


def was_written(value: Any, before: Summary | None) -> bool:
    """Whether a value has changed since its summary was taken."""
    return before is not None and _contents(_fingerprints(value)) != _contents(before)


class StoredRows:
    """Compares what a dataset stores for each sample, before and after the batch is made."""

    def __init__(self) -> None:
        self._watched: list[tuple[int, Any, Any, Summary]] = []

    def watch(self, sample: int, dataset: Any, index: int) -> None:
        for holder, key in places_of_row(dataset, index, 4):
            before = _fingerprints(holder[key])
            # An empty slot of a cache, or a counter of visits, is there to be written.
            if any(field.size > 1 for field in before.fields) and not _is_blank(holder[key]):
                self._watched.append((sample, holder, key, before))

    def rewritten(self) -> tuple[int, ...]:
        changed = []
        for sample, holder, key, before in self._watched:
            try:
                now = _contents(_fingerprints(holder[key]))
            except LookupError:
                continue  # a cache has dropped it
            if any(now.get(field.path) != field.fingerprint for field in before.fields if field.type != "None"):
                changed.append(sample)
        return tuple(dict.fromkeys(changed))


def _is_blank(row: Any) -> bool:
    """Whether an array holds one number throughout, as a cache does that was allocated and not yet filled."""
    if not (isinstance(row, np.ndarray) or (is_tensor(row) and row.is_cpu)):
        return False
    with ignoring():  # not every array has numbers that can be read
        numbers = numbers_of(row)
        # Most rows fail on their first few numbers.
        return all(len(np.unique(part)) == 1 for part in (numbers.flat[:64], numbers))
    return False


def places_of_row(dataset: Any, index: int, depth: int) -> Iterator[tuple[Any, Any]]:
    """Each container and key under which a dataset, or one that it wraps, seems to store this sample."""
    size = len(dataset)
    for item in attributes_of(dataset).values():
        if type(item) is dict and index in item:
            yield item, index
            continue
        columns = item.values() if type(item) is dict else item if type(item) in (tuple, list) else ()
        for holder in (item, *(columns if len(columns) <= 8 else ())):
            is_array = (isinstance(holder, np.ndarray) or is_tensor(holder)) and holder.ndim > 0
            if (is_array or (holder is item and type(holder) in (list, tuple))) and len(holder) == size:
                yield holder, index
    for _, inner in inner_datasets(dataset) if depth else ():
        if hasattr(inner, "__len__") and len(inner) == size:
            yield from places_of_row(*locate(inner, index)[1:], depth - 1)
