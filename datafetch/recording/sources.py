"""Find the file that a sample came from."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from datafetch.ops.datasets import inner_datasets
from datafetch.values.arrays import is_image, is_tensor
from datafetch.values.reach import attributes_of
from datafetch.values.walk import leaves

_FILE = re.compile(r"[^\n]{0,1000}[^\s.]\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,5}")
_NAMES_FILES = re.compile(r"path|file|__key__|url", re.IGNORECASE)
_NAMES_TARGETS = re.compile(r"mask|label|target|annot|seg|text|caption|sentence", re.IGNORECASE)
_REINDEXING = (ConcatDataset, Subset)


def locate(dataset: Any, index: Any) -> tuple[tuple[int, ...], Any, int]:
    """The ids of the datasets that an index passes through, the innermost of them, and the index that it gets."""
    if not isinstance(index, int):
        return (), None, 0
    ids: tuple[int, ...] = (id(dataset),)
    while isinstance(dataset, _REINDEXING) and len(ids) < 16:
        if isinstance(dataset, ConcatDataset):
            index %= len(dataset)
            part = bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        ids += (id(dataset),)
    return ids, dataset, index


class Sources:
    """Looks up files in the lists that datasets keep."""

    def __init__(self) -> None:
        self._ways: dict[int, tuple[str, Any]] = {}

    def listed(self, dataset: Any, index: int) -> str | None:
        if id(dataset) not in self._ways:
            self._ways[id(dataset)] = _way_to_files(dataset)
        way, how = self._ways[id(dataset)]
        if way == "list":
            row = getattr(dataset, how)[index]
            # torchvision's (path, class) is by far the commonest.
            return (
                row[0]
                if type(row) is tuple and type(row[0]) is str
                else _file_in(row, named=bool(_NAMES_FILES.search(how)))
            )
        if way == "column":
            return str(attributes_of(dataset)[how[0]][how[1]].iloc[index])
        if way == "inner":
            inner, positions = how
            index = int(attributes_of(dataset)[positions][index]) if positions else index
            return self.listed(*locate(inner, index)[1:])
        return None


def _way_to_files(dataset: Any) -> tuple[str, Any]:
    size, attributes = len(dataset), attributes_of(dataset)
    aligned = {
        name: item
        for name, item in sorted(attributes.items(), key=lambda pair: bool(_NAMES_TARGETS.search(pair[0])))
        if (isinstance(item, list | tuple | np.ndarray) or is_tensor(item) or _is_table(item))
        and getattr(item, "ndim", 1) > 0
        and len(item) == size
    }
    for name, item in aligned.items():
        if _is_table(item):
            for column in sorted(item.columns, key=lambda column: bool(_NAMES_TARGETS.search(str(column)))):
                if _file_in(item[column].iloc[0], named=bool(_NAMES_FILES.search(str(column)))):
                    return "column", (name, column)
        elif all(_file_in(item[at], named=bool(_NAMES_FILES.search(name))) for at in (0, size // 2, size - 1)):
            return "list", name
    inner = inner_datasets(dataset)
    if len(inner) == 1:
        positions = next((name for name in aligned if re.search("ind(ex|ices)|idx", name)), None)
        if positions or len(inner[0][1]) == size:
            return "inner", (inner[0][1], positions)
    return "none", None


def _is_table(item: object) -> bool:
    return type(item).__name__ == "DataFrame" and hasattr(item, "iloc")


def _file_in(row: Any, *, named: bool = False) -> str | None:
    if isinstance(row, os.PathLike):
        return str(os.fspath(row))
    if isinstance(row, str):
        return str(row) if (named and row) or _FILE.fullmatch(row) else None
    if isinstance(row, Mapping):
        keys = sorted(row, key=lambda key: bool(_NAMES_TARGETS.search(str(key))))
        found = (
            _file_in(row[key], named=bool(_NAMES_FILES.search(str(key)))) for key in keys if "text" not in str(key)
        )
        return next(filter(None, found), None)
    if isinstance(row, Sequence) and not isinstance(row, bytes):
        return next(
            filter(None, (_file_in(item, named=named) for item in row[:2] if isinstance(item, str | os.PathLike))), None
        )
    return None


def opened_images(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if is_image(leaf) and hasattr(leaf, "filename")]


def opened_file(images: list[Any]) -> str | None:
    """The file that the first of some images was opened from."""
    return next((os.fsdecode(image.filename) for image in images if getattr(image, "filename", None)), None)


def named_file(value: Any) -> str | None:
    """The file or name that a sample carries as a field."""
    found = [
        (path[-1] != "__key__", str(leaf))
        for path, leaf in leaves(value)
        if isinstance(leaf, os.PathLike)
        or (isinstance(leaf, str) and (_NAMES_FILES.search(str(path[-1:])) or _is_path(leaf)))
        for path in [path or ("",)]
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _is_path(text: str) -> bool:
    return os.sep in text and " " not in text and bool(_FILE.fullmatch(text))
