"""Intercept a function by putting a proxy where it is held, since a function's class cannot be changed."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

from datafetch.ops.active import active_recorder
from datafetch.ops.interception import note_unrecorded_call
from datafetch.ops.subclass import per_class, same

# The special methods that `Proxy` passes on, or that do not matter for an object that is already made.
_COVERED = {
    *vars(object),
    *("__call__", "__get__", "__set_name__", "__getattr__", "__class_getitem__"),
    *("__setstate__", "__copy__", "__deepcopy__"),
}
# An op's state holds proxies no deeper than this, as in {"transforms": [(function, 0.5)]} inside a tuple.
_MOST_DEPTH = 5


class Proxy:
    """Stands for a function in a list or an attribute, and passes for it as far as Python allows."""

    __slots__ = ("__weakref__", "__wrapped__")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder, function = active_recorder.get(), self.__wrapped__
        if recorder is None:
            note_unrecorded_call()
            return function(*args, **kwargs)
        return recorder.call_op(function, function, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__wrapped__", "__call__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        # This includes __class__, for containers that ask isinstance(op, FunctionType).
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == unproxied(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)  # type: ignore[arg-type]

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        function = self.__wrapped__
        is_by_name = inspect.isfunction(function) or isinstance(function, type) or type(function).__name__ == "ufunc"
        reduction = "" if is_by_name else function.__reduce_ex__(protocol)
        # pickle writes a name only for the very object that has it.
        return (same, (function,)) if isinstance(reduction, str) else reduction


def can_proxy(op: object) -> bool:
    """Whether a proxy can stand for this callable without hiding a protocol, such as a lock's `with`."""
    return isinstance(op, type) or _only_calls(type(op))


@per_class
def _only_calls(cls: type) -> bool:
    return all(
        name in _COVERED
        for base in cls.__mro__
        for name, item in vars(base).items()
        if name.startswith("__") and callable(item)
    )


def unproxied(item: Any) -> Any:
    return item.__wrapped__ if type(item) is Proxy else item


def without_proxies(state: Any, depth: int = _MOST_DEPTH) -> Any:
    """`state` with each proxy replaced by its function. Only the containers that hold one are copied."""
    if type(state) not in (list, tuple, dict) or not depth:
        return unproxied(state)
    items = list(state.values() if type(state) is dict else state)
    cleaned = [without_proxies(item, depth - 1) for item in items]
    if all(map(operator.is_, items, cleaned)):
        return state
    return dict(zip(state, cleaned, strict=True)) if type(state) is dict else type(state)(cleaned)


class ItemSwap:
    """Replaces one item of a list or of a mapping, such as an object's attributes."""

    def __init__(self, holder: Any, key: Any, replacement: object) -> None:
        self._holder, self._key, self._replacement = holder, key, replacement
        # Another thread may be recording, and so have its own proxies in there.
        self._original = without_proxies(holder[key])

    def can_apply(self) -> bool:
        try:
            return self._holder[self._key] is self._original
        except LookupError:
            return False

    def apply(self) -> None:
        self._holder[self._key] = self._replacement

    def undo(self) -> None:
        # By search, as a container may have shuffled its list, and a dataset may have replaced its op.
        items = enumerate(self._holder) if isinstance(self._holder, list) else self._holder.items()
        for key in [key for key, item in list(items) if item is self._replacement]:
            self._holder[key] = self._original
