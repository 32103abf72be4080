"""Tell a worker whose private memory keeps growing from one that has merely filled a cache. It needs Linux."""

from __future__ import annotations

import ctypes
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datafetch.ops.datasets import datasets_in
from datafetch.values.reach import attributes_of

MIB = 1 << 20
# Less than this in an epoch is within what allocators and prefetched batches do.
_LEAST_GROWTH = 48 * MIB
# Imports, first calls and small caches take memory in this first part of the batches.
_WARM_UP = 0.1
# The rest is cut into thirds, and each must have this share of the growth. A cache that is full early fails the last.
_LEAST_SHARE = 0.12
_FEWEST_READINGS, _MOST_READINGS = 5, 64
_NOISE = MIB // 2
_MOST_DATASETS = 64
_ITEMS_SIZED, _OTHER_OBJECT = 4, 200  # of each container; bytes


class MemoryReading(NamedTuple):
    """A process's memory in bytes, once its loader had delivered so many batches."""

    batches: int
    time: float
    private: int  # what it alone holds, without pages of files and of shared memory
    allocated: int  # that, and the pages that it still shares with its parent


class Growth(NamedTuple):
    size: int
    batches: int
    seconds: float
    is_copied: bool  # whether it came from writing to the parent's pages, and not from allocating


def memory_of(process: int) -> tuple[int, int] | None:
    """The `private` and `allocated` bytes of a process, where the system tells."""
    try:
        text = Path(f"/proc/{process}/smaps_rollup").read_text()
    except OSError:
        return None
    sizes = {name: int(size) * 1024 for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
    if "Anonymous" not in sizes:
        return None
    # The pages of a mapped file count as dirty until they are on disk. Before Linux 6.0, only their bound is known.
    mapped = sizes.get("Pss_Dirty", sizes["Pss"]) - sizes.get("Pss_Anon", sizes["Pss"])
    return sizes["Private_Dirty"] - mapped, sizes["Anonymous"]


class _MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def freed_heap() -> int:
    """The bytes that this process has freed and malloc still holds. 0 without glibc 2.33, which tells."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo2 is None:
        return 0
    mallinfo2.restype = _MallocInfo
    return int(mallinfo2().free)


class MemoryHistory:
    """A bounded number of one worker's readings in an epoch. They are taken less and less often while nothing grows."""

    def __init__(self, stride: int = 1) -> None:
        self._readings: list[MemoryReading] = []
        self._stride = stride  # the fewest batches from one reading to the next
        self._due = stride

    def is_due(self, batches: int) -> bool:
        return batches >= self._due

    def add(self, reading: MemoryReading) -> None:
        readings = self._readings
        is_level = bool(readings) and reading.private < max(one.private for one in readings) + _NOISE
        wait = 2 * (reading.batches - readings[-1].batches) if is_level else 0
        self._due = reading.batches + max(self._stride, wait)
        readings.append(reading)
        if len(readings) > _MOST_READINGS:
            del readings[1::2]
            self._stride = (readings[-1].batches - readings[0].batches) // len(readings)

    def growth(self) -> Growth | None:
        """The growth so far, if it is large and has not levelled off."""
        readings = [one for one in self._readings if one.batches >= _WARM_UP * self._readings[-1].batches]
        if len(readings) < _FEWEST_READINGS:
            return None
        # The lowest from each point on, so that what a large sample took and gave back does not count.
        floor = [min(one.private for one in readings[at:]) for at in range(len(readings) - 1)]
        batches = [one.batches for one in readings[:-1]]
        size, parts = floor[-1] - floor[0], np.diff(np.interp(np.linspace(batches[0], batches[-1], 4), batches, floor))
        # Memory that has just been found level is not read again for a while, so the last reading has a say too.
        is_rising = readings[-1].private >= readings[-3].private + _NOISE
        if size < _LEAST_GROWTH or min(parts) < _LEAST_SHARE * size or not is_rising:
            return None
        first, last = readings[0], readings[-2]
        is_copied = last.allocated - first.allocated < size / 2
        return Growth(size, last.batches - first.batches, last.time - first.time, is_copied)


def _builtin_base(obj: object) -> Any:
    """The built-in container that an object is. Its methods run none of a subclass's code."""
    return next((kind for kind in (list, tuple, set, dict) if issubclass(type(obj), kind)), None)


def containers(dataset: Any) -> list[tuple[str, Any]]:
    """The containers that a dataset holds, or one that it wraps, each with its name."""
    held = ((one, pair) for one in datasets_in(dataset, _MOST_DATASETS) for pair in list(attributes_of(one).items()))
    return [(f"{type(one).__name__}.{name}", item) for one, (name, item) in held if _builtin_base(item)]


def container_sizes(dataset: Any) -> dict[str, int]:
    return {name: _builtin_base(item).__len__(item) for name, item in containers(dataset)}


def object_bytes(obj: object, depth: int = 6) -> int:
    """Roughly what the Python objects in nested containers take, from a few items of each."""
    if (kind := _builtin_base(obj)) is None:
        # An array's numbers are not written to when it is read, and other objects' sizes are their own code.
        return sys.getsizeof(obj) if type(obj) in (str, bytes, int, float) else _OTHER_OBJECT
    items = list(islice(getattr(kind, "values", kind.__iter__)(obj), _ITEMS_SIZED if depth else 0))
    inner = sum(object_bytes(item, depth - 1) for item in items) * kind.__len__(obj) // max(1, len(items))
    return int(kind.__sizeof__(obj) + inner)
