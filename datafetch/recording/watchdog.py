"""The thread that looks after a process's loaders, so that the loop itself pays nothing for being watched."""

from __future__ import annotations

import os
import threading
import time
import weakref
from typing import Protocol

from datafetch.recording.gil_alarm import GilAlarm

TICK = 0.25  # seconds


class Watch(Protocol):
    """Looks after one iteration of a loader. Neither method raises."""

    def look(self, alarm: GilAlarm) -> bool:
        """Report whatever has gone wrong since the last tick, and say whether anyone is still listening."""

    def settle(self) -> None:
        """Report now what cannot wait for the next tick, as the recording is about to end."""


class _Watchdog:
    """Its thread runs only while some watch has a listener."""

    def __init__(self) -> None:
        self.watches: list[weakref.ref[Watch]] = []
        self.lock = threading.RLock()
        self._is_running = self._is_wanted = False

    def alive(self) -> list[Watch]:
        return [watch for ref in self.watches if (watch := ref()) is not None]

    def wake(self) -> None:
        with self.lock:
            self._is_wanted = True
            if self.alive() and not self._is_running:
                threading.Thread(target=self._run, name="datafetch-watchdog", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        with GilAlarm() as alarm:
            while self._tick(alarm):
                pass

    def _tick(self, alarm: GilAlarm) -> bool:
        self._is_wanted = False
        time.sleep(TICK)
        alarm.cancel()
        listening = [watch.look(alarm) for watch in self.alive()]
        with self.lock:
            self._is_running = is_needed = any(listening) or self._is_wanted
        return is_needed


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
