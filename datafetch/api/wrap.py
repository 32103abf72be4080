"""Attach a fetcher to a loader or datamodule that the user already has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from datafetch.api.sources import instrument_any, instrumentation_in, not_a_source, observers_for
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.integrations.iterables.contents import is_iterable_of_batches
from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation, instrument_datamodule
from datafetch.integrations.lightning.packages import is_datamodule
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.wrappers import torch_loader
from datafetch.records.stages import split_of
from datafetch.session.callbacks import checked_callbacks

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
    earlier = instrumentation_in(source)
    if data_fetcher is None:
        data_fetcher = earlier.sink.fetcher if earlier else BaseDataFetcher()
    observers = observers_for(source, data_fetcher, callbacks)
    if is_datamodule(source):
        return cast(Source, instrument_datamodule(source, DataModuleInstrumentation(observers)))
    split = split or (earlier.split if earlier else None)
    if earlier and earlier.sink.fetcher is observers.fetcher and earlier.split == split:
        number = earlier.number
    else:
        number = observers.fetcher._session.number_loader(split or "train")
    return cast(Source, instrument_any(source, LoaderInstrumentation(observers, split, number)))


def fetcher_of(loader: Any) -> BaseDataFetcher:
    """The fetcher of a wrapped loader or datamodule, also once Fabric or Accelerate has wrapped it again."""
    instrumentation = instrumentation_in(loader)
    if instrumentation is None:
        raise ValueError(f"This {type(loader).__name__} has no fetcher. Use what datafetch.wrap(loader) returns.")
    fetcher: BaseDataFetcher = instrumentation.sink.fetcher
    return fetcher
