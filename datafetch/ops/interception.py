"""Put observers in the place of ops, and take them out again."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from datafetch.ops.libraries import drawing_methods
from datafetch.ops.marking import current
from datafetch.ops.subclass import lookalike, per_class, reduced_as, same

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Proxy:
    """Stands in a list or attribute for a function, whose class cannot be changed."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder, function = current.get(), self.__wrapped__
        return function(*args, **kwargs) if recorder is None else recorder.observe(function, function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For containers that ask `isinstance(op, FunctionType)`."""
        return type(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return same, (self.__wrapped__,)


def own_class(op: object) -> type:
    cls: type = vars(type(op)).get("_datafetch_base", type(op))
    return cls


@per_class
def _observing_classes(base: Any) -> tuple[type, type] | None:
    """One that reports calls, and one that also reports what they draw."""
    plain = _observing_class(base, [])
    drawing = _observing_class(base, names) if (names := drawing_methods(base)) else plain
    return (plain, drawing) if plain and drawing else None


def _observing_class(base: Any, draws: list[str]) -> type | None:
    """Containers dispatch on their ops' types, so an op keeps its identity and changes class."""
    if issubclass(base, type) or base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return None

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = super(cls, self).__call__
        recorder = None if is_dynamo_compiling() else current.get()
        return call(*args, **kwargs) if recorder is None else recorder.observe(self, call, args, kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return reduced_as(super(cls, self).__reduce_ex__(protocol), cls, same, base)

    def reporting(name: str) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            drawn = getattr(super(cls, self), name)(*args, **kwargs)
            if not is_dynamo_compiling() and (recorder := current.get()) is not None:
                recorder.drew(self, drawn)
            return drawn

        return method

    namespace = {"__call__": __call__, "__reduce_ex__": __reduce_ex__, "_datafetch_base": base}
    namespace["__class__"] = property(lambda self: base)
    try:
        if inspect.isfunction(base.__call__):
            # Some callers choose what to pass by the signature.
            vars(__call__)["__signature__"] = inspect.signature(base.__call__)
        cls: Any = lookalike(base, namespace | {name: reporting(name) for name in draws}, alias=True)
    except Exception:
        return None
    observing: type = cls
    return observing


# Not an assignment: frozen dataclasses and modules guard their attributes.
set_class: Callable[[object, type], None] = object.__dict__["__class__"].__set__


class ClassSwap:
    def __init__(self, op: object, classes: tuple[type, type]) -> None:
        self.op, self.base, self.classes = op, own_class(op), classes

    def apply(self, with_draws: bool) -> bool:
        if type(self.op) is not self.base:
            return False
        set_class(self.op, self.classes[with_draws])
        return True

    def undo(self) -> None:
        if type(self.op) is self.classes[0] or type(self.op) is self.classes[1]:
            set_class(self.op, self.base)


class SlotSwap:
    def __init__(self, holder: Any, key: Any, replacement: object) -> None:
        self.holder, self.key, self.original, self.replacement = holder, key, holder[key], replacement

    def apply(self, with_draws: bool) -> bool:
        if self.holder[self.key] is not self.original:
            return False
        self.holder[self.key] = self.replacement
        return True

    def undo(self) -> None:
        # By search, as a container may have shuffled its list, and a dataset may have replaced its op.
        for key, item in list(self.holder.items() if isinstance(self.holder, dict) else enumerate(self.holder)):
            if item is self.replacement:
                self.holder[key] = self.original


def class_swap(op: object) -> ClassSwap | None:
    classes = _observing_classes(own_class(op))
    if classes is None:
        return None
    swap = ClassSwap(op, classes)
    try:
        if swap.apply(with_draws=True):
            swap.undo()
    except TypeError:
        return None
    return swap
