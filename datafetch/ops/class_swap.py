"""Intercept an op object by giving it, for a while, a subclass of its own class.

Containers dispatch on their ops' types and share their state, so the object itself must stay where it is.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from datafetch.interrupts import faults
from datafetch.ops.active import active_recorder
from datafetch.ops.choices import reporting_choice
from datafetch.ops.interception import installed, note_unrecorded_call
from datafetch.ops.libraries import conventions_of, library_of
from datafetch.ops.proxy import without_proxies
from datafetch.ops.subclass import base_of, lookalike, per_class

# From CPython's object.h. Only a mutable heap type can be exchanged for another.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Not an assignment: frozen dataclasses and modules guard their attributes.
_set_class: Callable[[object, type], None] = object.__dict__["__class__"].__set__


class ClassSwap:
    """Changes the class of one object to an intercepting subclass."""

    def __init__(self, obj: object, subclass: type) -> None:
        self._obj, self._subclass, self._base = obj, subclass, base_of(subclass)

    def can_apply(self) -> bool:
        return type(self._obj) is self._base

    def apply(self) -> None:
        _set_class(self._obj, self._subclass)

    def undo(self) -> None:
        if type(self._obj) is self._subclass:
            _set_class(self._obj, self._base)


def op_swap(op: object) -> ClassSwap | None:
    """The swap that intercepts an op object's calls, or `None` if its class cannot be changed."""
    return _tried(op, _op_class(base_of(type(op))))


def loading_swap(dataset: object) -> ClassSwap | None:
    """The swap that reports a dataset's `__getitem__` as a call of that bound method, where others do the indexing."""
    return _tried(dataset, _dataset_class(base_of(type(dataset))))


def naming_swap(decoder: object) -> ClassSwap | None:
    """The swap through which a callable that is part of loading tells the recorder the name of each sample."""
    return _tried(decoder, _naming_class(base_of(type(decoder))))


def has_changeable_class(cls: type) -> bool:
    """Whether a class was made in Python, so that its instances can be given another."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _tried(obj: object, subclass: type | None) -> ClassSwap | None:
    if subclass is None:
        return None
    swap = ClassSwap(obj, subclass)
    # Only a try shows whether Python takes the two classes' layouts for the same.
    with installed.lock:
        if swap.can_apply():
            try:
                swap.apply()
            except TypeError:
                return None
            finally:
                swap.undo()
    return swap


def concat_swap(concat: object) -> ClassSwap:
    """The swap through which a large `ConcatDataset` tells the recorder which part is about to load a sample."""
    return ClassSwap(concat, _concat_class(base_of(type(concat))))


def _intercepting_class(base: type, methods: dict[str, Callable[..., Any]]) -> type:
    """A subclass with other `methods`, whose instances pass for those of `base` and pickle to the same bytes."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with installed.lock:
            swapped = type(self)
            try:
                _set_class(self, base)
                return without_proxies(self.__reduce_ex__(protocol))
            finally:
                _set_class(self, swapped)

    # A lazy module assigns its own class once it has seen its first input.
    namespace = {"__reduce_ex__": __reduce_ex__, "__class__": property(lambda self: base, _set_class), **methods}
    return lookalike(base, namespace, alias=True)


@per_class
def _op_class(base: Any) -> type | None:
    if issubclass(base, type) or not has_changeable_class(base):
        return None

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = super(subclass, self).__call__
        if not is_dynamo_compiling():
            if (recorder := active_recorder.get()) is not None:
                return recorder.call_op(self, call, args, kwargs)
            note_unrecorded_call()
        return call(*args, **kwargs)

    def reporting_keyword_call(name: str) -> Callable[..., Any]:
        def method(self: Any, /, *context: Any, **kwargs: Any) -> Any:
            call, recorder = functools.partial(getattr(super(subclass, self), name), *context), active_recorder.get()
            # The op's __call__ may have led here.
            if recorder is None or recorder.is_running(self):
                return call(**kwargs)
            return recorder.call_op(self, call, (), kwargs)

        return method

    def reporting_call(name: str) -> Callable[..., Any]:
        def method(self: Any, data: Any, /, *context: Any, **kwargs: Any) -> Any:
            plain, recorder = getattr(super(subclass, self), name), active_recorder.get()
            if recorder is None or recorder.is_running(self):
                return plain(data, *context, **kwargs)
            return recorder.call_op(self, lambda value: plain(value, *context, **kwargs), (data,), {})

        return method

    def reporting_choices(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: reporting_choice(getattr(super(subclass, self), name))(*args, **kwargs)

    def reporting_draw(name: str) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            drawn = getattr(super(subclass, self), name)(*args, **kwargs)
            if not is_dynamo_compiling() and (recorder := active_recorder.get()) is not None:
                recorder.drew(self, drawn)
            return drawn

        return method

    library = conventions_of(base)
    try:
        if inspect.isfunction(base.__call__):
            # Some callers choose what to pass by the signature.
            vars(__call__)["__signature__"] = inspect.signature(base.__call__)
        is_callable = any("__call__" in vars(cls) for cls in base.__mro__)
        methods: dict[str, Callable[..., Any]] = {"__call__": __call__} if is_callable else {}
        methods |= {name: reporting_call(name) for name in library.call_methods if hasattr(base, name)}
        methods |= {name: reporting_keyword_call(name) for name in library.keyword_call_methods if hasattr(base, name)}
        methods |= {name: reporting_choices(name) for name in library.choice_methods if hasattr(base, name)}
        methods |= {name: reporting_draw(name) for name in library.drawing_methods if hasattr(base, name)}
        subclass: Any = _intercepting_class(base, methods)
    except faults():
        return None  # a class may refuse subclasses in any way
    made: type = subclass
    return made


@per_class
def _concat_class(base: Any) -> type:
    def __getitem__(self: Any, index: Any) -> Any:
        recorder, load = active_recorder.get(), functools.partial(base.__getitem__, self)
        return load(index) if recorder is None else recorder.call_in_part(self, index, load)

    return _intercepting_class(base, {"__getitem__": __getitem__})


@per_class
def _dataset_class(base: Any) -> type | None:
    def __getitem__(self: Any, index: Any) -> Any:
        recorder, load = active_recorder.get(), MethodType(base.__getitem__, self)
        return load(index) if recorder is None else recorder.call_op(load, load, (index,), {})

    return _intercepting_class(base, {"__getitem__": __getitem__}) if has_changeable_class(base) else None


@per_class
def _naming_class(base: Any) -> type:
    def __call__(self: Any, sample: Any) -> Any:
        if (recorder := active_recorder.get()) is not None:
            recorder.named(*library_of(base).names_of(sample))
        return base.__call__(self, sample)

    return _intercepting_class(base, {"__call__": __call__})
