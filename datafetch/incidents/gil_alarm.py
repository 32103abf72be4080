"""Print the stacks when native code holds the GIL for so long that no Python thread can report a stall."""

from __future__ import annotations

import ctypes
import math
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from datafetch import patches

# A process ignores this signal by default, so it can do no harm. Windows has none.
STACK_SIGNAL: int = getattr(signal, "SIGURG", 0)
_SIGEV_THREAD_ID = 4
_STDERR = 2
_LONGEST = 1e9  # seconds


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 16),
    )


class GilAlarm:
    """A timer of the Linux kernel, which rings unless a Python thread gets to run again and sets it anew.

    `faulthandler.dump_traceback_later` would do the same, but a process has only one, which may be the user's. The
    signal goes to `thread` alone, which is one of ours, so it interrupts no system call of the program.

    The watchdog's thread calls its methods, and a thread that wakes the watchdog calls `set`, all under its lock.
    """

    def __init__(self, thread: threading.Thread) -> None:
        self._thread, self._timer = thread, ctypes.c_void_p()
        self._library: Any = None
        self._due = math.inf

    def set(self, seconds: float) -> None:
        """Ring after so many seconds, or never if they are infinite."""
        if self._library is not None or (seconds < math.inf and self._create()):
            whole = math.ceil(min(seconds, _LONGEST)) if seconds < math.inf else 0
            self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, whole, 0), None)
            self._due = time.monotonic() + (whole or math.inf)

    def has_rung(self) -> bool:
        """Whether the time has run out since it was last set. It also runs while the process is suspended."""
        return time.monotonic() >= self._due

    def close(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            library.timer_delete(self._timer)

    def _create(self) -> bool:
        with suppress(OSError):  # the library or stderr may be missing
            if sys.platform == "linux" and patches.dump_stacks_on_signal(STACK_SIGNAL, _STDERR):
                # Its calls keep the GIL, which could otherwise be lost for good just before the timer is set.
                library = ctypes.PyDLL("librt.so.1")
                event = _SignalEvent(None, STACK_SIGNAL, _SIGEV_THREAD_ID, self._thread.native_id)
                if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)) == 0:
                    self._library = library
        return self._library is not None
