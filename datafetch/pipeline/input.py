"""Datasets that load their data and their samples through hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from enum import Enum
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from datafetch.pickling import public
from datafetch.pipeline.keys import DataKeys
from datafetch.pipeline.prefixes import add_split_methods, warn_of_misspellings
from datafetch.records.stages import RunningStage, running_stage_of, split_of

_HOOKS = ("load_data", "load_sample")


class _InputBase:
    """What `Input` and `IterableInput` share."""

    data: Any = None

    def __init__(self, running_stage: Any, *args: Any, **kwargs: Any) -> None:
        try:
            self.running_stage = running_stage
        except ValueError:
            raise ValueError(
                f"{type(self).__name__} takes a RunningStage first and then the data, as in "
                f"{type(self).__name__}(RunningStage.TRAINING, data), but got {str(running_stage)[:80]!r} first."
            ) from None
        if "data" in kwargs and not args:
            args = (kwargs.pop("data"),)
        if args and args[0] is not None:
            self.data = getattr(self, f"{self._split}_load_data")(*args, **kwargs)
            self._check_data()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        warn_of_misspellings(cls, _HOOKS)

    def _check_data(self) -> None:
        raise NotImplementedError

    def load_data(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the items that `load_sample` will get, given the constructor's arguments. It runs once."""
        return data

    def load_sample(self, sample: Any) -> Any:
        """Return the sample for one item of the data. It runs in the worker, each time the item is read."""
        return sample

    @property
    def running_stage(self) -> RunningStage:
        """The split that this input serves. It can be assigned."""
        return running_stage_of(self._split)

    @running_stage.setter
    def running_stage(self, stage: Any) -> None:
        self._split = split_of(stage)
        prefixed = f"{self._split}_load_sample"
        self._loader = "load_sample" if getattr(type(self), prefixed) is getattr(_InputBase, prefixed) else prefixed

    @property
    def training(self) -> bool:
        """Whether this input serves the `train` split."""
        return self._split == "train"

    @property
    def validating(self) -> bool:
        """Whether this input serves the `val` split."""
        return self._split == "val"

    @property
    def testing(self) -> bool:
        """Whether this input serves the `test` split."""
        return self._split == "test"

    @property
    def predicting(self) -> bool:
        """Whether this input serves the `predict` split."""
        return self._split == "predict"

    def __bool__(self) -> bool:
        return self.data is not None

    def _load(self, item: Any) -> Any:
        # A copy of the dicts, so that a load_sample that fills in its item leaves the stored one alone.
        load: Callable[[Any], Any] = getattr(self, self._loader)
        sample = load(_copied(item) if type(item) is dict else item)
        if type(sample) is dict:
            return {key.value if isinstance(key, Enum) else key: value for key, value in sample.items()}
        return sample


add_split_methods(_InputBase, _HOOKS)


def _copied(item: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _copied(value) if type(value) is dict else value for key, value in item.items()}


@public
class Input(_InputBase, Dataset[Any]):
    """A dataset that loads its data through two hooks, `load_data` and `load_sample`.

    A `train_`, `val_`, `test_` or `predict_` prefix overrides either hook for that split.

    Args:
        running_stage: The split that this input serves, as a `RunningStage` or a name such as `"train"`.
        *args: The data, and any further arguments of `load_data`. Without data, the input is empty and false.
        **kwargs: Keyword arguments of `load_data`.

    Attributes:
        data: What `load_data` returned.

    Raises:
        TypeError: If `load_data` returns something without a length and an index.
        ValueError: If the first argument is not a split.
    """

    def _check_data(self) -> None:
        if not (isinstance(self.data, Sized) and hasattr(self.data, "__getitem__")):
            raise TypeError(
                f"{type(self).__name__}.load_data must return something with a length and an index, but returned "
                f"a {type(self.data).__name__}. For a stream, use IterableInput."
            )

    def __getitem__(self, index: int) -> Any:
        return self._load(self.data[index])

    def __len__(self) -> int:
        if self.data is not None and not isinstance(self.data, Sized):
            raise TypeError(
                f"{type(self).__name__}.data is a {type(self.data).__name__}, which has no length. "
                "For a stream, use IterableInput."
            )
        return 0 if self.data is None else len(self.data)


@public
class IterableInput(_InputBase, IterableDataset[Any]):
    """A stream that loads its data through two hooks. It takes the same arguments as `Input`.

    `load_data` may return any iterable, which is kept as `data`. As with every `IterableDataset`, each worker reads
    the whole stream unless you share it out.
    """

    def _check_data(self) -> None:
        if not (isinstance(self.data, Iterable) or hasattr(self.data, "__getitem__")):
            raise TypeError(
                f"{type(self).__name__}.load_data must return an iterable, but returned a {type(self.data).__name__}."
            )

    def __iter__(self) -> Iterator[Any]:
        return map(self._load, () if self.data is None else self.data)


@public
class DatasetInput(Input):
    """An `Input` over an existing dataset.

    A sample `(x, y)` becomes `{"input": x, "target": y}`, and any other sample becomes `{"input": sample}`.
    """

    def load_sample(self, sample: Any) -> dict[str, Any]:
        if isinstance(sample, tuple) and len(sample) == 2:
            return {DataKeys.INPUT: sample[0], DataKeys.TARGET: sample[1]}
        return {DataKeys.INPUT: sample}
