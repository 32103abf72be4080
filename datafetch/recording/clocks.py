"""Time the making of a batch: in all, on a core, and waiting for a free core."""

from __future__ import annotations

import os
from time import perf_counter, process_time
from typing import NamedTuple

from datafetch.records.log import Timing


class Clocks(NamedTuple):
    """The readings of three clocks at one moment, in seconds."""

    wall: float
    cpu: float
    queued: float | None

    @classmethod
    def now(cls) -> Clocks:
        return cls(perf_counter(), process_time(), queued_time())

    def timing(self, *, ours: float) -> Timing:
        """Return the timing of a batch that was begun at these readings and is done now."""
        now = self.now()
        queued = None if self.queued is None or now.queued is None else now.queued - self.queued
        return Timing(self.wall, now.wall - self.wall, now.cpu - self.cpu, ours, queued=queued)


def queued_time() -> float | None:
    """Return the seconds that this thread has been ready to run without a core, or `None` where that is not known.

    The other clocks cannot tell this from waiting for I/O, which more workers would overlap. Only Linux keeps it.
    """
    try:
        # A descriptor that was kept open would go on naming this thread in a forked worker.
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            _, queued, turns = map(int, os.read(descriptor, 128).split())
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    # A kernel that does not collect these statistics reports zeros.
    return queued / 1e9 if turns else None
