"""Print the stacks when native code holds the GIL for so long that no Python thread can report a stall."""

from __future__ import annotations

import ctypes
import faulthandler
import math
import signal
import sys
import threading
import time
from typing import Any

# A process ignores this signal by default, so it can do no harm. Windows has none.
STACK_SIGNAL: int = getattr(signal, "SIGURG", 0)
_SIGEV_THREAD_ID = 4
_STDERR = 2


def dump_stacks_on_signal(file: int) -> bool:
    """Have faulthandler answer `STACK_SIGNAL`, unless the program handles that itself."""
    if not STACK_SIGNAL or signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
        return False
    faulthandler.register(STACK_SIGNAL, file, all_threads=True)
    return True


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 16),
    )


class GilAlarm:
    """A timer of the Linux kernel, which rings unless the thread that set it gets to run again and cancels it.

    `faulthandler.dump_traceback_later` would do the same, but a process has only one, which may be the user's. The
    signal goes to the setting thread alone, so it interrupts no system call of the program.
    """

    def __init__(self) -> None:
        self._library: Any = None
        self._timer = ctypes.c_void_p()
        self._seconds = math.inf

    def __enter__(self) -> GilAlarm:
        return self

    def __exit__(self, *_: object) -> None:
        if self._library is not None:
            self._library.timer_delete(self._timer)

    def set(self, seconds: float) -> None:
        """Ring after so many seconds, or sooner if the alarm is already set to."""
        if seconds < self._seconds and (self._library is not None or self._create()):
            self._seconds = seconds
            self._start(math.ceil(min(seconds, 1e9)))

    def cancel(self) -> None:
        if self._seconds < math.inf:
            self._seconds = math.inf
            self._start(0)

    def _create(self) -> bool:
        if sys.platform == "linux" and dump_stacks_on_signal(_STDERR):
            # Its calls keep the GIL, which could otherwise be lost for good just before the timer is set.
            library = ctypes.PyDLL("librt.so.1")
            event = _SignalEvent(None, STACK_SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
            if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)) == 0:
                self._library = library
        return self._library is not None

    def _start(self, seconds: int) -> None:
        self._library.timer_settime(self._timer, 0, (ctypes.c_long * 4)(0, 0, seconds, 0), None)
