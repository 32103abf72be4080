"""Find what an iterable of batches is made of: loaders, datasets, and the further iterables between them."""

from __future__ import annotations

import inspect
import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from datafetch.frames import local_values
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.datasets import is_dataset
from datafetch.ops.proxy import unproxied
from datafetch.values.arrays import is_array
from datafetch.values.containers import short_items
from datafetch.values.packages import is_user_code
from datafetch.values.reach import all_attributes

_MOST_PARTS = 128
# A longer container holds samples or batches.
_MOST_ITEMS = 32
_NO_PARTS = (str, bytes, Mapping, io.IOBase, nn.Module, Sampler, _BaseDataLoaderIter, type)


class Contents(NamedTuple):
    loaders: list[Any]  # the `DataLoader`s
    datasets: list[Any]  # the map-style datasets outside those
    parts: dict[str, Any]  # the iterable itself and those inside it, by the name that their ops' places begin with


def is_iterable_of_batches(source: Any) -> bool:
    """Whether this is an iterable that is neither a `DataLoader` nor a dataset. What can be indexed is a dataset."""
    if torch_loader(source) is not None or isinstance(source, type | str | bytes | Mapping | io.IOBase | nn.Module):
        return False
    # WebDataset's loader is a dataset by its class.
    if any(cls.__name__ == "WebLoader" for cls in type(source).__mro__):
        return True
    return isinstance(source, Iterable) and not isinstance(source, Dataset) and not _is_indexable(source)


def counts_its_own_epochs(source: Any) -> bool:
    """Whether this may be another framework's loader, such as grain's, of which one iteration is the whole run."""
    if not is_iterable_of_batches(source) or is_user_code(type(source).__module__):
        return False
    contents = contents_of(source)
    held = (item for part in contents.parts.values() for item in _held_by(part))
    return not contents.loaders and not any(issubclass(type(item), Sampler) for item in held)


def contents_of(*roots: Any) -> Contents:
    """Search some iterables' attributes, nearest first. None of their code runs."""
    contents, kinds = Contents([], [], {}), Counter[str]()
    seen, waiting = set(map(id, roots)), deque(roots)
    while waiting and len(contents.parts) < _MOST_PARTS:
        part = waiting.popleft()
        kind = type(part).__name__.lstrip("_") if contents.parts else ""
        contents.parts[f"{kind}.{kinds[kind]}" if kinds[kind] else kind] = part
        kinds[kind] += 1
        named = all_attributes(part).get("dataset")
        for item in _held_by(part):
            loader = torch_loader(item)
            item = item if loader is None else loader
            if id(item) in seen:
                continue
            seen.add(id(item))
            if loader is not None:
                contents.loaders.append(loader)
            elif (is_dataset(item) or (item is named and _is_indexable(item))) and not issubclass(
                type(item), IterableDataset
            ):
                contents.datasets.append(item)
            elif _is_part(item):
                waiting.append(item)
    return contents


def _held_by(part: Any) -> Iterator[Any]:
    frame = part.gi_frame if inspect.isgenerator(part) else None
    for held in list((local_values(frame) if frame else all_attributes(part)).values()):
        items = short_items(held, _MOST_ITEMS) if type(held) in (list, tuple, dict) else [held]
        for item in map(unproxied, items):
            yield item.__self__ if inspect.ismethod(item) else item


def _is_indexable(item: Any) -> bool:
    return hasattr(type(item), "__getitem__") and hasattr(type(item), "__len__")


def _is_part(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, _NO_PARTS) or is_array(item) or callable(item) or hasattr(kind, "__setitem__"):
        return False
    is_iterable = hasattr(kind, "__iter__") or hasattr(kind, "__next__")
    return is_iterable and (inspect.isgenerator(item) or bool(all_attributes(item)))
