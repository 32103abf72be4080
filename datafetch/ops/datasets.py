"""Find the datasets that a dataset wraps."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset

from datafetch.values.reach import attributes_of


def inner_datasets(dataset: object) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name, item in attributes_of(dataset).items():
        if _is_dataset(item):
            found.append((name, item))
        elif type(item) in (list, tuple) and item and _is_dataset(item[0]):
            found += [(f"{name}.{at}", part) for at, part in enumerate(item)]
        elif type(item) is dict and item and _is_dataset(next(iter(item.values()))):
            found += [(f"{name}.{key}", part) for key, part in item.items()]
    return found


def _is_dataset(item: object) -> bool:
    cls = type(item)
    if issubclass(cls, Dataset):
        return True
    by_protocol = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not callable(item)
    return by_protocol and (cls.__name__ == "Dataset" or "transform" in attributes_of(item))
