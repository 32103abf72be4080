"""Accelerate's loaders, which it builds anew from the arguments of the loader that it is given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from datafetch import patches
from datafetch.frames import local_value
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

    Reading it calls `follow_rebuilding`, so Accelerate is patched only in a program that gives it a wrapped loader.
    """

    NAME = "_is_accelerate_prepared"

    def __init__(self, on_rebuilt: OnRebuilt) -> None:
        self._on_rebuilt = on_rebuilt

    def __get__(self, loader: object, cls: type) -> bool:
        if loader is not None:
            follow_rebuilding(self._on_rebuilt)
        raise AttributeError(self.NAME)


def follow_rebuilding(on_rebuilt: OnRebuilt) -> None:
    """From now on, report each loader that `prepare` or `skip_first_batches` builds from another.

    The report comes as soon as the new loader has its `DataLoader`, since a stateful one then starts its workers.
    """
    adapter = getattr(sys.modules.get(_MODULE), "DataLoaderAdapter", None)
    if adapter is None or hasattr(adapter.__setattr__, "_datafetch_follows"):
        return
    assign = adapter.__setattr__

    def assign_and_report(self: Any, name: str, value: Any) -> None:
        assign(self, name, value)
        for frame in islice(calling_frames(), _MOST_FRAMES) if name == "base_dataloader" else ():
            if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches") and module_of(frame) == _MODULE:
                on_rebuilt(local_value(frame, "dataloader"), self)
                break

    vars(assign_and_report)["_datafetch_follows"] = True
    patches.replace(adapter, "__setattr__", assign_and_report)


def wrapping_of(loader: Any) -> Wrapping:
    """What the Accelerate loader that is starting to iterate `loader` will do. By default, there is none."""
    for frame in islice(calling_frames(), _MOST_FRAMES if _MODULE in sys.modules else 0):
        if frame.f_code.co_name == "__iter__" and module_of(frame) == _MODULE:
            attributes = vars(local_value(frame, "self"))
            if attributes.get("base_dataloader") is loader:
                return Wrapping(
                    epoch=attributes.get("iteration", 0),
                    looks_ahead="iteration" in attributes,
                    discarded=attributes.get("skip_batches", 0),
                    is_dispatched="slice_fn" in attributes and attributes["state"].num_processes > 1,
                )
    return Wrapping()


def tells_epoch(loader: Any) -> bool:
    """Whether this is a loader of Accelerate's, which tells its samplers and its dataset the epoch as it starts."""
    return type(loader).__module__ == _MODULE and hasattr(type(loader), "set_epoch")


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
