"""What the checks need to know of a loader and its dataset, besides their samples."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset

from datafetch.tap.declared import keep_apart
from datafetch.tap.discovery import inner_datasets
from datafetch.tap.trainers import world_size
from datafetch.values.reach import attributes_of

_MAPS = (
    "class_to_idx",
    "class_to_index",
    "class_to_id",
    "label2id",
    "label_to_id",
    "label_to_idx",
    "class_map",
    "label_map",
)
_LISTS = ("classes", "class_names")
_MOST_DATASETS = 64


def facts_of(loader: Any, trainer: Any) -> dict[str, Any]:
    dataset = getattr(loader, "dataset", None)
    facts = {
        "stream": dataset is None or isinstance(dataset, IterableDataset),
        "bare": getattr(loader, "collate_fn", None) is keep_apart,
        "workers": getattr(loader, "num_workers", 0),
        "precision": str(getattr(trainer, "precision", "")),
        "world_size": world_size(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "rehearsal": getattr(trainer, "is_stand_in", False),
        # seed_everything() gives every rank the same seed, unless it is asked to tell workers apart.
        "seeded_alike": getattr(trainer, "launch_seed", os.environ.get("PL_GLOBAL_SEED")) == str(torch.initial_seed()),
    }
    with suppress(Exception):
        facts["class_maps"] = list(_class_maps(dataset))
    return facts


def _class_maps(dataset: Any) -> Iterator[dict[str, int]]:
    datasets, given = [dataset], []
    for one in datasets:
        attributes = attributes_of(one)
        found: Any = next((attributes[name] for name in _MAPS if isinstance(attributes.get(name), Mapping)), None)
        names = next((attributes[name] for name in _LISTS if isinstance(attributes.get(name), list | tuple)), None)
        if found is None and names and isinstance(names[0], str):
            found = {name: at for at, name in enumerate(names)}
        if found and found not in given and all(isinstance(number, int) for number in found.values()):
            given.append(found)
            yield {str(name): int(number) for name, number in found.items()}
        # A wrapper with a map of its own may renumber the classes below it.
        elif not found and len(datasets) < _MOST_DATASETS:
            datasets += [inner for _, inner in inner_datasets(one)]
