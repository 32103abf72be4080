"""Accelerate's loaders, which it builds anew from the arguments of the loader that it is given."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from datafetch.integrations.frames import calling_frames, module_of

_MODULE = "accelerate.data_loader"
_MOST_FRAMES = 20
_MOST_SAMPLERS = 8
DISPATCHED = (
    "Accelerate dispatches this loader's batches: rank 0 loads them all, and sends each rank its part. So the records "
    "are rank 0's and count the batches as they were loaded, and no loss is tied to them. With "
    "dispatch_batches=False, each rank records its own."
)

# Is called with a loader and the one that Accelerate has built from it.
OnRebuilt = Callable[[Any, Any], None]


class Wrapping(NamedTuple):
    """What Accelerate's loader does with the batches of the `DataLoader` inside it."""

    epoch: int = 0
    looks_ahead: bool = False  # it fetches a batch before it yields the one before, to know which is the last
    discarded: int = 0  # how many batches it fetches and throws away, to resume a stream
    is_dispatched: bool = False  # it sends parts of the batches to other ranks


class PrepareProbe:
    """A class attribute that Accelerate's `prepare` reads just before it rebuilds a loader.

    Reading it makes `prepare` call `on_prepared(loader, prepared)` from then on, so Accelerate is patched only in a
    program that gives it a wrapped loader.
    """

    NAME = "_is_accelerate_prepared"

    def __init__(self, on_prepared: OnRebuilt) -> None:
        self._on_prepared = on_prepared

    def __get__(self, loader: object, cls: type) -> bool:
        module: Any = sys.modules.get("accelerate.accelerator")
        if loader is not None and module and not hasattr(module.prepare_data_loader, "_datafetch_follows"):
            module.prepare_data_loader = _reporting(module.prepare_data_loader, self._on_prepared)
        raise AttributeError(self.NAME)


def _reporting(prepare: Any, on_prepared: OnRebuilt) -> Any:
    @functools.wraps(prepare)
    def prepare_and_report(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(dataloader, *args, **kwargs)
        on_prepared(dataloader, prepared)
        return prepared

    vars(prepare_and_report)["_datafetch_follows"] = True
    return prepare_and_report


def follow_skipping(on_rebuilt: OnRebuilt) -> None:
    """From now on, report each loader that `skip_first_batches` builds from a prepared one.

    Programs import that function by name, so it cannot be replaced. The constructor that it calls is wrapped instead.
    """
    adapter = getattr(sys.modules.get(_MODULE), "DataLoaderAdapter", None)
    if adapter is None or hasattr(adapter.__init__, "_datafetch_follows"):
        return
    construct = adapter.__init__

    @functools.wraps(construct)
    def construct_and_report(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        for frame in islice(calling_frames(), _MOST_FRAMES):
            if frame.f_code.co_name == "skip_first_batches" and module_of(frame) == _MODULE:
                on_rebuilt(frame.f_locals.get("dataloader"), self)

    vars(construct_and_report)["_datafetch_follows"] = True
    adapter.__init__ = construct_and_report


def wrapping_of(loader: Any) -> Wrapping:
    """What the Accelerate loader that is starting to iterate `loader` will do. By default, there is none."""
    for frame in islice(calling_frames(), _MOST_FRAMES if _MODULE in sys.modules else 0):
        if frame.f_code.co_name == "__iter__" and module_of(frame) == _MODULE:
            attributes = vars(frame.f_locals["self"])
            if attributes.get("base_dataloader") is loader:
                return Wrapping(
                    epoch=attributes.get("iteration", 0),
                    looks_ahead="iteration" in attributes,
                    discarded=attributes.get("skip_batches", 0),
                    is_dispatched="slice_fn" in attributes and attributes["state"].num_processes > 1,
                )
    return Wrapping()


def skipped_batches(loader: Any) -> int:
    """How many batches `skip_first_batches` has taken off the start of a loader's sampler."""
    return sum(one.skip_batches for one in samplers_of(loader) if type(one).__name__ == "SkipBatchSampler")


def samplers_of(loader: Any) -> list[Any]:
    """A loader's samplers, from the outermost to the one that decides the order. Accelerate nests several."""
    samplers: list[Any] = []
    holder = loader
    while len(samplers) < _MOST_SAMPLERS:
        inner = (getattr(holder, name, None) for name in ("batch_sampler", "sampler"))
        if (holder := next((one for one in inner if one is not None), None)) is None:
            break
        samplers.append(holder)
    return samplers
