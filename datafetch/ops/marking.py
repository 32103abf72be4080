"""`op`, with which users mark a step of their own as an op."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from datafetch.ops.active import active_recorder

F = TypeVar("F", bound=Callable[..., Any])


class Mark(NamedTuple):
    name: str
    place: str
    is_loading: bool = False  # it takes no sample, and only its time is recorded


def op(name: str) -> Marker:
    """Mark a step of your own as an op called `name`: `@datafetch.op("name")`, or `with datafetch.op("name"):`.

    As a decorator it marks a function or a method. A block's input is the local variables that it reads, and its
    output those that it sets. The mark does nothing while nobody records.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'op() takes the name of the step, but got {name!r}. Write @datafetch.op("name").')
    return Marker(name)


class Marker:
    """What `op` returns: a decorator and a context manager. It has no state, so threads may share one."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"op({self._name!r}) marks a function or a method, but got {function!r}.")
        place = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        return marked(function, Mark(self._name, place))

    def __enter__(self) -> None:
        if (recorder := active_recorder.get()) is not None:
            recorder.enter_block(self._name, sys._getframe(1))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (recorder := active_recorder.get()) is not None:
            recorder.leave_block(sys._getframe(1), error)


def marked(function: F, mark: Mark) -> F:
    """A wrapper of `function` that reports its calls to the active recorder."""
    is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] in (("self",), ("cls",))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        recorder = active_recorder.get()
        if recorder is None:
            return function(*args, **kwargs)
        if is_method and args:
            return recorder.call_op(wrapper, functools.partial(function, args[0]), args[1:], kwargs)
        return recorder.call_op(wrapper, function, args, kwargs)

    vars(wrapper)["_datafetch_mark"] = mark
    return cast(F, wrapper)


def mark_of(function: object) -> Mark | None:
    plain = function.__func__ if inspect.ismethod(function) else function
    return vars(plain).get("_datafetch_mark") if inspect.isfunction(plain) else None
