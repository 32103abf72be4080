"""The messages between the consumer and its workers."""

from __future__ import annotations

import os
import pickle
import shutil
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from datafetch.interrupts import faults
from datafetch.recording.request import RecordRequest
from datafetch.records.alerts import printable
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import BatchLog
from datafetch.values.frozen import Frozen

_PIPE_BYTES = 1 << 15


class RequestedIndices(NamedTuple):
    """A batch's indices, on their way to a worker with the request for that batch."""

    request: RecordRequest
    indices: Any


@dataclass(slots=True)
class Envelope:
    """A batch and its records. They travel together, so that they cannot be paired wrongly."""

    batch: Any
    log: BatchLog | None = None
    error: Any = None  # the exception, or from a worker torch's wrapper of it
    fault: str | None = None  # what went wrong in our own code
    entry: JournalEntry | None = None
    identities: list[int] | None = None  # of a stream's samples, until they are in the entry

    def pin_memory(self) -> Envelope:
        from torch.utils.data._utils.pin_memory import pin_memory

        self.batch = pin_memory(self.batch)
        return self


class _InSharedMemory:
    """Values that become a dict again as they are received, so that they hold no descriptor for long."""

    def __init__(self, values: dict[int, Frozen]) -> None:
        data = np.frombuffer(pickle.dumps(values, protocol=5), np.uint8)
        self.buffer = torch.empty(len(data), dtype=torch.uint8, device="cpu").share_memory_()
        self.buffer.numpy()[:] = data

    def __reduce__(self) -> Any:
        return _received, (self.buffer,)


def _received(buffer: torch.Tensor) -> Any:
    return pickle.loads(buffer.numpy().data)


def for_the_queue(values: dict[int, Frozen]) -> Any:
    """Move large values to shared memory, as a worker that dies in a long message can leave its reader waiting."""
    size = sum(len(frozen.skeleton) + sum(map(len, frozen.buffers)) for frozen in values.values())
    try:
        # Containers often have little shared memory, and the batches need it more than we do.
        if size > _PIPE_BYTES and (not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free > 16 * size):
            return _InSharedMemory(values)
    except faults(OSError, RuntimeError):
        pass
    return values


def failure_note(log: BatchLog) -> str:
    """The note for the exception that ended a batch, which says where it arose."""
    entry, origin = log.entries[log.failures[-1]], log.origin
    where = f"{entry.op.label} in {entry.stage}" if entry.op else entry.stage
    if entry.sample is not None and entry.sample < len(log.indices):
        source = log.source_of(entry.sample)
        what = f"index {log.indices[entry.sample]}" + (f", file {source}" if source else "")
    else:
        shown = ", ".join(map(str, log.indices[:64])) + (", ..." if len(log.indices) > 64 else "")
        what = f"batch {origin.batch}" + (f", indices {shown}" if shown else "")
    return printable(f"datafetch: raised by {where}: split {origin.split}, {what}")
