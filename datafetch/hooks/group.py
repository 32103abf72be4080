"""The callbacks of the whole process."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

from datafetch import patches
from datafetch.hooks.control_flow import ControlFlow
from datafetch.integrations.lightning.packages import is_callback
from datafetch.pickling import public
from datafetch.session.callbacks import Event, Fanout, checked_callbacks, emit, without_repeats


@public
class CallbackGroup(ControlFlow):
    """The callbacks of the whole process. They observe every wrapped source, from its next iteration on."""

    def __init__(self) -> None:
        super().__init__()
        self._process: int | None = None
        self._has_ended = False

    @classmethod
    def get_instance(cls) -> CallbackGroup:
        """The one group of this process."""
        if not isinstance(Fanout._group, CallbackGroup):
            Fanout._group = cls()
        return Fanout._group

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
