"""What the checks need to know of a loader and its dataset, besides their samples."""

from __future__ import annotations

import dis
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset

from datafetch.incidents.cgroups import usable_cores
from datafetch.integrations.torch.declarations import box_formats, columns, longest_sound, sample_rates, subjects
from datafetch.integrations.torch.distributed import replicas_of, world_size
from datafetch.integrations.torch.extent import extent_of, order_of
from datafetch.interrupts import ignoring
from datafetch.ops.datasets import datasets_in, inner_datasets
from datafetch.ops.declared import Stages, keep_apart
from datafetch.ops.description import name_of
from datafetch.values.fields.roles import has_word
from datafetch.values.packages import is_from
from datafetch.values.reach import attributes_of
from datafetch.values.state.open_files import read_positions

_CLASS_WORDS = {"class", "label", "category", "cat", "cls", "tag", "word", "stoi", "vocab", "vocabulary"}
_COUNT_WORDS = {"count", "counter", "freq", "frequency", "size", "num", "weight"}
_SURE_MAP = re.compile(r"(class|label)(_to_(idx|index|id)|2id|_map)")
_LISTS = ("classes", "class_names")
_MOST_DATASETS, _MOST_CLASSES = 256, 25_000
_FACTS_OF_A_DRY_RUN = {
    "extent": extent_of,
    "columns": columns,
    "subjects": subjects,
    "sample_rates": sample_rates,
    "longest_sound": longest_sound,
    "box_formats": box_formats,
}


def facts_of(loader: Any, trainer: Any) -> dict[str, Any]:
    """The facts of a loader. Capture files hold them, so their keys are fixed."""
    dataset = getattr(loader, "dataset", None)
    facts: dict[str, Any] = {
        "stream": dataset is None or isinstance(dataset, IterableDataset),
        "bare": getattr(loader, "collate_fn", None) is keep_apart,
        "workers": getattr(loader, "num_workers", 0),
        "precision": "64" if torch.get_default_dtype() is torch.float64 else str(getattr(trainer, "precision", "")),
        "overfits": bool(getattr(trainer, "overfit_batches", 0)),
        "world_size": world_size(),
        "cores": usable_cores(),
        "rehearsal": getattr(trainer, "is_stand_in", False),
        # seed_everything() gives every rank the same seed, unless it is asked to tell workers apart.
        "seeded_alike": getattr(trainer, "launch_seed", os.environ.get("PL_GLOBAL_SEED")) == str(torch.initial_seed()),
    }
    if loader is None:
        facts["no_loader"] = True
    if _ignores_index(dataset):
        facts["ignores_index"] = True
    with ignoring():
        facts["order"] = {} if facts["stream"] else order_of(loader)
    with ignoring():
        facts["class_maps"] = _class_maps(dataset)
    with ignoring():
        if facts["world_size"] > 1:
            facts["replicas"] = replicas_of(loader, datasets_in(dataset, _MOST_DATASETS))
    with ignoring():
        facts["collate"] = _collator_name(loader.collate_fn)
    # These take time that grows with the dataset, which a training run must not pay.
    for name, read in _FACTS_OF_A_DRY_RUN.items() if facts["rehearsal"] else ():
        with ignoring():
            facts[name] = read(loader)
    if isinstance(dataset, ConcatDataset):
        # A part that is given twice is repeated on purpose.
        parts, ends = (attributes_of(dataset).get(name, ()) for name in ("datasets", "cumulative_sizes"))
        facts["parts"] = list(map(int, ends)) if len(set(map(id, parts))) == len(parts) <= _MOST_DATASETS else []
    if facts["rehearsal"] and callable(getattr(type(dataset), "set_epoch", None)):
        facts["has_set_epoch"] = True
    if facts["rehearsal"] and facts["workers"] > 1:
        locks = (item for one in datasets_in(dataset, _MOST_DATASETS) for item in attributes_of(one).values())
        facts["has_lock"] = any(type(item).__module__ == "multiprocessing.synchronize" for item in locks)
        facts["open_files"] = read_positions()
    return facts


def _collator_name(collate: Any) -> str:
    """The name of a loader's collate function, or nothing for torch's own and ours."""
    collate = collate.collate if isinstance(collate, Stages) else collate
    return "" if collate is None or is_from(collate, "torch.utils.data", "datafetch") else name_of(collate)


def _ignores_index(dataset: Any) -> bool:
    """Whether `__getitem__` never reads its argument, as in a queue of patches or a dataset that draws at random."""
    code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
    if code is None or code.co_argcount != 2 or isinstance(dataset, IterableDataset):
        return False
    operands = [step.argval for step in dis.get_instructions(code)]
    return not any(code.co_varnames[1] in (one if isinstance(one, tuple) else (one,)) for one in operands)


def _class_maps(dataset: Any) -> list[dict[str, int]]:
    """The different maps from class names to numbers that a dataset and those inside it hold."""
    datasets, maps = [dataset], []
    for one in datasets:
        found = _class_map(attributes_of(one))
        if found and found not in maps:
            maps.append(found)
        # The search ends at a wrapper with a map of its own, as that may renumber the classes of those inside it.
        elif not found and len(datasets) < _MOST_DATASETS:
            datasets += [inner for _, inner in inner_datasets(one)[:_MOST_DATASETS]]
    return maps


def _class_map(attributes: dict[str, Any]) -> dict[str, int] | None:
    maps = [item for name, item in attributes.items() if has_word(name, _CLASS_WORDS) and _is_class_map(name, item)]
    if maps:
        return {str(name): int(number) for name, number in maps[0].items()}
    # scikit-learn's encoders, timm's readers and the features of Hugging Face's datasets hold theirs one level down.
    inside = list(map(attributes_of, attributes.values()))
    if maps := [item for held in inside if _is_class_map("class_to_idx", item := held.get("class_to_idx"))]:
        return {str(name): int(number) for name, number in maps[0].items()}
    features = attributes_of(attributes.get("_info")).get("features")
    labels = [
        one for one in (features.values() if isinstance(features, dict) else ()) if type(one).__name__ == "ClassLabel"
    ]
    lists = [*map(attributes.get, _LISTS), *(held.get("classes_") for held in inside)]
    lists += [attributes_of(one).get("names") for one in labels if len(labels) == 1]
    for names in lists:
        if isinstance(names, list | tuple | np.ndarray) and len(names) and isinstance(names[0], str):
            return {str(name): at for at, name in enumerate(names)}
    return None


def _is_class_map(name: str, item: Any) -> bool:
    """Whether it gives each class a number, and not, say, a count."""
    is_sure = bool(_SURE_MAP.fullmatch(name))
    # Any other mapping may be a file or a database, which we must not read.
    if not isinstance(item, Mapping if is_sure else dict) or not 0 < len(item) <= _MOST_CLASSES:
        return False
    if not all(isinstance(number, int) for number in item.values()):
        return False
    is_dense = len(set(item.values())) == len(item) >= max(item.values())
    return is_sure or (is_dense and not has_word(name, _COUNT_WORDS) and isinstance(next(iter(item)), str))
