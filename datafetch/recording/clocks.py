"""Clocks that tell time on a core, waiting for one and being suspended from time that merely passes."""

from __future__ import annotations

import os
import sys
from time import perf_counter, process_time
from typing import NamedTuple

from datafetch.interrupts import faults
from datafetch.records.log import Timing


class Clocks(NamedTuple):
    """The readings of three clocks at one moment, in seconds, and how many bytes had been read by then."""

    wall: float
    cpu: float
    queued: float | None
    read: int | None

    @classmethod
    def now(cls, *, counts_bytes: bool = False) -> Clocks:
        return cls(perf_counter(), process_time(), queued_time(), _bytes_read() if counts_bytes else None)

    def timing(self, *, ours: float) -> Timing:
        """Return the timing of a batch that was begun at these readings and is done now."""
        now = self.now(counts_bytes=self.read is not None)
        queued = None if self.queued is None or now.queued is None else now.queued - self.queued
        read = None if self.read is None or now.read is None else now.read - self.read
        return Timing(self.wall, now.wall - self.wall, now.cpu - self.cpu, ours, queued=queued, read=read)


class RunningClock:
    """Times the laps of one thread, without the time for which its process was suspended.

    A thread that is late either was stopped with its process, or waited for the GIL. In the second case it woke up at
    each of the interpreter's switch intervals to ask for the GIL again, and Linux counts those switches.
    """

    def __init__(self) -> None:
        self._time, self._switches = perf_counter(), _switches()

    def lap(self, planned: float) -> tuple[float, float]:
        """The seconds since the last lap in which the process ran, and those in which it did not."""
        began, before = self._time, self._switches
        self._time, self._switches = perf_counter(), _switches()
        # Twice as much, since a busy machine is slow to wake a thread.
        running = min(self._time - began, 2 * (planned + (self._switches - before) * sys.getswitchinterval()))
        return running, self._time - began - running


def _switches() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def queued_time() -> float | None:
    """Return the seconds that this thread has been ready to run without a core, or `None` where that is not known.

    The other clocks cannot tell this from waiting for I/O, which more workers would overlap. Only Linux keeps it.
    """
    figures = _of_thread("schedstat")
    # A kernel that does not collect these statistics reports zeros.
    return int(figures[1]) / 1e9 if figures and int(figures[2]) else None


def _bytes_read() -> int | None:
    figures = _of_thread("io")
    return int(figures[1]) if figures else None


def _of_thread(name: str) -> list[bytes]:
    """The first words of one of Linux's files about this thread, or none."""
    try:
        # A descriptor that was kept open would go on naming this thread in a forked worker.
        descriptor = os.open(f"/proc/thread-self/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 128).split()
        finally:
            os.close(descriptor)
    except faults(OSError):
        return []
