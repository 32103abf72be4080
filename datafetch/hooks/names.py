"""The hooks that a callback may have. Workers import this, so it stays clear of Lightning."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from datafetch.pickling import old_names
from datafetch.records.stages import STAGES, unknown

STAGE_HOOKS = {f"on_{stage}": stage for stage in STAGES}
LOOP_HOOKS = (
    *("on_epoch_start", "on_epoch_end", "on_train_step_start", "on_train_step_end"),
    *("before_backward_pass", "on_keyboard_interrupt"),
)
PHASES = ("init", "prepare_data", "setup", "loader_init", "worker_init", "first_batch")
HOOKS = (
    *STAGE_HOOKS,
    *LOOP_HOOKS,
    *(f"on_{phase}_{edge}" for phase in PHASES for edge in ("start", "end")),
    "on_app_end",
)


def checked_callbacks(callbacks: Any) -> list[Any]:
    """A list of callbacks, from any iterable of them or from a lone one."""
    if callbacks is None:
        return []
    lone = isinstance(callbacks, Mapping | str) or not isinstance(callbacks, Iterable)
    found = [callbacks] if lone else list(callbacks)
    for callback in found:
        if isinstance(callback, Mapping):
            for name, function in callback.items():
                if name not in HOOKS:
                    raise ValueError(unknown("hook", name, HOOKS))
                if not callable(function):
                    raise TypeError(f"The hook {name!r} must be callable, but is {function!r}.")
        elif isinstance(callback, type):
            raise TypeError(f"A callback is an instance, but got the class {callback.__name__}. Call it first.")
        elif callback is None or isinstance(callback, str) or inspect.isroutine(callback):
            raise TypeError(
                f"A callback is an object with hooks or a dict of them, but got {callback!r}. "
                "For a function, name its hook: {'on_collate': function}."
            )
    return found


def hook_of(callback: Any, name: str) -> Any:
    hook = callback.get(name) if isinstance(callback, Mapping) else getattr(callback, name, None)
    return hook if callable(hook) else None


def without_repeats(callbacks: Iterable[Any]) -> list[Any]:
    return list({id(callback): callback for callback in callbacks}.values())


__getattr__ = old_names(__name__)
