"""Call a file system that may never answer."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from datafetch.interrupts import faults

T = TypeVar("T")


def called_within(seconds: float, function: Callable[[], T]) -> Future[T]:
    """Call a function in a thread, and return once it has ended or the time is up.

    A call to a file server that is down cannot be interrupted, so the thread is left behind, and delays no exit.
    """
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=call, name="datafetch-file", daemon=True).start()
    except faults(RuntimeError):  # the process may have no more threads, or is ending
        call()
    wait([future], seconds)
    return future
