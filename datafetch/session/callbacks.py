"""The hooks that a callback may have, and how they are called. Workers import this, so it has no Lightning."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from datafetch.pickling import stored
from datafetch.recording.request import starting_workers
from datafetch.records.stages import STAGES, unknown
from datafetch.values.packages import is_our_file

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


class Listener:
    """The base of our callbacks, fetchers and observers, which stay out of the workers."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A dataset or collate function may refer to its datamodule, and so to us.
        return (type(None), ()) if starting_workers.get() else super().__reduce_ex__(protocol)


class Fanout(Listener):
    """Holds callbacks, and calls a hook on each. It is the part of `ControlFlow` that needs no Lightning."""

    _group: ClassVar[Fanout | None] = None  # the process's `CallbackGroup`, once that has been asked for

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self._callbacks = checked_callbacks(callbacks)

    def run_for_all_callbacks(self, *args: Any, method_name: str, **kwargs: Any) -> None:
        """Call the hook `method_name` with the other arguments, on each callback that has it."""
        for callback in self._callbacks:
            if hook := hook_of(callback, method_name):
                hook(*args, **kwargs)


def flattened(callbacks: Iterable[Any]) -> Iterator[Any]:
    for callback in callbacks:
        yield callback
        if isinstance(callback, Fanout):
            yield from flattened(callback._callbacks)


def is_ours(hook: Any) -> bool:
    """Whether a hook is a method that a callback has inherited from one of our classes."""
    return inspect.ismethod(hook) and inspect.isfunction(hook.__func__) and is_our_file(hook.__code__.co_filename)


def emit(callbacks: Iterable[Any], event: Event) -> None:
    """Each callback gets the event once, however many control flows it is in."""
    for callback in without_repeats(flattened(callbacks)):
        if (hook := hook_of(callback, event.name)) and not (isinstance(callback, Fanout) and is_ours(hook)):
            hook(event)


@stored
@dataclass(frozen=True)
class Event:
    """The one argument of every hook that is not a stage's. What does not apply is `None`.

    Attributes:
        name: The hook's name, such as `on_epoch_start`.
        split: The split that is running.
        epoch: The number of the epoch.
        batch: The number of the batch within it.
        loss: The loss of the step.
        subject: The datamodule or loader that is starting up.
        seconds: How long that phase took, in the event at its end.
    """

    name: str
    split: str | None = None
    epoch: int | None = None
    batch: int | None = None
    loss: Any = None
    subject: Any = None
    seconds: float | None = None
