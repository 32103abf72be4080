"""Spare a batch its pass for NaN and inf, by reading each sample while it is still in the processor's caches."""

from __future__ import annotations

from sys import getrefcount
from typing import Any

import torch
from torch.utils.data._utils import collate as stock

from datafetch.values.native import surely_finite
from datafetch.values.walk import Path

# Asking whether a smaller tensor is untouched takes longer than reading it again.
_FEWEST_NUMBERS = 1 << 15
_users_of_storage: Any = getattr(torch._C, "_storage_Use_Count", None)


def can_vouch(collate: Any) -> bool:
    """Only torch's own collation is known to copy numbers and do no more."""
    stacks = stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn
    return collate is stock.default_collate and stacks and _users_of_storage is not None


class Vouching:
    """Trusts only a tensor that nothing but its sample holds. For any other, the batch is read as a whole."""

    def __init__(self) -> None:
        self._finite: dict[int | str, list[tuple[Any, int]]] = {}  # by key, each sample's tensor and its version then

    def saw(self, sample: Any) -> None:
        """A sample that is ready for collation."""
        if type(sample) is dict:
            for key in sample:
                if type(key) is str:
                    self._saw(sample, key)
        elif type(sample) is tuple:
            for at in range(len(sample)):
                self._saw(sample, at)

    def _saw(self, sample: Any, key: Any) -> None:
        # One reference is the sample's, and one is the argument.
        if getrefcount(sample[key]) == 2 and surely_finite(sample[key], _FEWEST_NUMBERS):
            try:
                seen = sample[key], sample[key]._version
            except RuntimeError:
                return  # an inference tensor has no version
            self._finite.setdefault(key, []).append(seen)

    def paths(self, samples: list[Any]) -> set[Path]:
        """The fields that are about to be stacked from finite tensors. Only `samples` may hold the samples."""
        finite, self._finite = self._finite, {}
        if (
            not finite
            or len(set(map(type, samples))) != 1
            or isinstance(samples[0], tuple(stock.default_collate_fn_map))
        ):
            return set()
        for at in range(len(samples)):
            if getrefcount(samples[at]) != 2:
                return set()
        return {(key,) for key, seen in finite.items() if _untouched(seen, samples, key)}


def _untouched(seen: list[tuple[Any, int]], samples: list[Any], key: Any) -> bool:
    """The version counts writes through torch. Memory that NumPy has seen is not resizable."""
    if len(seen) != len(samples):
        return False
    for (tensor, version), sample in zip(seen, samples, strict=True):
        storage = tensor.untyped_storage()
        # The two are the tensor and `storage`.
        is_alone = storage.resizable() and not storage.is_shared() and _users_of_storage(storage._cdata) == 2
        held: Any = sample.get(key) if type(sample) is dict else sample[key]
        if not (is_alone and held is tensor and tensor._version == version):
            return False
    return True
