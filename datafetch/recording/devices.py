"""Time ops on a device with CUDA events, and wait for a device only as far as that is safe."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from datafetch.interrupts import faults
from datafetch.records.log import BatchLog
from datafetch.values.arrays import is_tensor
from datafetch.values.walk import leaves

# At the end of a run, a device gets so long to finish the work that is queued.
_LAST_WAIT = 10.0  # seconds
HOST_TIMED = (
    "On-device ops were timed on the host, which sees only how long they take to launch. "
    "Only CUDA devices are timed with events."
)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing is computed then, and asking about an event ruins the capture."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def last_deadline() -> float:
    """Until when to wait for a device as a run ends. After an exception it may have failed or hung, so not at all."""
    return time.monotonic() + (0.0 if sys.exception() else _LAST_WAIT)


def has_passed(event: Any, deadline: float = 0.0) -> bool:
    """Whether the device has passed an event, by a time of the monotonic clock. `synchronize` might never return."""
    try:
        while not (is_done := bool(event.query())) and time.monotonic() < deadline:
            time.sleep(0.0002)
    except faults(RuntimeError):  # the device has failed, which the run learns by itself
        return False
    return is_done


class DeviceClock:
    """Records CUDA events, and fills in a log's times once the device has passed them."""

    def __init__(self) -> None:
        self._pending: deque[tuple[dict[int, float], int, Any, Any]] = deque()

    def marker(self, batch: Any) -> Callable[[], Any] | None:
        """A function that records an event on the batch's stream, if it is on a CUDA device."""
        if not torch.cuda.is_initialized() or is_capturing():
            return None
        device = next((leaf.device for _, leaf in leaves(batch) if is_tensor(leaf) and leaf.is_cuda), None)
        if device is None:
            return None
        stream = torch.cuda.current_stream(device)
        return lambda: stream.record_event(torch.cuda.Event(enable_timing=True))

    def read_later(self, log: BatchLog, events: list[tuple[int, Any, Any]], wait: bool) -> None:
        self._pending.extend((log.on_device, *pair) for pair in events if pair[0] < log.size)
        self.read(wait=wait)

    def read(self, *, wait: bool) -> None:
        """Read the events that the device has passed. With `wait`, it gets some time to pass all of them."""
        deadline = last_deadline() if wait else 0.0
        while self._pending and not is_capturing() and has_passed(self._pending[0][3], deadline):
            times, position, start, end = self._pending.popleft()
            times[position] = start.elapsed_time(end) / 1000
