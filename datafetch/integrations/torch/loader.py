"""Instrument a `DataLoader` with a subclass of its own class, which survives Lightning's rebuilding of it."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from datafetch.integrations import accelerate, torchdata
from datafetch.integrations.instrumented import reporting_class
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import (
    YieldRecorder,
    instrumentation_of,
    instrumented_iterator,
    is_instrumented,
    take_up_early_iterator,
)
from datafetch.integrations.wrappers import inner_attribute, torch_loader
from datafetch.ops.subclass import base_of, lookalike, twin_of
from datafetch.pickling import stored
from datafetch.values.packages import is_from


def instrument_loader(loader: Any, instrumentation: LoaderInstrumentation, *, detached: bool = False) -> Any:
    """An instrumented loader over the same attributes or, if `detached`, over a copy with no workers running."""
    if attribute := inner_attribute(loader):
        accelerate.follow_rebuilding(_instrument_rebuilt)
        inner = instrument_loader(vars(loader)[attribute], instrumentation, detached=detached)
        outer = object.__new__(type(loader))
        vars(outer).update(vars(loader), data_fetcher=inner.data_fetcher)
        vars(outer)[attribute] = inner
        return outer
    instrumented = twin_of(loader, instrumented_class(base_of(type(loader)), instrumentation))
    if detached:
        object.__setattr__(instrumented, "__dict__", detached_attributes(loader, instrumented))
    return instrumented


class LazyIterator:
    """Stands for an iterator that a subclass made in its constructor, to keep its workers over all epochs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._iterator: Any = None

    def __next__(self) -> Any:
        if self._iterator is None:
            self._iterator = self._loader._get_iterator()
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


def detached_attributes(loader: Any, owner: Any) -> dict[str, Any]:
    """A copy of a loader's attributes for `owner`, which shares no running iterator with it."""
    running = [name for name, item in vars(loader).items() if issubclass(type(item), _BaseDataLoaderIter)]
    attributes = {**vars(loader), **{name: LazyIterator(owner) for name in running}, "_iterator": None}
    torchdata.detach_state(attributes)
    return attributes


def instrument_in_place(loader: Any, instrumentation: LoaderInstrumentation) -> Callable[[], None]:
    """Instrument a `DataLoader` that others already hold, and return the function that undoes this."""
    before, cls = type(loader), instrumented_class(base_of(type(loader)), instrumentation)
    accelerate.follow_rebuilding(_instrument_rebuilt)
    object.__setattr__(loader, "__class__", cls)

    def undo() -> None:
        if type(loader) is cls:
            object.__setattr__(loader, "__class__", before)

    return undo


@stored
def instrumented_class(base: Any, instrumentation: LoaderInstrumentation) -> type:
    if base not in instrumentation.classes:
        instrumentation.classes[base] = _make_class(base, instrumentation)
    return instrumentation.classes[base]


def makes_iterators(cls: type) -> bool:
    """Whether this class's `_get_iterator` returns one of torch's iterators as it is, and so can be recorded."""
    method = vars(cls).get("_get_iterator")
    if method is None or is_from(cls, "torch", "torchdata"):
        return method is not None
    try:
        method = inspect.unwrap(method)
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, TypeError, SyntaxError):
        return False
    returned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    names = [getattr(call.func, "id", "") if isinstance(call, ast.Call) else "" for call in returned]
    return bool(names) and all(_is_plain_iterator(method.__globals__.get(name)) for name in names)


def _is_plain_iterator(cls: Any) -> bool:
    """Whether this is a class of torch's iterators, or a subclass that never handles the batches itself."""
    if not (isinstance(cls, type) and issubclass(cls, _BaseDataLoaderIter)):
        return False
    methods = (getattr(cls, name, None) for name in ("__next__", "_next_data", "_process_data", "_get_data"))
    return all(method is None or is_from(method, "torch") for method in methods)


def _make_class(base: Any, instrumentation: LoaderInstrumentation) -> Any:
    def _get_iterator(self: Any) -> Any:
        return instrumented_iterator(self, instrumentation, super(below, self)._get_iterator)

    def __iter__(self: Any) -> Any:
        delivered = instrumentation.delivered
        instrumentation.note_driver()
        take_up_early_iterator(self, instrumentation)
        iterator = super(cls, self).__iter__()
        return iterator if is_instrumented(iterator) else YieldRecorder(iterator, self, instrumentation, delivered)

    members = {"__iter__": __iter__, accelerate.PrepareProbe.NAME: accelerate.PrepareProbe(_instrument_rebuilt)}
    # Ours goes right above the library's `_get_iterator`, so that a subclass's own never sees an envelope.
    maker = next(filter(makes_iterators, base.__mro__), DataLoader)
    below: Any = lookalike(maker, {"_get_iterator": _get_iterator})
    cls = reporting_class(base, instrumentation, instrumented_class, members, after=(below,))
    return cls


def _instrument_rebuilt(loader: Any, rebuilt: Any) -> None:
    """Carry a loader's instrumentation over to the one that Accelerate has built from it."""
    instrumentation, attribute = instrumentation_of(torch_loader(loader)), inner_attribute(rebuilt)
    if instrumentation and attribute:
        vars(rebuilt)[attribute] = instrument_loader(vars(rebuilt)[attribute], instrumentation)
