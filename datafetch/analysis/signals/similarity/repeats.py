"""Which samples of one epoch come out exactly alike."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.values.fields.roles import is_bookkeeping
from datafetch.values.summary import Field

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
                groups[content].append(Served(sample.index, sample.shown_source, batch.worker, label))


def _content(sample: SampleTrace, label_path: object) -> int | None:
    fields = [
        one for one in sample.fields if one.path != label_path and (one.size > 1 or not is_bookkeeping(one.path, False))
    ]
    if any(field.fingerprint is None for field in fields) or not any(map(_is_detailed, fields)):
        return None
    return hash(tuple(field.fingerprint for field in fields))


def _is_detailed(field: Field) -> bool:
    if field.type == "str":
        return len(field.text or "") >= _LEAST_DETAIL
    return field.size >= _LEAST_DETAIL and bool(field.std) and (field.distinct or _LEAST_DETAIL) > 2
