"""Tell samples apart by their content, and remember that much of those whose records were dropped."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from typing import Any

from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.statistics import text_fingerprint
from datafetch.values.summary import Field

_BOOKKEEPING = re.compile(
    r"meta|label|target|(^|[._])(id|idx|index|name|path|file\w*|split|url|key)(_|$)", re.IGNORECASE
)
UNKNOWN = 0


def content_of(outputs: Iterable[Entry]) -> int:
    """A fingerprint of the earliest state of a sample that says more than a label does."""
    summaries = [entry.summary for entry in outputs if entry.summary]
    for summary in summaries:
        telling = [field for field in summary.fields if _is_telling(field)]
        # Not the label, so that a sample is the same under two labels; every text, since one may be a fixed prompt.
        chosen = [field for field in telling if not _BOOKKEEPING.search(field.name)] or telling
        if chosen:
            return text_fingerprint(repr([field.fingerprint for field in chosen])) or 1
    numbers = [field.fingerprint for field in summaries[-1].fields if field.size == 1] if summaries else []
    is_all = summaries and len(numbers) == len(summaries[-1].fields) and None not in numbers
    return text_fingerprint(repr(numbers)) if is_all else UNKNOWN


def _is_telling(field: Field) -> bool:
    is_text = field.text is not None and field.type != "None"
    return field.fingerprint is not None and (is_text or (field.size > 1 and field.min != field.max))


def outputs_by_sample(log: BatchLog) -> dict[int, list[Entry]]:
    found: dict[int, list[Entry]] = {}
    for entry in log.entries:
        if entry.op is None and entry.sample is not None:
            found.setdefault(entry.sample, []).append(entry)
    return found


class Ledger(dict[tuple[str, int | None, int, int, int | None], tuple["array[int]", "array[int]"]]):
    """Indices and contents by split, loader, epoch, rank and worker: 16 bytes a sample."""

    def add(self, log: BatchLog) -> None:
        if log.follows or log.origin.sanity:
            return
        origin = log.origin
        key = (origin.split, origin.loader, origin.epoch, origin.rank, log.worker)
        indices, contents = self.setdefault(key, (array("q"), array("Q")))
        for sample, outputs in outputs_by_sample(log).items():
            index = log.indices[sample] if sample < len(log.indices) else None
            strided = log.fingerprints[sample] if sample < len(log.fingerprints) else None
            measured = any(
                field.fingerprint is not None for one in outputs if one.summary for field in one.summary.fields
            )
            indices.append(index if type(index) is int and abs(index) < 2**63 else -1)
            contents.append(content_of(outputs) if measured else strided or UNKNOWN)

    def extend(self, key: Any, indices: Iterable[int], contents: Iterable[int]) -> None:
        columns = self.setdefault(key, (array("q"), array("Q")))
        columns[0].extend(indices)
        columns[1].extend(contents)
