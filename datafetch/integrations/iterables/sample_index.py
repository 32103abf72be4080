"""Recognise samples among the rows of a batch that was put together out of our sight."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from datafetch.values.arrays import host_numbers, is_array
from datafetch.values.walk import leaves

_MOST_FIELDS = 3
_NUMBERS_PER_ROW = 256
# Enough for a shuffle buffer of some tens of thousands of samples.
_MOST_KEYS = 1 << 17


class LoadedSample(NamedTuple):
    """One sample, in the batch in which it was loaded."""

    batch: int  # any number that tells such batches apart
    position: int
    identity: tuple[Any, str | None, tuple[str, ...]] | None  # its index, source and files, if they were recorded


class SampleIndex:
    """The samples that were loaded and have not been found in a batch yet, by some of their numbers."""

    def __init__(self) -> None:
        self._rows: OrderedDict[Hashable, list[LoadedSample]] = OrderedDict()

    def add(self, keys: Iterable[Hashable], row: LoadedSample) -> None:
        for key in keys:
            rows = self._rows.setdefault(key, [])
            # Two are enough to know that the key tells nothing.
            if len(rows) < 2 and row not in rows:
                rows.append(row)
        while len(self._rows) > _MOST_KEYS:
            self._rows.popitem(last=False)

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._rows.pop(key, None)

    def take(self, batch: Any) -> list[LoadedSample] | None:
        """The sample in each row of a batch, or `None` unless every row is known for sure."""
        keys = keys_of_rows(batch)
        found = [next((one[0] for key in row if len(one := self._rows.get(key, [])) == 1), None) for row in keys]
        if not found or None in found:
            return None
        self.forget(key for row in keys for key in row if len(self._rows.get(key, ())) == 1)
        return [row for row in found if row]


def keys_of_rows(batch: Any) -> list[tuple[Hashable, ...]]:
    """For each row of a batch, a key for each of a few fields. One number, such as a label, is no key."""
    columns: list[list[Hashable]] = []
    for _, leaf in leaves(batch):
        if isinstance(leaf, list) and leaf and isinstance(leaf[0], str):
            columns.append(list(leaf))
        elif (numbers := _numbers_of(leaf)) is not None and numbers.ndim > 1 and numbers.size > len(numbers):
            columns.append([_key_of(row) for row in numbers])
        if len(columns) == _MOST_FIELDS:
            break
    return list(zip(*(column for column in columns if len(column) == len(columns[0])), strict=True))


def keys_of_sample(sample: Any) -> list[Hashable]:
    """The keys that a sample will have as a row of a batch."""
    keys: list[Hashable] = []
    for _, leaf in leaves(sample):
        if isinstance(leaf, str):
            keys.append(leaf)
        elif (numbers := _numbers_of(leaf)) is not None and numbers.size > 1:
            keys.append(_key_of(numbers))
    return keys[:_MOST_FIELDS]


def lengths_in(batch: Any) -> list[int]:
    """The length of each of a batch's fields, as one of them is the number of its samples."""
    return [
        leaf.shape[0] if is_array(leaf) else len(leaf)
        for _, leaf in leaves(batch)
        if isinstance(leaf, list)
        or (is_array(leaf) and getattr(leaf, "ndim", 0) > 0 and not getattr(leaf, "is_nested", False))
    ]


def _key_of(numbers: np.ndarray[Any, Any]) -> Hashable:
    # An odd stride, so that the numbers do not all come from one column of padding.
    return hash((numbers.size, numbers.flat[:: numbers.size // _NUMBERS_PER_ROW | 1].real.astype("f8").tobytes()))


def _numbers_of(leaf: Any) -> np.ndarray[Any, Any] | None:
    """An array's numbers where they are, unless reading them would make the host wait for a device."""
    return leaf if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" else host_numbers(leaf)
