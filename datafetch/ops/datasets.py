"""Find the datasets that a dataset wraps, and follow an index through them."""

from __future__ import annotations

from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from datafetch.values.reach import attributes_of

# A ConcatDataset with more parts than this is explored part by part, as its samples are loaded.
_MOST_PARTS_AT_ONCE = 32
_MOST_WRAPPERS = 16


def inner_datasets(dataset: object) -> list[tuple[str, Any]]:
    """The datasets among a dataset's attributes, each with its path."""
    found: list[tuple[str, Any]] = []
    for name, item in attributes_of(dataset).items():
        if is_dataset(item):
            found.append((name, item))
        elif type(item) in (list, tuple) and item and is_dataset(item[0]):
            found += [(f"{name}.{at}", part) for at, part in enumerate(item)]
        elif type(item) is dict and item and is_dataset(next(iter(item.values()))):
            found += [(f"{name}.{key}", part) for key, part in item.items()]
    return found


def is_dataset(item: object) -> bool:
    cls = type(item)
    if issubclass(cls, Dataset):
        return True
    by_protocol = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not callable(item)
    return by_protocol and (cls.__name__ == "Dataset" or "transform" in attributes_of(item))


def is_large_concat(dataset: Any) -> bool:
    """Whether this is a `ConcatDataset` with too many parts to look at all of them for each batch."""
    if not issubclass(type(dataset), ConcatDataset) or hasattr(type(dataset), "__getitems__"):
        return False
    is_indexed_as_usual = dataset.__class__.__getitem__ is ConcatDataset.__getitem__
    return is_indexed_as_usual and len(attributes_of(dataset).get("datasets", ())) > _MOST_PARTS_AT_ONCE


def part_of(concat: ConcatDataset[Any], index: int) -> tuple[int, int]:
    """The number of the part that holds a sample, and the sample's index in it."""
    index %= len(concat)
    part = bisect_right(concat.cumulative_sizes, index)
    return part, index - (concat.cumulative_sizes[part - 1] if part else 0)


def locate(dataset: Any, index: Any) -> tuple[tuple[int, ...], Any, int]:
    """Follow an index through any `Subset` and `ConcatDataset`.

    Returns the ids of the datasets on the way, the innermost one (`None` if the index is no number), and its index.
    """
    if not isinstance(index, int):
        return (), None, 0
    passed: tuple[int, ...] = (id(dataset),)
    while isinstance(dataset, (ConcatDataset, Subset)) and len(passed) < _MOST_WRAPPERS:
        if isinstance(dataset, ConcatDataset):
            part, index = part_of(dataset, index)
            dataset = dataset.datasets[part]
        else:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        passed += (id(dataset),)
    return passed, dataset, index


def loads_in_batches(dataset: Any) -> bool:
    """Whether a dataset loads a whole batch in one call. `Subset` has `__getitems__` even if its dataset does not."""
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def datasets_in(dataset: Any, most: int) -> list[Any]:
    """A dataset and those inside it, the outer ones first."""
    found = [dataset]
    for one in found:
        found += [inner for _, inner in inner_datasets(one)[: max(0, most - len(found))]]
    return found
