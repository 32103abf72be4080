"""See what a model is called with, without putting a hook on it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from datafetch.integrations.torch.compiling import uncompiled, wrap_uncompiled
from datafetch.patches import Undo

# A step may call several modules before one gets the batch. After so many, the batch was changed on its way.
_MOST_CALLS = 4


class ModelInputs:
    """Shows `recognise` the outermost calls of modules with parameters, until it says no too often.

    A forward hook would be pickled with its model, and turns off the fast path of torch's transformer layers. So
    `nn.Module.__call__` is wrapped instead, only between `start` and such a call, and never while that call runs.

    Any thread may call `start` and `stop`, and a lock guards the wrapping. Only calls in the thread that made this
    object are shown to `recognise`.
    """

    def __init__(self, recognise: Callable[[nn.Module, Any, Any], bool]) -> None:
        self._recognise = recognise
        self._thread = threading.current_thread()
        self._lock = threading.Lock()  # a prefetching thread may call `start`
        self._calls_left = 0
        self._undo: Undo | None = None
        self._before, self._after = uncompiled(self._look), uncompiled(self._install)

    def start(self) -> None:
        self._calls_left = _MOST_CALLS
        self._install()

    def stop(self) -> None:
        self._calls_left = 0
        self._remove()

    def _install(self) -> None:
        with self._lock:
            if self._undo is None and self._calls_left > 0:
                self._undo = wrap_uncompiled(nn.Module, "__call__", self._call)

    def _remove(self) -> None:
        with self._lock:
            undo, self._undo = self._undo, None
            if undo is not None:
                undo()

    def _call(self, plain: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._before(module, args, kwargs):
            return plain(module, *args, **kwargs)
        output = plain(module, *args, **kwargs)
        self._after()
        return output

    def _look(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        if is_step := self._is_a_step(module):
            self._remove()
            self._calls_left = _MOST_CALLS if self._recognise(module, args, kwargs) else self._calls_left - 1
        return is_step

    def _is_a_step(self, module: nn.Module) -> bool:
        is_training = self._calls_left > 0 and threading.current_thread() is self._thread and torch.is_grad_enabled()
        return is_training and next(nn.Module.parameters(module), None) is not None
