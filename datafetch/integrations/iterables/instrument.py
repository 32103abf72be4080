"""Make an object that behaves like an iterable of batches, and records it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic

from datafetch.integrations.instrumented import guarded, reporting_class
from datafetch.integrations.iterables.contents import contents_of
from datafetch.integrations.iterables.iteration import IterableIteration
from datafetch.integrations.iterables.over_dataset import DatasetIteration
from datafetch.integrations.iterables.over_loader import LoaderWrapperIteration
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.ops.class_swap import has_changeable_class
from datafetch.ops.subclass import base_of, twin_of
from datafetch.pickling import stored
from datafetch.values.reach import slots_of

_STATE_METHODS = ("state_dict", "load_state_dict")


class _Forwarding:
    """Stands for an iterable that can have no subclass which shares its attributes, such as a generator."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable

    def __iter__(self) -> Any:
        return iter(self._iterable)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterable"), name)


class _SizedForwarding(_Forwarding):
    def __len__(self) -> int:
        return len(self._iterable)


class _ForwardingIterator(_Forwarding):
    def __next__(self) -> Any:
        if "_started" not in vars(self):
            self._started = iter(self)
        return next(self._started)


class _Batches:
    """Stands for the iterable's own iterator."""

    def __init__(self, iteration: IterableIteration) -> None:
        self._iteration = iteration

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return self._iteration.next_batch()

    def close(self) -> None:
        self._iteration.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(vars(self).get("_iteration"), "iterator", None), name)


def instrument_iterable(iterable: Any, instrumentation: LoaderInstrumentation) -> Any:
    """An instrumented iterable over the same attributes. What cannot be one is returned as it is, with a note."""
    # Lightning takes a list or a dict apart.
    if isinstance(iterable, dict | list | tuple) or not isinstance(iterable, Iterable):
        if iterable is not None and not (isinstance(iterable, Sized) and len(iterable) == 0):
            reason = f"a {type(iterable).__name__} cannot be wrapped"
            instrumentation.sink.note(f"Nothing was seen of the {instrumentation.split} loader: {reason}.")
        return iterable
    iterable = unwrapped(iterable)
    base = base_of(type(iterable))
    # A base class in C has state that a twin would lack.
    bases = [cls for cls in base.__mro__ if cls not in (object, Generic)]
    if all(map(has_changeable_class, bases)) and hasattr(iterable, "__dict__") and not slots_of(base):
        return twin_of(iterable, instrumented_class(base, instrumentation))
    forwarding = _ForwardingIterator if isinstance(iterable, Iterator) else _Forwarding
    forwarding = _SizedForwarding if isinstance(iterable, Sized) else forwarding
    stand_in = instrumented_class(forwarding, instrumentation)(iterable)
    # Lightning saves and resumes what has these. From Python 3.12 on, its test for them passes over __getattr__.
    vars(stand_in).update({name: getattr(iterable, name) for name in _STATE_METHODS if hasattr(iterable, name)})
    return stand_in


def unwrapped(iterable: Any) -> Any:
    """The iterable that an instrumented one forwards to, or else that one itself."""
    return iterable._iterable if isinstance(iterable, _Forwarding) else iterable


@stored
def instrumented_class(base: Any, instrumentation: LoaderInstrumentation) -> Any:
    def __iter__(self: Any) -> Any:
        # An iterator's own code, or that of a base class, may ask it for its iterator again.
        if id(self) in running:
            return base.__iter__(self)
        return _iterate(unwrapped(self), functools.partial(as_itself, base.__iter__, self), instrumentation)

    def as_itself(method: Callable[[Any], Any], self: Any) -> Any:
        running.add(id(self))
        try:
            return method(self)
        finally:
            running.discard(id(self))

    running: set[int] = set()
    return reporting_class(base, instrumentation, instrumented_class, {"__iter__": __iter__})


def _iterate(iterable: Any, make_iterator: Callable[[], Any], instrumentation: LoaderInstrumentation) -> Any:
    instrumentation.note_driver()
    iteration = guarded(instrumentation.sink, _iteration_of, iterable, instrumentation)
    if iteration is None:
        return make_iterator()
    iteration.begin(make_iterator)
    return _Batches(iteration)


def _iteration_of(iterable: Any, instrumentation: LoaderInstrumentation) -> IterableIteration:
    contents = contents_of(iterable)
    if contents.loaders:
        return LoaderWrapperIteration(instrumentation, iterable, contents)
    return DatasetIteration(instrumentation, iterable)
