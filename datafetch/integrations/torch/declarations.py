"""What a dataset and its transforms declare about their data: columns, subjects, sample rates and box formats."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from datafetch.integrations.torch.extent import has_rows
from datafetch.values.arrays import numbers_of
from datafetch.values.containers import short_items
from datafetch.values.fields.roles import has_word, is_sample_rate
from datafetch.values.fields.subjects import GROUPS, subject_noun, subject_number
from datafetch.values.reach import attributes_of

_MOST_OBJECTS, _MOST_PARTS, _MOST_COLUMNS = 512, 32, 1024


def _objects(loader: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The class name and attributes of the dataset, the collator and what they hold, nearest first."""
    waiting, seen = [loader.dataset, loader.collate_fn], set[int]()
    for one in waiting:
        if id(one) in seen or isinstance(one, type | ModuleType) or len(seen) >= _MOST_OBJECTS:
            continue
        seen.add(id(one))
        if type(one) in (list, tuple, dict):
            items = short_items(one, _MOST_PARTS)
        else:
            attributes = one.keywords if isinstance(one, functools.partial) else attributes_of(one)
            yield type(one).__name__, attributes
            items = list(attributes.values())
        waiting += [item for item in items if not (isinstance(item, str | int | float | None) or hasattr(item, "ndim"))]


def sample_rates(loader: Any) -> dict[str, int]:
    """The rates that the pipeline's objects were set up for, such as `{"MelSpectrogram.sample_rate": 16000}`."""
    found = {}
    for owner, attributes in _objects(loader):
        for name, item in attributes.items():
            if isinstance(name, str) and is_sample_rate(name, item):
                found[f"{owner}.{name}"] = int(item)
    return found


def longest_sound(loader: Any) -> int | None:
    """How many samples a feature extractor such as Whisper's takes of a recording."""
    limits = (one.get("n_samples") for owner, one in _objects(loader) if owner.endswith("FeatureExtractor"))
    return next((limit for limit in limits if type(limit) is int), None)


def box_formats(loader: Any) -> list[str]:
    """The formats in the `bbox_params` of albumentations. AlbumentationsX calls them `coord_format`."""
    declared = (attributes for owner, attributes in _objects(loader) if owner == "BboxParams")
    return sorted({str(one.get("format") or one.get("coord_format")) for one in declared})


def columns(loader: Any) -> dict[str, list[str]]:
    """The lists of column names that the dataset holds, by the attribute that holds each."""
    found: dict[str, list[str]] = {}
    for _, attributes in _objects(loader):
        for name, item in attributes.items():
            is_table = hasattr(type(item), "iloc") and item.ndim == 2
            is_list = isinstance(item, list | tuple | np.ndarray) or type(item).__name__ == "Index"
            if is_table or (is_list and has_word(name, ("column", "col", "feature", "predictor"))):
                names = item.columns if is_table else item
                if 0 < len(names) <= _MOST_COLUMNS and all(isinstance(one, str) for one in names):
                    found.setdefault(name, list(map(str, names)))
    return found


def subjects(loader: Any) -> dict[str, str]:
    """The `name` of the dataset's column of subjects, and as `numbers` each index's subject, in hex."""
    found = _subjects_of(loader.dataset)
    return {"name": found[0], "numbers": found[1].astype("<u4").tobytes().hex()} if found else {}


def _subjects_of(dataset: Any) -> tuple[str, np.ndarray] | None:
    if isinstance(dataset, Subset):
        whole = _subjects_of(dataset.dataset)
        return whole and (whole[0], whole[1][np.asarray(dataset.indices, np.int64)])
    if isinstance(dataset, ConcatDataset):
        first = _subjects_of(dataset.datasets[0])
        parts = [first, *map(_subjects_of, dataset.datasets[1:])] if first else [None]
        known = [part for part in parts if part]
        return (known[0][0], np.concatenate([part[1] for part in known])) if len(known) == len(parts) else None
    candidates = sorted(_subject_columns(dataset), key=lambda pair: subject_noun(pair[0]) in GROUPS)
    for name, column in candidates:
        number = functools.cache(functools.partial(subject_number, name))
        numbers = np.array([number(one) if isinstance(one, str | int | float) else 0 for one in column], np.uint32)
        if numbers.any():
            return name, numbers
    # A wrapper that only adds a transform.
    inner = [item for item in attributes_of(dataset).values() if isinstance(item, Subset)]
    return _subjects_of(inner[0]) if len(inner) == 1 and len(inner[0]) == len(dataset) else None


def _subject_columns(dataset: Any) -> Iterator[tuple[str, list[Any]]]:
    size = len(dataset)
    for name, item in attributes_of(dataset).items():
        if not has_rows(item) or not 0 < len(item) == size:
            continue
        is_array = type(item) not in (list, tuple)
        if hasattr(item, "columns"):
            yield from ((key, item[key].tolist()) for key in item.columns if isinstance(key, str) and subject_noun(key))
        elif not is_array and type(item[0]) is dict:
            keys = [key for key in item[0] if isinstance(key, str) and subject_noun(key)]
            yield from ((key, [row.get(key) for row in item]) for key in keys)
        elif subject_noun(name) and (not is_array or item.ndim == 1):
            yield name, numbers_of(item).tolist() if is_array else list(item)
