"""Which samples of one epoch come out exactly alike."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.records.screen import Screen
from datafetch.records.sketches import LAYOUTS, NO_LABEL, Sketches
from datafetch.values.fields.roles import is_bookkeeping, is_planar
from datafetch.values.statistics import text_fingerprint
from datafetch.values.summary import Field
from datafetch.values.walk import Path

_MOST_REMEMBERED = 200_000
# Fewer numbers or letters than this may be equal by chance, as the rows of a table of categories are.
_LEAST_DETAIL = 16


class Served(NamedTuple):
    """One sample as it was served."""

    index: Any
    source: str | None
    worker: int | None
    label: object


class Repeats:
    """The samples of each loader and rank, by all of their content but the class and the bookkeeping."""

    def __init__(self) -> None:
        self.groups: dict[tuple[LoaderKey, int], dict[int, list[Served]]] = defaultdict(lambda: defaultdict(list))

    def see(self, batch: BatchTrace) -> None:
        groups = self.groups[batch.loader, batch.origin.rank]
        if len(groups) >= _MOST_REMEMBERED or batch.origin.sanity:
            return
        label_path = batch.finished[0].reading.class_label if batch.finished else None
        for sample in batch.samples:
            if (content := _content(sample, label_path)) is not None:
                label = next((field.fingerprint for field in sample.fields if field.path == label_path), None)
                groups[content].append(Served(sample.index, sample.shown_source, batch.worker, _short(label)))

    def add_screened(self, sketches: Sketches) -> None:
        """Take in the samples that a scan only screened. They cost memory, so that is skipped if none is a repeat."""
        for (split, number, rank, kind), data in sketches.items():
            if kind == "served":
                served, groups = np.frombuffer(data, LAYOUTS[kind]), self.groups[(split, number), rank]
                distinct = np.unique(np.concatenate([served["hash"], np.fromiter(groups, np.uint64)]))
                for index, _, label, content, worker in (
                    served.tolist() if len(distinct) < len(served) + len(groups) else ()
                ):
                    groups[content].append(Served(index, None, None if worker < 0 else worker, label))


def served_by(screen: Screen, size: int, label_path: Path | None) -> dict[str, np.ndarray]:
    """The columns of the "served" sketches of a screened batch of `size` samples."""
    hashes, labels = np.zeros(size, np.uint64), np.full(size, NO_LABEL)
    is_detailed, is_known = np.zeros(size, bool), np.ones(size, bool)
    for column in screen.columns:
        rows, numbers = list(column.rows), math.prod(column.shape)
        fingerprints = np.array([one or 0 for one in column.fingerprints], np.uint64)
        if column.path == label_path:
            labels[rows] = fingerprints >> np.uint64(33)
        elif _counts(column.path, numbers):
            hashes[rows] += fingerprints * np.uint64(_weight(column.path))
            is_known[rows] &= None not in column.fingerprints
            if column.texts:
                is_detailed[rows] |= [len(text or "") >= _LEAST_DETAIL for text in column.texts]
            elif numbers >= _LEAST_DETAIL and column.lows:
                lows, highs = np.array(column.lows), np.array(column.highs)
                # The screen does not count a field's levels, but one from 0 to 1 that is no picture has two.
                is_detailed[rows] |= (lows < highs) & ((lows != 0) | (highs != 1) | is_planar(column.shape))
    return {"is_made": is_detailed & is_known, "hash": hashes, "label": labels}


def _counts(path: Path, size: int) -> bool:
    return size > 1 or not is_bookkeeping(path, False)


def _weight(path: Path) -> int:
    """Each field's fingerprint is multiplied by this, so that their sum does not depend on their order."""
    return text_fingerprint(repr(path)) | 1


def _short(label: int | None) -> int:
    return NO_LABEL if label is None else label >> 33


def _content(sample: SampleTrace, label_path: object) -> int | None:
    fields = [one for one in sample.fields if one.path != label_path and _counts(one.path, one.size)]
    if any(field.fingerprint is None for field in fields) or not any(map(_is_detailed, fields)):
        return None
    return sum((field.fingerprint or 0) * _weight(field.path) for field in fields) % 2**64


def _is_detailed(field: Field) -> bool:
    if field.type == "str":
        return len(field.text or "") >= _LEAST_DETAIL
    return field.size >= _LEAST_DETAIL and bool(field.std) and (field.distinct or _LEAST_DETAIL) > 2
