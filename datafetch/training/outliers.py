"""Note what is new about each batch, so that a step which fails can be put down to a sample."""

from __future__ import annotations

import math
import re
from collections import UserDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from datafetch.values.arrays import host_numbers

_WHOLE_NUMBERS = {torch.int64, torch.int32, torch.int16, torch.int8}
_MOST_FIELDS, _MOST_SIZES, _DEEPEST = 32, 16, 3
# Of a larger field, such as a batch of masks, the range takes too long to find for every batch.
_MOST_NUMBERS = 1 << 20
# Up to this many numbers, Python finds the range sooner than NumPy can be called.
_FEW_NUMBERS = 64
# Records fall often in a run's first batches, and all the time in a field of running numbers or of sorted lengths.
_FEWEST_BATCHES, _MOST_RECORDS = 4, 0.3


class Outlier(NamedTuple):
    """One way in which a batch differs from all earlier ones."""

    text: str  # such as "field 1 holds 12, where all earlier batches had 0..11"
    number: int | None  # the new value, length or size
    samples: tuple[int, ...]  # the places in the batch of those responsible, where they can be told
    is_rare: bool

    def is_named_in(self, message: str) -> bool:
        return self.number is not None and bool(re.search(rf"(?<![\w.-]){self.number}(?!\w|\.\d)", message))


@dataclass(slots=True)
class _FieldBounds:
    """The bounds of one field over the batches so far."""

    dtypes: set[Any] = field(default_factory=set)
    shape: tuple[int, ...] | None = None  # the latest, which needs no second look
    least: tuple[int, ...] = ()  # the smallest and the largest size of each axis of a sample
    most: tuple[int, ...] = ()
    low: float = math.inf
    high: float = -math.inf
    records: int = 0  # how many batches went outside the bounds


class BatchBounds:
    """The bounds of a loader's batches. It keeps no batch, and looks closer only at one that goes outside them."""

    def __init__(self) -> None:
        self._fields: dict[str, _FieldBounds] = {}
        self._sizes: set[int] = set()
        self._batches = 0

    def add(self, batch: Any, size: int) -> list[Outlier]:
        """What is new about a batch of `size` samples. The size is 0 if it is not known."""
        found: list[Outlier] = []
        tensors = list(_tensors(batch, "", None, size, _DEEPEST))
        size = size or next((len(one) for _, sample, one in tensors if one.ndim and sample is None), 0)
        if size not in self._sizes and len(self._sizes) < _MOST_SIZES:
            if self._sizes:
                text = f"it has {size} sample{'s' * (size != 1)}, where earlier batches had {_span(self._sizes)}"
                found.append(Outlier(text, size, (), is_rare=len(self._sizes) <= 2))
            self._sizes.add(size)
        for name, sample, tensor in tensors:
            known = self._fields.get(name)
            if known is None:
                if len(self._fields) >= _MOST_FIELDS:
                    continue
                known = self._fields[name] = _FieldBounds()
            changes = _changes(known, tensor, sample, size, batch)
            if changes and self._batches:
                known.records += 1
                is_rare = self._batches >= _FEWEST_BATCHES and known.records <= 1 + _MOST_RECORDS * self._batches
                subject = f"the field {name}" if name else "the batch"
                found += [Outlier(f"{subject} {text}", number, places, is_rare) for text, number, places in changes]
        self._batches += 1
        return found


_Change = tuple[str, int | None, tuple[int, ...]]


def _tensors(value: Any, name: str, sample: int | None, size: int, depth: int) -> Iterator[tuple[str, int | None, Any]]:
    """Each tensor with its field's name and, in a list with an item for each sample, that sample's place."""
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not value.is_nested:
            yield name, sample, value
    elif depth and isinstance(value, list | tuple):
        is_by_sample = len(value) == size and sample is None and (bool(name) or isinstance(value[0], Mapping))
        for at, item in enumerate(value if is_by_sample else value[:_MOST_FIELDS]):
            inner = (name, at) if is_by_sample else (f"{name}.{at}" if name else str(at), sample)
            yield from _tensors(item, *inner, size, depth - 1)
    elif depth and isinstance(fields := _fields_of(value), dict):
        for key, item in fields.items():
            yield from _tensors(item, f"{name}.{key}" if name else str(key), sample, size, depth - 1)


