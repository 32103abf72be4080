"""The thread that looks after a process's loaders, so that the loop itself pays nothing for being watched."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from typing import Protocol

from datafetch.incidents.gil_alarm import GilAlarm
from datafetch.recording.clocks import RunningClock
from datafetch.records.alerts import announce

TICK = 0.25  # seconds


class Watch(Protocol):
    """Looks after one iteration of a loader. No method raises."""

    @property
    def patience(self) -> float:
        """The seconds for which native code may hold this process's GIL before the stacks are printed."""

    def look(self, passed: float) -> bool:
        """Report whatever has gone wrong in the seconds since the last tick, and say whether anyone is still listening.

        Time for which the whole process was suspended has not `passed`.
        """

    def settle(self) -> None:
        """Report now what cannot wait for the next tick, as the recording is about to end."""


class _Watchdog:
    """Its thread runs only while some watch has a listener, and calls `look` on each watch at every tick.

    Any thread may add a watch or `wake` it. `lock` guards the list of watches, and the start and end of the thread.
    """

    def __init__(self) -> None:
        self.watches: list[weakref.ref[Watch]] = []
        self.lock = threading.RLock()
        self._alarm: GilAlarm | None = None  # while the thread runs
        self._is_wanted = False

    def alive(self) -> list[Watch]:
        return [watch for ref in self.watches if (watch := ref()) is not None]

    def wake(self) -> None:
        with self.lock:
            self._is_wanted = True
            if self.alive() and self._alarm is None:
                thread = threading.Thread(target=self._run, name="datafetch-watchdog", daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the process may have no more threads, or is ending
                    return
                self._alarm = GilAlarm(thread)
            # Now, since the very first sample may take the GIL for good.
            self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.set(min((watch.patience for watch in self.alive()), default=math.inf) + TICK)

    def _run(self) -> None:
        self._clock = RunningClock()
        while self._tick():
            pass

    def _tick(self) -> bool:
        self._is_wanted = False
        time.sleep(TICK)
        passed, suspended = self._clock.lap(TICK)
        with self.lock:
            if suspended > TICK and self._alarm is not None and self._alarm.has_rung():
                announce("resumed", f"The job was suspended for {suspended:.0f} s. Ignore the stacks above.")
            self._set_alarm()
        listening = [watch.look(passed) for watch in self.alive()]
        with self.lock:
            if self._alarm is not None and not (any(listening) or self._is_wanted):
                self._alarm.close()
                self._alarm = None
            return self._alarm is not None


# By process, since a forked one has neither its parent's thread nor its loaders.
_watchdogs: dict[int, _Watchdog] = {}


def _ours() -> _Watchdog:
    return _watchdogs.setdefault(os.getpid(), _Watchdog())


def add(watch: Watch) -> None:
    """Look after a watch for as long as it lives."""
    dog = _ours()
    with dog.lock:
        dog.watches = [weakref.ref(one) for one in (*dog.alive(), watch)]


def wake() -> None:
    """Start the thread, as a watch may have gained a listener."""
    _ours().wake()


def settle() -> None:
    for watch in _ours().alive():
        watch.settle()
