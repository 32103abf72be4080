"""Tell what kind of source a function was given, and get and instrument its loaders. This needs no Lightning."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from datafetch.integrations import transformers
from datafetch.integrations.iterables.contents import is_iterable_of_batches
from datafetch.integrations.iterables.instrument import instrument_iterable
from datafetch.integrations.lightning.packages import is_datamodule
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import instrumentation_of
from datafetch.integrations.torch.loader import instrument_loader
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.declared import keep_apart
from datafetch.records.stages import SPLITS, split_named, split_of, unknown
from datafetch.session.observers import Fetcher, Observers
from datafetch.values.fields.roles import words_of

# A bare dataset has no batches; this many samples count as one.
_DATASET_BATCH = 8
_KINDS = (
    "a LightningDataModule, a DataLoader or a Dataset, an iterable of batches, a dict of them by split, or a Trainer"
)

# For each split, the function that gives its loaders.
Splits = dict[str, Callable[[], list[Any]]]


def built(source: Any) -> Any:
    """The source itself or, if it is a function or a class, what that builds."""
    is_factory = isinstance(source, type | functools.partial) or inspect.isroutine(source)
    return source() if is_factory else source


def is_loader(source: Any) -> bool:
    return torch_loader(source) is not None or is_iterable_of_batches(source)


def has_splits(source: Any) -> bool:
    """Whether a source that is no datamodule names its splits itself."""
    return isinstance(source, dict) or transformers.is_trainer(source)


def as_split(source: Any, split: str | None) -> str | None:
    """A user's `split=`, which for a source with `has_splits` may be spelt in any of the usual ways."""
    return None if split is None else split_of((has_splits(source) and split_named(str(split))) or split)


def splits_of(caller: str, source: Any, note: Callable[[str], None]) -> Splits:
    """The splits of a dict of sources or of transformers' Trainer."""
    if not isinstance(source, dict):
        return transformers.loaders_by_split(source)
    found: dict[str, list[Any]] = {}
    for key, item in source.items():
        # Hugging Face datasets have splits such as "validation_matched" and "train_sft".
        name = str(getattr(key, "value", key))
        split = next(filter(None, map(split_named, (name, *words_of(name)))), None)
        if split is None and type(source) is dict:
            raise ValueError(f"{caller}() takes a dict as sources by split. {unknown('split', key, SPLITS)}")
        if split is None:
            note(f"{name!r} was left out, as it is not the name of a split. Pass it as one of: {', '.join(SPLITS)}.")
        elif item is not None:
            found.setdefault(split, []).extend(loader_of(caller, one) for one in _sources_in(item))
    if not found:
        raise ValueError(f"{caller}() got a {type(source).__name__} with no source under {', '.join(SPLITS)}.")
    return {split: functools.partial(list, found[split]) for split in SPLITS if split in found}


def _sources_in(item: Any) -> list[Any]:
    """A split may have a list or a dict of loaders or datasets. Any other list is a dataset."""
    items = list(item.values()) if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else []
    are_sources = len(items) > 0 and (is_loader(items[0]) or isinstance(items[0], Dataset))
    return list(items) if are_sources or isinstance(item, dict) else [item]


def loader_of(caller: str, source: Any) -> Any:
    """A loader or an iterable of batches as it is, and a dataset in a loader that keeps its samples apart."""
    if is_loader(source):
        return source
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, type | str | bytes | dict) or not (isinstance(source, Dataset) or indexable):
        raise TypeError(not_a_source(caller, source, _KINDS))
    if isinstance(source, list | tuple) and source and torch_loader(source[0]) is not None:
        raise TypeError(
            f'{caller}() takes one loader, but got several. Pass each, or a dict: {{"train": ..., "val": ...}}.'
        )
    return DataLoader(source, batch_size=_DATASET_BATCH, collate_fn=keep_apart)


def instrument_any(loader: Any, instrumentation: LoaderInstrumentation, *, detached: bool = False) -> Any:
    """Instrument a `DataLoader` or another iterable of batches. Only the former can be `detached`."""
    if torch_loader(loader) is None:
        return instrument_iterable(loader, instrumentation)
    return instrument_loader(loader, instrumentation, detached=detached)


def instrumentation_in(source: Any) -> Any:
    if is_datamodule(source):
        return getattr(source, "_datafetch_instrumentation", None)
    inner = torch_loader(source)
    return instrumentation_of(source if inner is None else inner)


def observers_for(source: Any, fetcher: Fetcher, callbacks: Iterable[Any] = ()) -> Observers:
    """The observers that a source already has, if any, together with these."""
    instrumentation = instrumentation_in(source)
    if instrumentation is None:
        return Observers(fetcher, callbacks)
    joined: Observers = instrumentation.sink.joined_by(fetcher, callbacks)
    return joined


def not_a_source(caller: str, source: object, kinds: str) -> str:
    """The message for a source that is none of the `kinds` that the function `caller` takes."""
    if isinstance(source, type):
        name = source.__name__
        return f"{caller}() takes {kinds}, but got the class {name}. Pass an instance: {name}(...)."
    hint = " Put a dataset in a DataLoader first." if caller == "wrap" and hasattr(source, "__getitem__") else ""
    if caller == "wrap" and transformers.is_trainer(source):
        hint = " To record its run, pass it callbacks=[datafetch.TransformersMonitor()]."
    elif caller == "wrap" and type(source) is dict:
        hint = " Wrap each of its loaders, with split= and one data_fetcher for all."
    return f"{caller}() takes {kinds}, but got a {type(source).__name__}.{hint}"
