"""The callbacks of the whole process, and the events of starting up and ending."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, ClassVar

from torch.utils.data import get_worker_info

from datafetch import patches
from datafetch.hooks.control_flow import ControlFlow, emit, flattened
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.hooks.names import checked_callbacks, without_repeats
from datafetch.integrations.lightning.packages import is_callback
from datafetch.pickling import public
from datafetch.training.events import Event

# The phases under way, each with the time of those inside it.
_under_way: ContextVar[tuple[tuple[str, list[float]], ...]] = ContextVar("phases", default=())


@public
class CallbackGroup(ControlFlow):
    """The callbacks of the whole process. They observe every wrapped source, from its next iteration on."""

    _instance: ClassVar[CallbackGroup | None] = None

    def __init__(self) -> None:
        super().__init__()
        self._process: int | None = None
        self._has_ended = False

    @classmethod
    def get_instance(cls) -> CallbackGroup:
        """The one group of this process."""
        if CallbackGroup._instance is None:
            CallbackGroup._instance = cls()
        return CallbackGroup._instance

    def register(self, callback: Any) -> None:
        """Add a callback, unless it is there already."""
        self._callbacks = without_repeats([*self._callbacks, *checked_callbacks([callback])])
        if self._process is None:
            self._process = os.getpid()
            patches.at_exit(self.on_app_end)

    def unregister(self, callback: Any) -> None:
        """Remove a callback."""
        self._callbacks = [one for one in self._callbacks if one is not callback]

    def attach(self, trainer: Any) -> None:
        """Give a Trainer those of our callbacks that are Lightning's too, and that it does not have yet."""
        ours = filter(is_callback, self._callbacks)
        trainer.callbacks[:0] = [one for one in ours if not any(one is known for known in trainer.callbacks)]

    def on_app_end(self, event: Event | None = None) -> None:
        """Tell the callbacks that the program ends: once, and only in the process that registered them."""
        is_ours = self._process == os.getpid() and not _is_a_child()
        if is_ours and not self._has_ended:
            self._has_ended = True
            emit(self._callbacks, event or Event("on_app_end"))


def _is_a_child() -> bool:
    # A spawned worker imports the script again, and so registers its callbacks again.
    return multiprocessing.parent_process() is not None


@contextmanager
def phase(name: str, subject: object, callbacks: Iterable[Any]) -> Iterator[None]:
    """Emit `on_<name>_start` and `on_<name>_end` around the outermost of any nested calls."""
    outer = _under_way.get()
    if any(name == running for running, _ in outer) or get_worker_info() is not None:
        yield
        return
    callbacks, inside = without_repeats(flattened(callbacks)), [0.0]
    emit(callbacks, Event(f"on_{name}_start", subject=subject))
    token, began = _under_way.set((*outer, (name, inside))), perf_counter()
    try:
        yield
    finally:
        seconds = perf_counter() - began
        _under_way.reset(token)
        if outer:
            outer[-1][1][0] += seconds
        for callback in callbacks:
            if isinstance(callback, BaseDataFetcher) and callback.enabled:
                callback._session.store.run.time(name, seconds - inside[0])
        emit(callbacks, Event(f"on_{name}_end", subject=subject, seconds=seconds))
