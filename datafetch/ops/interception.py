"""Install the swaps that intercept ops for the length of one batch, and take them out again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

from datafetch import patches
from datafetch.ops.active import CallRecorder, active_recorder

T = TypeVar("T")
_NOTE = "Ops were called in another thread while a batch was being made. Those calls are not recorded."


class Swap(Protocol):
    """A reversible change to one of the user's objects, after which its calls reach the active recorder."""

    def can_apply(self) -> bool:
        """Whether the object is as it was found, and so neither swapped already nor replaced by the user."""

    def apply(self) -> None: ...

    def undo(self) -> None:
        """Restore the object. This is safe to call twice, and before `apply`."""


class _Installed:
    """The swaps that are in place in this process.

    Threads share ops, so a swap stays until the last of the recorders that overlap has finished.
    """

    def __init__(self) -> None:
        self.swaps: list[Swap] = []
        self.recorders: set[CallRecorder] = set()
        self.lock = threading.RLock()

    def add(self, swaps: Iterable[Swap]) -> None:
        """Apply swaps, from inside `run_intercepted`."""
        with self.lock:
            for swap in swaps:
                if swap.can_apply():
                    # Listed first, so that Ctrl-C between the two lines leaves nothing unlisted.
                    self.swaps.append(swap)
                    swap.apply()

    def release(self, recorder: CallRecorder) -> None:
        with self.lock:
            self.recorders.discard(recorder)
            while self.swaps and not self.recorders:
                self.swaps[-1].undo()
                self.swaps.pop()

    def after_fork(self) -> None:
        """The threads that were recording do not exist in the child."""
        self.lock = threading.RLock()
        self.recorders &= {active_recorder.get()}


installed = _Installed()
patches.after_fork(installed.after_fork)


def run_intercepted(recorder: CallRecorder, swaps: Iterable[Swap], function: Callable[..., T], *args: Any) -> T:
    """Call `function` with the swaps in place and `recorder` active. Then undo them."""
    outer = active_recorder.get()
    try:
        active_recorder.set(recorder)
        installed.recorders.add(recorder)
        installed.add(swaps)
        return function(*args)
    finally:
        try:
            _leave(recorder, outer)
        except BaseException:
            # Ctrl-C arrived during the clean-up. A `with` block could not finish it either.
            _leave(recorder, outer)
            raise


def _leave(recorder: CallRecorder, outer: CallRecorder | None) -> None:
    active_recorder.set(outer)
    installed.release(recorder)


def note_unrecorded_call() -> None:
    """An op was called with no recorder at work in its thread. Tell the recorders of the other threads."""
    # A thread in which the variable was ever set is one that we follow, and is between batches.
    if installed.recorders and active_recorder not in copy_context():
        for recorder in tuple(installed.recorders):
            recorder.notes[_NOTE] = None
