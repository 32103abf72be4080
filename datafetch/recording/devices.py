"""Wait for a device only as far as that is safe."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch

from datafetch.interrupts import faults

# At the end of a run, a device gets so long to finish the work that is queued.
_LAST_WAIT = 10.0  # seconds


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
