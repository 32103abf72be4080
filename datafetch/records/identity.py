"""Tell samples apart by their content and their files, also after their records have been dropped."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable
from typing import Any

from datafetch.pickling import stored
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.fields.roles import is_bookkeeping
from datafetch.values.statistics import text_fingerprint
from datafetch.values.summary import Field

# The content or name of a sample that has none.
UNKNOWN = 0
# The contents of samples whose arrays are all constant lie below this. Other fingerprints all but never do.
_PLAIN = 1 << 40


def identifying_fields(outputs: Iterable[Entry]) -> list[Field]:
    """The fields that say which sample it is, from the earliest stage output that holds more than a label."""
    for entry in outputs:
        telling = [field for field in entry.fields if _is_telling(field)]
        # Not the label, so that a sample is the same under two labels; every text, since one may be a fixed prompt.
        if chosen := [field for field in telling if not is_bookkeeping(field.path, field.size > 1)] or telling:
            return chosen
    return []


def _is_telling(field: Field) -> bool:
    is_text = field.text is not None and field.type != "None"
    return field.fingerprint is not None and (is_text or (field.size > 1 and field.min != field.max))


def content_of(outputs: Iterable[Entry]) -> int:
    """A fingerprint of a sample, from its stages' outputs."""
    outputs = [entry for entry in outputs if entry.summary]
    if fields := identifying_fields(outputs):
        return text_fingerprint(repr([field.fingerprint for field in fields])) or 1
    last = outputs[-1].summary.fields if outputs and outputs[-1].summary else ()
    fingerprints = [field.fingerprint for field in last]
    if not last or None in fingerprints:
        return UNKNOWN
    content = text_fingerprint(repr(fingerprints))
    return content if all(field.size == 1 for field in last) else content % _PLAIN or 1


def is_plain(contents: Any) -> Any:
    """Whether a content, or each in an array of them, is that of constant arrays, as a blank image's is."""
    return contents < _PLAIN


def _name_of(source: str | None) -> int:
    """A fingerprint of a sample's source. Its lowest bit says whether that is an absolute path."""
    return text_fingerprint(source) & ~1 | os.path.isabs(source) if source else UNKNOWN


def is_file(names: Any) -> Any:
    """Whether a name in the ledger, or each in an array of them, is that of a file wherever it is read from."""
    return names % 2 == 1


@stored
class Ledger(dict[tuple[str, int | None, int, int, int | None], tuple["array[int]", ...]]):
    """The index, content and name of each sample, in 24 bytes. The keys are split, loader, epoch, rank and worker."""

    def add(self, log: BatchLog) -> None:
        if log.follows or log.origin.sanity:
            return
        outputs: dict[int, list[Entry]] = {}
        for entry in log.entries:
            if entry.op is None and entry.sample is not None:
                outputs.setdefault(entry.sample, []).append(entry)
        indices, contents, names = [], [], []
        for sample, entries in outputs.items():
            index, source = (log.indices[sample], log.sources[sample]) if sample < len(log.indices) else (None, None)
            strided = log.fingerprints[sample] if sample < len(log.fingerprints) else None
            fields = [field for entry in entries for field in entry.fields]
            if any((field.note or "").startswith("not read") for field in fields):
                strided = None  # lazy values all have the same one
            is_measured = any(field.fingerprint is not None for field in fields)
            indices.append(index if type(index) is int and abs(index) < 2**63 else -1)
            contents.append(content_of(entries) if is_measured else strided or UNKNOWN)
            names.append(_name_of(source))
        origin = log.origin
        self.extend((origin.split, origin.loader, origin.epoch, origin.rank, log.worker), indices, contents, names)

    def extend(self, key: Any, indices: Iterable[int], contents: Iterable[int], names: Iterable[int] = ()) -> None:
        """Add samples. Those from a file of format 1 have no `names`."""
        columns = self.setdefault(key, (array("q"), array("Q"), array("Q")))
        for column, more in zip(columns, (indices, contents, names), strict=True):
            column.extend(more)
        columns[2].extend([UNKNOWN] * (len(columns[0]) - len(columns[2])))
