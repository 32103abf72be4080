"""Tell a fault of our own from an exception that the program's signal handler raised in the middle of our work.

Python runs a handler between any two instructions of the main thread. A timeout or a notice of preemption may so
surface anywhere in our code, and must get through to the program. Code that runs beside the user's therefore writes
`except faults():` and `with ignoring():`, and never swallows `Exception` itself.
"""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from itertools import pairwise
from types import FrameType
from typing import Any

from datafetch.frames import local_values

_MOST_WRAPPERS = 8


def faults(*kinds: type[Exception]) -> tuple[type[Exception], ...]:
    """For an `except` clause: these classes or `Exception`, but none if a signal handler raised the exception."""
    return () if signal_behind(sys.exception()) else kinds or (Exception,)


class ignoring:
    """As `contextlib.suppress`, for `faults(*kinds)`."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds or (Exception,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not signal_behind(error)


def signal_behind(error: BaseException | None) -> int | None:
    """The number of the signal whose handler raised this, if one did."""
    if error is None or threading.current_thread() is not threading.main_thread():
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in pairwise(frames):
        if (number := _handled_by(frame, interrupted)) is not None:
            return number
    return None


def is_from_outside(error: BaseException) -> bool:
    """Whether this is a handler's answer to a signal such as SIGTERM, for which the sample in hand is not to blame.

    An alarm may be a timeout for that very sample.
    """
    return signal_behind(error) not in (None, getattr(signal, "SIGALRM", None))


def _handled_by(frame: FrameType, caller: FrameType) -> int | None:
    """A handler is known by its arguments, a number and the frame that it interrupted, or else by being installed."""
    if str(frame.f_globals.get("__name__")).startswith("datafetch."):
        return None
    values = list(local_values(frame).values())
    values += [item for value in values if type(value) is tuple for item in value[-2:]]
    for before, value in pairwise(values):
        if value is caller and type(before) is int:
            return before
    return next(
        (number for number in range(1, signal.NSIG) if _code_of(signal.getsignal(number)) is frame.f_code), None
    )


def _code_of(handler: Any) -> object:
    """The code that calling a function, a method, a partial or an object runs."""
    for _ in range(_MOST_WRAPPERS):
        if not callable(handler) or hasattr(handler, "__code__"):
            break
        handler = getattr(handler, "func", None) or type(handler).__call__
    return getattr(handler, "__code__", None)
