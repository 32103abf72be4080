"""Tell a stream that holds its samples back after their ops, as a shuffle buffer does."""

from __future__ import annotations

from datafetch.records.log import BatchLog
from datafetch.records.stages import LOAD

NOTE = (
    "A stream gives its samples in another order than its ops made them. A sample's op records are those that ran "
    "while it was pulled, which are another sample's."
)


def is_reordered(log: BatchLog) -> bool:
    """Whether a sample of a batch holds an array that an op made while another sample was pulled."""
    makers: dict[int, set[int | None]] = {}
    for entry in log.entries:
        fields = entry.summary.fields if entry.summary and entry.sample is not None else ()
        for content in (one.fingerprint for one in fields if one.fingerprint is not None and one.std):
            if entry.op:
                makers.setdefault(content, set()).add(entry.sample)
            elif entry.sample not in makers.get(content, {entry.sample}) and entry.stage != LOAD:
                return True
    return False
