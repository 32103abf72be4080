"""The standard keys of a sample, an op that applies to some keys only, and the default collation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any

from torch import nn
from torch.utils.data import default_collate

from datafetch.pickling import public, stored


@public
class DataKeys(StrEnum):
    """The standard keys of a sample. Each equals its lower-case string."""

    INPUT = "input"
    TARGET = "target"
    METADATA = "metadata"
    PREDS = "preds"


@public
class ApplyToKeys(nn.Module):
    """An op that applies other ops to some keys of a sample, and returns a new dict.

    Args:
        keys: One key or several. With several, the ops get one list of the values and must return as many.
            Keys that a sample lacks are skipped.
        *ops: The callables to apply, in order. They are kept in the list `transforms`.

    Raises:
        TypeError: If an op is not callable, or a sample is not a mapping.
        ValueError: If the ops return another number of values than they got.
    """

    def __init__(self, keys: str | Iterable[str], *ops: Callable[[Any], Any]) -> None:
        super().__init__()
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        self.transforms = list(ops)
        for position, op in enumerate(ops):
            if not callable(op):
                raise TypeError(f"ApplyToKeys takes its ops one by one, as callables, but got {op!r}.")
            if isinstance(op, nn.Module):
                self.add_module(str(position), op)

    def forward(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(sample, Mapping):
            raise TypeError(
                f"ApplyToKeys needs a mapping with the keys {list(map(str, self.keys))}, but got a "
                f"{type(sample).__name__}. Return a dict from load_sample, or use DatasetInput."
            )
        keys = [key for key in self.keys if key in sample]
        if not keys:
            return dict(sample)
        value = sample[keys[0]] if len(keys) == 1 else [sample[key] for key in keys]
        for op in self.transforms:
            value = op(value)
        outputs = [value] if len(keys) == 1 else value
        if not hasattr(outputs, "__len__") or len(outputs) != len(keys):
            raise ValueError(f"The ops of ApplyToKeys must return one value for each of {list(map(str, keys))}.")
        return {**sample, **dict(zip(keys, outputs, strict=True))}

    def extra_repr(self) -> str:
        return f"keys={list(map(str, self.keys))}"


@stored
def collate_with_metadata(samples: list[Any]) -> Any:
    """Collate as torch does, except that `metadata` stays a list with one item for each sample."""
    key = DataKeys.METADATA.value
    if not isinstance(samples[0], Mapping) or not any(key in sample for sample in samples):
        return default_collate(samples)
    batch = default_collate([{name: item for name, item in sample.items() if name != key} for sample in samples])
    batch[key] = [sample.get(key) for sample in samples]
    return batch
