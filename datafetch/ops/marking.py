"""The recorder at work in this thread, and `op`, which reports a user's own step to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

current: ContextVar[Any] = ContextVar("recorder", default=None)


class Mark(NamedTuple):
    name: str
    place: str
    is_method: bool


def op(name: str) -> Callable[[F], F]:
    """Mark a function as an op, so that its calls are recorded. It does nothing while nobody records."""
    if not isinstance(name, str) or not name:
        raise TypeError(f'op() takes the name of the step, but got {name!r}. Write @datafetch.op("name").')

    def decorate(function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"op({name!r}) marks a function or a method, but got {function!r}.")
        place = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] in (("self",), ("cls",))

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            recorder = current.get()
            if recorder is None:
                return function(*args, **kwargs)
            recorder.graph.add_marked(marked)
            if is_method and args:
                return recorder.observe(marked, functools.partial(function, args[0]), args[1:], kwargs)
            return recorder.observe(marked, function, args, kwargs)

        vars(marked)["_datafetch_mark"] = Mark(name, place, is_method)
        return cast(F, marked)

    return decorate


def mark_of(function: object) -> Mark | None:
    plain = function.__func__ if inspect.ismethod(function) else function
    return vars(plain).get("_datafetch_mark") if inspect.isfunction(plain) else None


def op_in_load(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """A part of loading that takes no sample, but should have a row of its own in the profile."""
    recorder = current.get()
    return function(*args) if recorder is None else recorder.part_of_loading(name, function, *args)
