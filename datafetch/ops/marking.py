"""`op`, with which users mark a step of their own as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from datafetch.ops.active import active_recorder

F = TypeVar("F", bound=Callable[..., Any])


class Mark(NamedTuple):
    name: str
    place: str
    is_loading: bool = False  # it takes no sample, and only its time is recorded


def op(name: str) -> Callable[[F], F]:
    """Mark a function or a method as an op called `name`, so that its calls are recorded.

    The mark does nothing while nobody records.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'op() takes the name of the step, but got {name!r}. Write @datafetch.op("name").')

    def decorate(function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"op({name!r}) marks a function or a method, but got {function!r}.")
        place = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        return marked(function, Mark(name, place))

    return decorate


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
