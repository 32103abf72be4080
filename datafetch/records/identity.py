"""Tell samples apart by their content and their files, also after their records have been dropped."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from datafetch.pickling import stored
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.fields.roles import is_bookkeeping
from datafetch.values.statistics import text_fingerprint
from datafetch.values.summary import Field
from datafetch.values.walk import Path

# The content or name of a sample that has none.
UNKNOWN = 0
# The contents of samples whose arrays are all constant lie below this. Other fingerprints all but never do.
_PLAIN = 1 << 40


# What a field says of which sample it is: nothing, as a single number or a constant array, or else a little or much.
# A label or an id says little, so that a sample is the same under two labels. All texts count, as one may be a prompt.
SINGLE, CONSTANT, BOOKKEEPING, TELLING = range(4)
# The rank and the fingerprint of each field of one value.
Parts = Sequence[tuple[int, int | None]]
_rank = itemgetter(0)


def rank_of(path: Path, size: int, *, is_text: bool, varies: bool) -> int:
    if is_text or (size > 1 and varies):
        return BOOKKEEPING if is_bookkeeping(path, size > 1) else TELLING
    return SINGLE if size == 1 else CONSTANT


def rank_of_field(field: Field) -> int:
    is_known = field.fingerprint is not None
    is_text = is_known and field.text is not None and field.type != "None"
    return rank_of(field.path, field.size, is_text=is_text, varies=is_known and field.min != field.max)


def identifying_fields(outputs: Iterable[Entry]) -> list[Field]:
    """The fields that say which sample it is, from the earliest stage output that holds more than a label."""
    for entry in outputs:
        if (best := max(map(rank_of_field, entry.fields), default=SINGLE)) >= BOOKKEEPING:
            return [field for field in entry.fields if rank_of_field(field) == best]
    return []


def content_of(outputs: Iterable[Entry]) -> int:
    """A fingerprint of a sample, from its stages' outputs."""
    return content_from([(rank_of_field(one), one.fingerprint) for one in entry.fields] for entry in outputs)


def content_from(stages: Iterable[Parts]) -> int:
    """The same, from the parts of each output."""
    last: Parts = ()
    for parts in filter(None, stages):
        last, best = parts, max(parts, key=_rank)[0]
        if best >= BOOKKEEPING:
            return text_fingerprint(repr([one for rank, one in parts if rank == best])) or 1
    fingerprints = [one for _, one in last]
    if not last or None in fingerprints:
        return UNKNOWN
    content = text_fingerprint(repr(fingerprints))
    return content if best == SINGLE else content % _PLAIN or 1


def numbered(indices: Iterable[Any]) -> list[int]:
    """Indices as the ledger and the sketches hold them, with -1 for one that is no number."""
    return [index if type(index) is int and abs(index) < 2**63 else -1 for index in indices]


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
        origin = log.origin
        key = origin.split, origin.loader, origin.epoch, origin.rank, log.worker
        if log.screen is not None:
            rows = log.screen.finished
            names = [_name_of(log.sources[row]) for row in rows] if any(log.sources) else []
            self.extend(key, numbered(log.indices[row] for row in rows), log.screen.contents, names)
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
            indices.append(index)
            contents.append(content_of(entries) if is_measured else strided or UNKNOWN)
            names.append(_name_of(source))
        self.extend(key, numbered(indices), contents, names)

    def extend(self, key: Any, indices: Iterable[int], contents: Iterable[int], names: Iterable[int] = ()) -> None:
        """Add samples. Those from a file of format 1 have no `names`."""
        columns = self.setdefault(key, (array("q"), array("Q"), array("Q")))
        for column, more in zip(columns, (indices, contents, names), strict=True):
            column.extend(more)
        columns[2].extend([UNKNOWN] * (len(columns[0]) - len(columns[2])))
