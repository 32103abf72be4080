"""A batch and its records travel together, so that they cannot be paired wrongly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from datafetch.records.log import BatchLog
from datafetch.tap.order import Order


class Tagged(NamedTuple):
    """A batch's indices, on their way to a worker with an order."""

    order: Order
    indices: Any


class NoBatch:
    """What a tolerant order yields for a batch that failed."""


@dataclass(slots=True)
class Envelope:
    batch: Any
    log: BatchLog | None = None
    error: Any = None  # the exception, or from a worker torch's wrapper of it
    fault: str | None = None  # what went wrong in our own code

    def pin_memory(self) -> Envelope:
        from torch.utils.data._utils.pin_memory import pin_memory

        self.batch = pin_memory(self.batch)
        return self


def failure_note(log: BatchLog) -> str:
    """Where the exception that ended a batch arose."""
    entry, origin = log.entries[log.failures[-1]], log.origin
    where = f"{entry.op.label} in {entry.stage}" if entry.op else entry.stage
    if entry.sample is not None and entry.sample < len(log.indices):
        source = log.sources[entry.sample]
        what = f"index {log.indices[entry.sample]}" + (f", file {source}" if source else "")
    else:
        shown = ", ".join(map(str, log.indices[:64])) + (", ..." if len(log.indices) > 64 else "")
        what = f"batch {origin.batch}" + (f", indices {shown}" if shown else "")
    return f"datafetch: raised by {where}: split {origin.split}, {what}"
