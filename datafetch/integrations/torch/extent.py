"""How many samples a dataset holds, and how many of them its loader can reach. No sample is loaded to find out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch.utils import data

from datafetch.integrations.accelerate import samplers_of
from datafetch.ops.datasets import inner_datasets
from datafetch.values.arrays import is_tensor, numbers_of
from datafetch.values.describe import describe
from datafetch.values.fields.marks import marks_of
from datafetch.values.fields.roles import has_word
from datafetch.values.packages import is_from
from datafetch.values.reach import attributes_of

# So many rows are marked, for the rule to see whether sample i is made of row i.
_MOST_MARKED = 32
# A longer list or dict holds rows, and a shorter one may hold columns.
_MOST_COLUMNS = 8
_LARGEST_ROW, _MOST_SOURCES = 1 << 22, 64
_LIMIT_WORDS = ("max", "limit", "debug", "subset", "first", "take", "step", "iteration", "epoch", "train", "split")
_EACH_ONCE = ("SequentialSampler", "RandomSampler", "DistributedSampler")
_LENGTH_WORDS = ("len", "length")


def extent_of(loader: Any) -> dict[str, Any]:
    """The fact "extent". Its keys are fixed, since capture files hold them."""
    dataset = loader.dataset
    batcher = loader.batch_sampler if hasattr(loader.batch_sampler, "drop_last") else loader
    extent = {"length": None, "batch_size": getattr(batcher, "batch_size", None), "drop_last": bool(batcher.drop_last)}
    with suppress(TypeError, NotImplementedError):
        extent["length"] = len(dataset)
    if isinstance(dataset, data.IterableDataset):
        if containers := dict(_containers(dataset)):
            name = max(containers, key=lambda name: len(containers[name]))
            extent["held"] = {"name": name, "rows": len(containers[name])}
    elif extent["length"] is not None:
        extent["sampler"] = _sampler_of(loader)
        if held := _rows_past_the_length(dataset):
            extent["held"] = held
        if table := _table_of(dataset):
            extent["table"] = table
        if mixture := _mixture_of(dataset):
            extent["mixture"] = mixture
    return extent


def order_of(loader: Any) -> dict[str, Any]:
    """The fact "order": whether the sampler `draws` with replacement, and the `population` if it gives each once."""
    sampler = (samplers_of(loader) or [None])[-1]
    attributes = attributes_of(sampler)
    order: dict[str, Any] = {"draws": attributes.get("replacement") is True}
    # torchdata has samplers of the same names. The length of any other may take long, or draw random numbers.
    is_known = is_from(type(sampler), "torch", "torchdata", "accelerate") and attributes.get("_num_samples") is None
    if is_known and type(sampler).__name__.removeprefix("Seedable").removeprefix("Stateful") in _EACH_ONCE:
        order["population"] = None if order["draws"] else len(loader.dataset)
    return order


def _sampler_of(loader: Any) -> dict[str, Any]:
    """Its `way` of choosing, and where that is known, the `population` that it chooses from."""
    is_plain = loader.batch_sampler is None or type(loader.batch_sampler) is data.BatchSampler
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler) if is_plain else loader.batch_sampler
    kind, attributes = type(sampler), attributes_of(sampler)
    about: dict[str, Any] = {"name": kind.__name__, "way": "custom"}
    if kind is data.SequentialSampler:
        about |= {"way": "in order", "population": len(sampler)}
    elif kind is data.RandomSampler:
        way = "drawn" if sampler.replacement else "shuffled" if len(sampler) >= len(sampler.data_source) else "limited"
        about |= {"way": way, "population": len(sampler.data_source)}
    elif kind is data.WeightedRandomSampler:
        about |= {"way": "drawn", "population": len(sampler.weights), "weightless": int((sampler.weights == 0).sum())}
    elif kind is data.SubsetRandomSampler or has_rows(sampler) or kind is range:
        about["way"] = "listed"
    elif kind is data.DistributedSampler:
        about |= {"way": "shuffled" if sampler.shuffle else "in order", "population": len(sampler.dataset)}
    replicas = attributes.get("num_replicas", attributes.get("world_size"))
    return about | ({"replicas": replicas} if type(replicas) is int else {})


def has_rows(item: Any) -> bool:
    """Whether this is a plain list or tuple, or an array, tensor or table with at least one axis."""
    is_array = isinstance(item, np.ndarray) or is_tensor(item) or hasattr(type(item), "iloc")
    return type(item) in (list, tuple) or (is_array and item.ndim > 0)


def _containers(dataset: Any) -> Iterator[tuple[str, Any]]:
    """The lists, arrays and tables that a dataset holds, and the columns inside them."""
    for name, item in attributes_of(dataset).items():
        if has_rows(item):
            yield name, item
        if type(item) in (dict, list, tuple) and len(item) <= _MOST_COLUMNS:
            columns = item.items() if type(item) is dict else enumerate(item)
            yield from ((f"{name}[{key!r}]", column) for key, column in columns if has_rows(column))


def _rows_past_the_length(dataset: Any) -> dict[str, Any] | None:
    """The container that has more rows than `__len__` says. `beside` names another that has just so many."""
    indices = None
    while type(dataset) is data.Subset:
        indices = dataset.indices if indices is None else [dataset.indices[at] for at in indices]
        dataset = dataset.dataset
    length, containers = len(dataset), dict(_containers(dataset))
    longer = {name: item for name, item in containers.items() if len(item) > length}
    if not (length and longer) or any(_has_length(inner, length) for _, inner in inner_datasets(dataset)):
        return None
    # A list of columns or of classes has no row for each sample, whatever its length.
    others = {
        name: item for name, item in containers.items() if len(item) == length and not _holds_no_samples(name, longer)
    }
    rows = max(map(len, longer.values()))
    if any(_picks_rows(item, rows) for item in others.values()):
        return None
    marks = partial(_marks, numbers=bool(others))
    aligned = {name: item for name, item in longer.items() if len(item) == rows}
    count = length if indices is None else len(indices)
    marked = {}
    for at in np.unique(np.linspace(0, count - 1, min(count, _MOST_MARKED)).astype(int)).tolist():
        row = at if indices is None else int(indices[at])
        own, later, beside = marks(aligned, row), marks(aligned, row + 1), marks(others, row)
        later |= set() if others else marks(aligned, min(row + length, rows - 1))
        marked[at] = [sorted(own - later - beside), sorted(later - own)]
    takes_the_least = "min" in getattr(getattr(type(dataset).__len__, "__code__", None), "co_names", ())
    return ({"beside": next(iter(others)), "takes_the_least": takes_the_least} if others else {}) | {
        "name": next(iter(aligned)),
        "rows": rows,
        "length": length,
        "dataset": type(dataset).__name__,
        "marks": marked,
        "counts_columns": any(hasattr(item, "columns") and item.shape[1] == length for item in aligned.values()),
        "limit": _limit_of(dataset, length, rows),
    }


def _table_of(dataset: Any) -> dict[str, Any] | None:
    """The `name` of an array or frame with a row for each sample, unless the dataset takes whole batches from it."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    held = [
        *_containers(dataset),
        *((name, one) for name, one in inner_datasets(dataset) if is_from(type(one), "datasets")),
    ]
    tables: list[dict[str, Any]] = [
        {"name": name.lstrip("."), "is_frame": not (isinstance(item, np.ndarray) or is_tensor(item))}
        for name, item in held
        if type(item) not in (list, tuple) and getattr(item, "ndim", 2) > 1 and _has_length(item, len(dataset))
    ]
    return None if hasattr(dataset, "__getitems__") else max(tables, key=lambda one: one["is_frame"], default=None)


