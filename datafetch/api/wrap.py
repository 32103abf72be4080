"""Attach a fetcher to a loader or datamodule that the user already has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.integrations.iterables.contents import is_iterable_of_batches
from datafetch.integrations.iterables.instrument import instrument_iterable
from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation, instrument_datamodule
from datafetch.integrations.lightning.packages import is_datamodule
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import instrumentation_of
from datafetch.integrations.torch.loader import instrument_loader
from datafetch.integrations.transformers import is_trainer
from datafetch.integrations.wrappers import torch_loader
from datafetch.records.stages import split_of
from datafetch.session.callbacks import checked_callbacks
from datafetch.session.observers import Fetcher, Observers

Source = TypeVar("Source")


def wrap(
    source: Source,
    data_fetcher: BaseDataFetcher | None = None,
    callbacks: Iterable[Any] = (),
    *,
    split: str | None = None,
) -> Source:
    """Return a loader or datamodule that behaves like `source`, and has a `data_fetcher` that can record it.

    The result is of a subclass of the source's class, and shares its attributes. Wrapping twice records once.

    Args:
        source: A `DataLoader`, any other iterable of batches, or a `LightningDataModule`.
        data_fetcher: The fetcher to record into, in the place of a new one.
        callbacks: Objects with `on_<stage>` hooks, or dicts of such functions.
        split: The split of a lone loader. Without it, that is what a Trainer uses the loader for, or else "train".
    """
    if data_fetcher is not None and not isinstance(data_fetcher, BaseDataFetcher):
        raise TypeError(
            f"data_fetcher must be a BaseDataFetcher, but is {data_fetcher!r}. Pass others as callbacks=[...]."
        )
    callbacks, split = checked_callbacks(callbacks), None if split is None else split_of(split)
    if is_datamodule(source):
        if split is not None:
            raise ValueError("split= names the split of a lone loader. A datamodule's hooks already name theirs.")
    elif torch_loader(source) is None and not is_iterable_of_batches(source):
        raise TypeError(
            not_a_source("wrap", source, "a DataLoader or a LightningDataModule, or an iterable of batches")
        )
    if instrumentation_in(source) and data_fetcher is None and not callbacks and split is None:
        return source
    observers = observers_for(source, data_fetcher, callbacks)
    if is_datamodule(source):
        return cast(Source, instrument_datamodule(source, DataModuleInstrumentation(observers)))
    earlier = instrumentation_in(source)
    split = split or (earlier.split if earlier else None)
    if earlier and earlier.sink.fetcher is observers.fetcher and earlier.split == split:
        number = earlier.number
    else:
        number = observers.fetcher._session.number_loader(split or "train")
    return cast(Source, instrument_any(source, LoaderInstrumentation(observers, split, number)))


def instrument_any(loader: Any, instrumentation: LoaderInstrumentation, *, detached: bool = False) -> Any:
    """Instrument a `DataLoader` or another iterable of batches. Only the former can be `detached`."""
    if torch_loader(loader) is None:
        return instrument_iterable(loader, instrumentation)
    return instrument_loader(loader, instrumentation, detached=detached)


def fetcher_of(loader: Any) -> BaseDataFetcher:
    """The fetcher of a wrapped loader or datamodule, also once Fabric or Accelerate has wrapped it again."""
    instrumentation = instrumentation_in(loader)
    if instrumentation is None:
        raise ValueError(f"This {type(loader).__name__} has no fetcher. Use what datafetch.wrap(loader) returns.")
    fetcher: BaseDataFetcher = instrumentation.sink.fetcher
    return fetcher


def instrumentation_in(source: Any) -> Any:
    if is_datamodule(source):
        return getattr(source, "_datafetch_instrumentation", None)
    inner = torch_loader(source)
    return instrumentation_of(source if inner is None else inner)


def observers_for(source: Any, fetcher: Fetcher | None, callbacks: Iterable[Any] = ()) -> Observers:
    """The observers that a source already has, if any, together with these."""
    instrumentation = instrumentation_in(source)
    if instrumentation is None:
        return Observers(BaseDataFetcher() if fetcher is None else fetcher, callbacks)
    joined: Observers = instrumentation.sink.joined_by(fetcher, callbacks)
    return joined


def not_a_source(caller: str, source: object, kinds: str) -> str:
    """The message for a source that is none of the `kinds` that the function `caller` takes."""
    if isinstance(source, type):
        name = source.__name__
        return f"{caller}() takes {kinds}, but got the class {name}. Pass an instance: {name}(...)."
    hint = " Put a dataset in a DataLoader first." if caller == "wrap" and hasattr(source, "__getitem__") else ""
    if caller == "wrap" and is_trainer(source):
        hint = " To record its run, pass it callbacks=[datafetch.TransformersMonitor()]."
    elif caller == "wrap" and type(source) is dict:
        hint = " Wrap each of its loaders, with split= and one data_fetcher for all."
    return f"{caller}() takes {kinds}, but got a {type(source).__name__}.{hint}"