def _fields_of(value: Any) -> Any:
    # A UserDict, such as a tokenizer's output, keeps a dict. Any other mapping may load what it is asked for.
    return value.data if isinstance(value, UserDict) else value


def _changes(known: _FieldBounds, tensor: torch.Tensor, sample: int | None, size: int, batch: Any) -> list[_Change]:
    changes: list[_Change] = []
    own = () if sample is None else (sample,)
    if (dtype := tensor.dtype) not in known.dtypes:
        if known.dtypes:
            changes.append((f"is {dtype}, where it was {', '.join(sorted(map(str, known.dtypes)))}", None, own))
        known.dtypes.add(dtype)
    if (shape := tensor.shape) != known.shape:
        known.shape = shape
        changes += _shape_changes(known, tensor, own, size, batch)
    is_wanted = dtype in _WHOLE_NUMBERS and 0 < (count := tensor.numel()) <= _MOST_NUMBERS
    if is_wanted and (numbers := host_numbers(tensor)) is not None:
        if count <= _FEW_NUMBERS:
            listed = numbers.ravel().tolist()
            low, high = min(listed), max(listed)
        else:
            low, high = int(numbers.min()), int(numbers.max())
        if low < known.low or high > known.high:
            if known.low <= known.high:
                changes += _value_changes(known, numbers, (low, high), own, size)
            known.low, known.high = min(low, known.low), max(high, known.high)
    return changes


def _value_changes(
    known: _FieldBounds, numbers: np.ndarray, ends: tuple[int, int], own: tuple[int, ...], size: int
) -> Iterator[_Change]:
    for value in {*ends}:
        if not known.low <= value <= known.high:
            by_row = not own and numbers.shape[:1] == (size,)
            rows = np.flatnonzero((numbers == value).reshape(size, -1).any(1)).tolist() if by_row else own
            yield f"holds {value}, where all earlier batches had {known.low}..{known.high}", value, tuple(rows)


def _shape_changes(
    known: _FieldBounds, tensor: torch.Tensor, own: tuple[int, ...], size: int, batch: Any
) -> list[_Change]:
    is_stacked = not own and tensor.shape[:1] == (size,)
    shape, least, most = tuple(tensor.shape[is_stacked:]), known.least, known.most
    if len(shape) != len(most):
        known.least = known.most = shape
        return [(f"has the shape {tuple(tensor.shape)}, with another number of axes", None, own)] if most else []
    known.least, known.most = tuple(map(min, least, shape)), tuple(map(max, most, shape))
    changes: list[_Change] = []
    for axis, (length, low, high) in enumerate(zip(shape, least, most, strict=True)):
        if not low <= length <= high:
            places = _longest(tensor, axis + 1, batch) if is_stacked and length > high else own
            changes.append((f"has a length of {length}, where all earlier had {_span({low, high})}", length, places))
    return changes


def _longest(tensor: torch.Tensor, axis: int, batch: Any) -> tuple[int, ...]:
    """The samples that fill a padded axis to its end. The others end in the same padding, or begin with it."""
    fields = _fields_of(batch)
    mask = fields.get("attention_mask") if isinstance(fields, dict) else None
    has_mask = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape == tensor.shape[:2] and axis == 1
    padded: Any = mask if has_mask else tensor
    if len(padded) == 1 or host_numbers(padded) is None:
        return (0,) if len(padded) == 1 else ()
    rows = padded.detach().movedim(axis, 1).reshape(len(padded), padded.shape[axis], -1)
    if has_mask:
        return tuple(rows.flatten(1).ne(0).all(1).nonzero().flatten().tolist())
    for edge, beside in ((-1, -2), (0, 1)):
        # Padding repeats, so the longest are those whose edge differs from what stands beside it.
        is_full = (rows[:, edge] != rows[:, beside]).any(1) if rows.shape[1] > 1 else rows.new_ones(1, dtype=torch.bool)
        if not is_full.all() and is_full.any():
            is_padding = (rows[:, edge] == rows[~is_full][0, edge]).all(1)
            return tuple((~is_padding).nonzero().flatten().tolist())
    return ()


def _span(numbers: set[int]) -> str:
    return f"{min(numbers)}..{max(numbers)}" if len(numbers) > 1 else str(min(numbers))