def _picks_rows(item: Any, rows: int) -> bool:
    """Whether a container is a list of rising indices into so many rows."""
    if hasattr(item, "iloc") or (not isinstance(item[0], int | np.integer) and getattr(item, "ndim", 0) != 1):
        return False
    numbers = numbers_of(item)
    return numbers.dtype.kind in "iu" and bool(numbers.max() < rows and (np.diff(numbers) > 0).all())


def _mixture_of(dataset: Any) -> dict[str, int] | None:
    """The `rows` of the sources that `datasets` has interleaved, and how many of them are `reached`, if not all."""
    attributes = attributes_of(dataset)
    if not is_from(type(dataset), "datasets") or attributes.get("_indices") is None:
        return None
    indices, rows = attributes["_indices"].column(0).to_numpy().astype(np.int64), len(attributes["_data"])
    reached, firsts = np.unique(indices, return_index=True)
    # Each source is read in order from its start, so only a source's first row comes before the row above it.
    sources = 1 + np.count_nonzero((np.diff(reached) > 1) | (np.diff(firsts) < 0))
    is_interleaved = sources > 1 and np.count_nonzero(np.diff(indices) < 0) > sources and not reached[0]
    is_interleaved &= sources <= min(_MOST_SOURCES, len(reached) / 8)
    return {"rows": rows, "reached": len(reached)} if is_interleaved and len(reached) < rows else None


def _has_length(dataset: Any, length: int) -> bool:
    return hasattr(dataset, "__len__") and len(dataset) == length


def _holds_no_samples(name: str, longer: dict[str, Any]) -> bool:
    is_of_names = has_word(name.rpartition("[")[2], ("class", "column", "col"))
    return is_of_names or any(other.startswith(f"{name}[") for other in longer)


def _marks(containers: dict[str, Any], at: int, *, numbers: bool) -> set[int]:
    marks: set[int] = set()
    for item in containers.values():
        row = item.iloc[at] if hasattr(item, "iloc") else item[at]
        if getattr(row, "nbytes", 0) <= _LARGEST_ROW:
            is_mixed = hasattr(row, "iloc") and row.dtype.kind not in "biuf"
            marks |= marks_of(describe(row.to_dict() if is_mixed else row).fields, numbers=numbers)
    return marks


def _limit_of(dataset: Any, length: int, rows: int) -> str | None:
    """The attribute that sets the length on purpose, as a count or as a share."""
    for name, item in attributes_of(dataset).items():
        is_count = type(item) is int and item == length and (has_word(name, _LIMIT_WORDS) or _is_round(length))
        is_share = type(item) is float and min(abs(share * rows - length) for share in (item, 1 - item)) <= 1
        if is_share or (is_count and (has_word(name, _LIMIT_WORDS) or not has_word(name, ("batch", *_LENGTH_WORDS)))):
            return name
    return None


def _is_round(count: int) -> bool:
    return count % 8 == 0 or count % 10 == 0
