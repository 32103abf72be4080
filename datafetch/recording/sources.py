"""Find the file that a sample came from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from datafetch.ops.datasets import inner_datasets, is_dataset, locate
from datafetch.ops.libraries import library_of
from datafetch.values.arrays import is_image, is_tensor
from datafetch.values.fields.roles import has_word
from datafetch.values.reach import attributes_of
from datafetch.values.secrets import data_without_secrets
from datafetch.values.walk import leaves

_FILE = re.compile(r"[^\n]{0,1000}[^\s.]\.(?=\d*[A-Za-z])[A-Za-z0-9]{1,5}|\w+://\S+")
_FILE_WORDS = {"path", "file", "filename", "filepath", "fname", "imgpath", "url"}
_TARGET_WORDS = {"mask", "label", "target", "annotation", "annot", "seg", "segmentation", "text", "caption", "sentence"}


def _names_files(name: object) -> bool:
    return name == "__key__" or has_word(str(name), _FILE_WORDS)


def _names_targets(name: object) -> bool:
    return has_word(str(name), _TARGET_WORDS)


class FileLists:
    """Looks up a sample's file in the list or table of files that its dataset keeps."""

    def __init__(self) -> None:
        self._ways: dict[int, tuple[str, Any]] = {}

    def file_of(self, dataset: Any, index: int) -> str | None:
        found = self._listed(dataset, index)
        return found and data_without_secrets(found)

    def _listed(self, dataset: Any, index: int) -> str | None:
        if id(dataset) not in self._ways:
            self._ways[id(dataset)] = _way_to_files(dataset)
        way, how = self._ways[id(dataset)]
        if way == "helper":
            dataset, (way, how) = how
        if way == "library":
            found: str | None = how(index)
            return found
        if way == "list":
            row = getattr(dataset, how)[index]
            # torchvision's (path, class) is by far the commonest.
            is_pair = type(row) is tuple and type(row[0]) is str and type(row[-1]) is int
            return row[0].strip() if is_pair else _file_in(row, named=_names_files(how))
        if way == "column":
            return str(attributes_of(dataset)[how[0]][how[1]].iloc[index])
        if way == "inner":
            inner, positions = how
            index = int(attributes_of(dataset)[positions][index]) if positions else index
            return self._listed(*locate(inner, index)[1:])
        return None


def _way_to_files(dataset: Any, size_of_all: int | None = None) -> tuple[str, Any]:
    """Where a dataset keeps its files: a "list", a table's "column", an "inner" dataset, its "library", or "none".

    They may also be in a "helper" of the dataset. That is searched in the same way, for a list of `size_of_all` files.
    """
    if finder := library_of(type(dataset)).file_finder(dataset):
        return "library", finder
    size, attributes = len(dataset) if size_of_all is None else size_of_all, attributes_of(dataset)
    aligned = {
        name: item
        for name, item in sorted(attributes.items(), key=lambda pair: _names_targets(pair[0]))
        if (isinstance(item, list | tuple | np.ndarray) or is_tensor(item) or _is_table(item))
        and getattr(item, "ndim", 1) > 0
        and len(item) == size
    }
    for name, item in aligned.items():
        if _is_table(item):
            for column in sorted(item.columns, key=_names_targets):
                if _file_in(item[column].iloc[0], named=_names_files(column)):
                    return "column", (name, column)
        elif all(_file_in(item[at], named=_names_files(name)) for at in (0, size // 2, size - 1)):
            return "list", name
    inner = inner_datasets(dataset)
    if len(inner) == 1:
        positions = next((name for name in aligned if has_word(name, {"index", "idx"})), None)
        if positions or len(inner[0][1]) == size:
            return "inner", (inner[0][1], positions)
    # A helper that is no dataset may keep the list, as timm's readers do.
    helpers = (item for item in attributes.values() if not (callable(item) or is_dataset(item)))
    for helper in helpers if not inner and size_of_all is None else ():
        if (way := _way_to_files(helper, size))[0] in ("list", "column"):
            return "helper", (helper, way)
    return "none", None


def _is_table(item: object) -> bool:
    return type(item).__name__ == "DataFrame" and hasattr(item, "iloc")


def _file_in(row: Any, *, named: bool = False) -> str | None:
    """The file in one row of a list. Text counts if it looks like a file, or if it is `named` as one."""
    if isinstance(row, os.PathLike):
        return str(os.fspath(row))
    if isinstance(row, str):
        row = row.strip()  # a list may come from readlines()
        return row if (named and row) or _FILE.fullmatch(row) else None
    if isinstance(row, Mapping):
        keys = sorted(row, key=_names_targets)
        found = (_file_in(row[key], named=_names_files(key)) for key in keys if not has_word(str(key), {"text"}))
        return next(filter(None, found), None)
    if isinstance(row, Sequence) and not isinstance(row, bytes):
        # In a row such as (class name, path), what looks like a file comes first.
        items = [item for item in row[:2] if isinstance(item, str | os.PathLike)]
        return next(filter(None, (_file_in(item, named=sure) for sure in (False, named) for item in items)), None)
    return None


def opened_images(value: Any) -> list[Any]:
    """The PIL images in a value that came straight from `Image.open`."""
    return [leaf for _, leaf in leaves(value) if is_image(leaf) and hasattr(leaf, "filename")]


def opened_file(images: list[Any]) -> str | None:
    """The file that the first of some images was opened from."""
    return next((os.fsdecode(image.filename) for image in images if getattr(image, "filename", None)), None)


def named_file(value: Any) -> str | None:
    """The file or name that a sample carries as a field. WebDataset's key comes before any other."""
    found = None
    for path, leaf in leaves(value):
        name = path[-1] if path else ""
        if type(leaf) is str and name == "__key__":
            return leaf
        if found is None and (isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and _is_file(name, leaf))):
            found = str(leaf)
    return found


def named_files(batch: Any, size: int) -> list[str | None]:
    """The same for each sample of a collated batch."""
    lists = [(path, leaf) for path, leaf in leaves(batch) if type(leaf) in (list, tuple) and len(leaf) == size]
    names = (named_file({path[-1] if path else "": leaf[at] for path, leaf in lists}) for at in range(size))
    return [name and data_without_secrets(name) for name in names]


def shard_of(sample: Any) -> str | None:
    """The shard that a sample of WebDataset says it came from."""
    shard = sample.get("__url__") if type(sample) is dict else None
    return shard if isinstance(shard, str) else None


def _is_file(name: object, text: str) -> bool:
    return _names_files(name) or (os.sep in text and " " not in text and bool(_FILE.fullmatch(text)))
