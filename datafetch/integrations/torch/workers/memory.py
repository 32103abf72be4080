"""Follow the memory of a loader's workers through an epoch, and name the likely cause of its growth."""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import IterableDataset

from datafetch.incidents.cgroups import usable_memory
from datafetch.incidents.memory_growth import (
    MIB,
    Growth,
    MemoryHistory,
    MemoryReading,
    container_sizes,
    containers,
    freed_heap,
    memory_of,
    object_bytes,
)
from datafetch.incidents.worker_status import StatusReader
from datafetch.interrupts import faults
from datafetch.values.packages import is_from

# The verdict comes once this part of an epoch has gone by, while the workers can still be asked.
_MOST_OF_AN_EPOCH = 0.75
# It comes at any time once the workers have gained this part of the machine's memory.
_DANGEROUS = 0.25
# Reading a process's memory walks its page tables. That may take this share of the time, and these seconds more.
_READING_SHARE, _READING_CREDIT = 0.01, 2.0
_READINGS_OF_AN_EPOCH = 20
_LARGE = 1000  # items of a container
# Memory is copied by the page, and objects lie between others, so more is copied than they take.
_COPIED_PER_BYTE = 4


class Allowance:
    """The processor time that reading the memory of one loader's workers may take, over all its epochs."""

    def __init__(self) -> None:
        self._paid_at = -math.inf

    @property
    def is_spent(self) -> bool:
        return time.monotonic() < self._paid_at

    def spend(self, seconds: float) -> None:
        earliest = time.monotonic() - _READING_CREDIT / _READING_SHARE
        self._paid_at = max(self._paid_at, earliest) + seconds / _READING_SHARE


class MemoryWatch:
    """The memory of one epoch's workers.

    The watchdog's thread calls `read`. It or a reporting thread calls `verdict`, both under the lock of the
    `LoaderWatch`. The loop's thread asks `is_suspect` without that lock, which only reads the histories.
    """

    def __init__(self, loader: Any, allowance: Allowance) -> None:
        self._allowance = allowance
        self._length, self._batches = _length_of(loader), 0
        stride = max(1, (self._length or 0) // _READINGS_OF_AN_EPOCH)
        self._histories: dict[int, MemoryHistory] = defaultdict(functools.partial(MemoryHistory, stride))
        self._is_done = self.has_died = False
        self._freed: int | None = None  # of this process's heap, as the workers began

    def read(self, workers: Sequence[BaseProcess], batches: int) -> bool:
        """Take the readings that are due, and say whether it is time for the verdict."""
        began, has_read, self._batches = time.thread_time(), False, batches
        if self._is_done or self._allowance.is_spent:
            return False
        if workers and self._freed is None:
            self._freed = freed_heap()
        for number, worker in enumerate(workers):
            if self._histories[number].is_due(batches) and (memory := memory_of(worker.pid or 0)):
                self._histories[number].add(MemoryReading(batches, time.monotonic(), *memory))
                has_read = True
        self._allowance.spend(time.thread_time() - began)
        size = sum(growth.size for growth in self._growths().values()) if has_read else 0
        return size > 0 and (self._has_seen(_MOST_OF_AN_EPOCH) or size >= _DANGEROUS * usable_memory())

    @property
    def is_suspect(self) -> bool:
        """Whether there is a verdict to give, if the epoch ends here."""
        has_seen_enough = self.has_died or self._length is None or self._has_seen(0.5)
        return has_seen_enough and not self._is_done and bool(self._growths())

    def verdict(self, dataset: Any, reader: Callable[[int], StatusReader]) -> tuple[str, str, str] | None:
        """What was seen, what to do, and the kind of cause: "copied" or "kept"."""
        growths, self._is_done = self._growths(), True
        if not growths:
            return None
        number, growth = max(growths.items(), key=lambda pair: pair[1].size)
        if growth.is_copied and self._may_be_reuse(growth, dataset):
            return None
        size = growth.size / MIB
        seen = (
            f"The private memory of worker {number} grew by {size:,.0f} MiB in {growth.batches:,} batches, at "
            f"{size / growth.seconds * 60:,.0f} MiB a minute, and has not levelled off"
        )
        seen += f". {len(growths)} workers grow like that" if len(growths) > 1 else ""
        before = container_sizes(dataset)
        if growth.is_copied:
            name = max(before, key=lambda one: before[one], default="")
            which = f", such as {name} with its {before[name]:,} items" if before.get(name, 0) >= _LARGE else ""
            advice = (
                f"Each forked worker is copying Python objects that it only reads{which}, since reading one writes to "
                "its reference count. Keep them in a NumPy array, a tensor or an Arrow table."
            )
            return seen, advice, "copied"
        answer = reader(number).ask()
        gains = {name: size - before.get(name, 0) for name, size in (answer.sizes if answer else {}).items()}
        name = max(gains, key=lambda one: gains[one], default="")
        which = f": {name} has gained {gains[name]:,} items" if gains.get(name, 0) > 0 else ", in a cache or by a leak"
        return seen, f"The worker keeps what it loads{which}. Bound the cache, or release what is opened.", "kept"

    def _may_be_reuse(self, growth: Growth, dataset: Any) -> bool:
        """Pages are also copied as parent or worker reuses the heap that was free at the fork, which soon ends."""
        if growth.size > (self._freed or 0):
            return False
        return growth.size > _COPIED_PER_BYTE * sum(object_bytes(item) for _, item in containers(dataset))

    def _has_seen(self, share: float) -> bool:
        return self._length is not None and self._batches >= share * self._length

    def _growths(self) -> dict[int, Growth]:
        return {number: growth for number, one in list(self._histories.items()) if (growth := one.growth())}


def _length_of(loader: Any) -> int | None:
    """The batches in an epoch of a loader with workers, if torch's own samplers can tell without the user's code."""
    if not getattr(loader, "num_workers", 0) or isinstance(getattr(loader, "dataset", None), IterableDataset):
        return None
    # The length of a sampler that packs or buckets may draw random numbers, or take a whole pass.
    samplers = [
        sampler for name in ("sampler", "batch_sampler") if (sampler := getattr(loader, name, None)) is not None
    ]
    try:
        is_plain = all(is_from(type(one), "torch", "accelerate") for one in samplers)
        inner = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        return len(loader) if is_plain and (inner is None or is_from(type(inner), "torch")) else None
    except faults():
        return None
