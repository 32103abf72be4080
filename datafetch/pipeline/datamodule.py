"""A `LightningDataModule` made of inputs and an `InputTransform`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset, Subset

from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation, InstrumentedHooks
from datafetch.ops.declared import Stages
from datafetch.pickling import public
from datafetch.pipeline.showing import ShowsBatches
from datafetch.pipeline.transform import InputTransform
from datafetch.records.stages import SPLITS
from datafetch.session.observers import Observers
from datafetch.values.arrays import is_tensor
from datafetch.values.walk import leaves


@public
class DataModule(InstrumentedHooks, ShowsBatches, LightningDataModule):
    """A `LightningDataModule` that loads each input through the stages of an `InputTransform`.

    It needs no `wrap`: enable its `data_fetcher` to record it.

    Args:
        train_input: The training data, as an `Input`, an `IterableInput` or any dataset.
        val_input: The validation data.
        test_input: The test data.
        predict_input: The data to predict on.
        data_fetcher: The fetcher that records this datamodule. The default comes from `configure_data_fetcher`.
        transform: An `InputTransform`, or its class. The default is `input_transform_cls`, which a subclass may set.
        transform_kwargs: The arguments of `transform`, if that is a class.
        val_split: The share of `train_input` to hold out for validation. Every run and rank holds out the same.
        batch_size: The number of samples in a batch. It is required.
        num_workers: The number of worker processes of each loader.
        sampler: A sampler for training, or its class. Without one, the training data is shuffled.
        pin_memory: Whether the loaders pin their batches. By default they do where CUDA is available.
        persistent_workers: Whether the workers stay alive between epochs.

    Raises:
        TypeError: If `batch_size` is missing, `transform` is of another type, or both `val_input` and `val_split`
            are given.
        ValueError: If `batch_size` or `val_split` is out of range, or `train_input` cannot be split.
    """

    input_transform_cls: type[InputTransform] = InputTransform

    def __init__(
        self,
        train_input: Any = None,
        val_input: Any = None,
        test_input: Any = None,
        predict_input: Any = None,
        data_fetcher: BaseDataFetcher | None = None,
        transform: InputTransform | Callable[..., InputTransform] | None = None,
        transform_kwargs: dict[str, Any] | None = None,
        val_split: float | None = None,
        batch_size: int | None = None,
        num_workers: int = 0,
        sampler: Any = None,
        pin_memory: bool | None = None,
        persistent_workers: bool = False,
    ) -> None:
        super().__init__()
        if batch_size is None:
            raise TypeError("DataModule needs a batch_size, such as batch_size=32.")
        if isinstance(batch_size, bool) or not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ValueError(f"batch_size={batch_size!r} must be a whole number from 1 up.")
        given = [
            None if getattr(one, "data", ...) is None else one
            for one in (train_input, val_input, test_input, predict_input)
        ]
        if val_split:
            given[:2] = _split(given[0], given[1], val_split)
        self._inputs = dict(zip(SPLITS, given, strict=True))
        self.batch_size, self.num_workers, self.sampler = int(batch_size), num_workers, sampler
        self.pin_memory, self.persistent_workers = pin_memory, persistent_workers
        self._devices: dict[str, torch.device] = {}
        fetcher = self.configure_data_fetcher() if data_fetcher is None else data_fetcher
        self._connect(fetcher, _configured(transform or self.input_transform_cls, transform_kwargs or {}))
        for split, data in self._inputs.items():
            name = f"{split}_dataloader"
            if data is None and getattr(type(self), name) is getattr(DataModule, name):
                # Lightning runs a split if and only if its hook is not this placeholder.
                setattr(self, name, functools.partial(getattr(LightningDataModule, name), None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_datafetch_tap" in state:  # pickled by version 0.1
            vars(self)["_datafetch_instrumentation"] = vars(self).pop("_datafetch_tap")

    def _connect(self, fetcher: BaseDataFetcher, transform: InputTransform) -> None:
        if not isinstance(fetcher, BaseDataFetcher):
            raise TypeError(
                f"data_fetcher must be a BaseDataFetcher, but is {fetcher!r}. Give any other callback to the "
                "transform's add_callbacks()."
            )
        self._data_fetcher, self._input_transform = fetcher, transform
        if "_datafetch_instrumentation" in vars(self):
            vars(self)["_datafetch_instrumentation"].sink.connect(fetcher, transform)
        else:
            self._datafetch_instrumentation = DataModuleInstrumentation(Observers(fetcher, transform=transform))

    @staticmethod
    def configure_data_fetcher(*args: Any, **kwargs: Any) -> BaseDataFetcher:
        """Return the fetcher to use when none is passed. Override it to use your own."""
        return BaseDataFetcher()

    @property
    def data_fetcher(self) -> BaseDataFetcher:
        """The fetcher that records this datamodule while it is enabled. It can be assigned."""
        return self._data_fetcher

    @data_fetcher.setter
    def data_fetcher(self, fetcher: BaseDataFetcher) -> None:
        self._connect(fetcher, self._input_transform)

    @property
    def input_transform(self) -> InputTransform:
        """The transform whose stages the loaders run. It can be assigned."""
        return self._input_transform

    @input_transform.setter
    def input_transform(self, transform: InputTransform) -> None:
        self._connect(self._data_fetcher, _configured(transform, {}))

    @property
    def train_dataset(self) -> Any:
        """The training data, without what `val_split` held out, or `None`."""
        return self._inputs["train"]

    @property
    def val_dataset(self) -> Any:
        """The validation data, or `None`."""
        return self._inputs["val"]

    @property
    def test_dataset(self) -> Any:
        """The test data, or `None`."""
        return self._inputs["test"]

    @property
    def predict_dataset(self) -> Any:
        """The data to predict on, or `None`."""
        return self._inputs["predict"]

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader("predict")

    def _loader(self, split: str) -> DataLoader[Any]:
        data, sampler = self._inputs[split], self.sampler if split == "train" else None
        if data is None:
            raise ValueError(f"This {type(self).__name__} has no {split} data. Pass {split}_input.")
        self._devices.pop(split, None)
        shuffle = split == "train" and sampler is None and not isinstance(data, IterableDataset) and len(data) > 0
        return DataLoader(
            data,
            batch_size=self.batch_size,
            shuffle=shuffle,
            sampler=sampler(data) if callable(sampler) else sampler,
            num_workers=self.num_workers,
            collate_fn=self._input_transform._stages(split)[0],
            # Unlike is_available(), this count leaves CUDA usable in a process that is forked later.
            pin_memory=torch.cuda.device_count() > 0 if self.pin_memory is None else self.pin_memory,
            persistent_workers=self.persistent_workers and self.num_workers > 0,
        )

    def _device_stages(self, split: str, batch: Any) -> Stages | None:
        """Return the split's on-device stages, after moving their modules to the device of the batch."""
        stages = self._input_transform._stages(split)[1]
        if stages.per_sample is None and stages.per_batch is None:
            return None
        device = next((leaf.device for _, leaf in leaves(batch) if is_tensor(leaf)), None)
        if device is not None and self._devices.get(split) != device:
            self._devices = {other: known for other, known in self._devices.items() if known == device}
            self._devices[split] = device
            # Validation runs in inference mode, whose tensors could not serve training afterwards.
            with torch.inference_mode(False):
                for module in stages.modules():
                    module.to(device)
        return stages


def _configured(transform: Any, kwargs: dict[str, Any]) -> InputTransform:
    if isinstance(transform, InputTransform):
        if kwargs:
            raise ValueError(
                "transform_kwargs configure a transform's class, but an instance was passed. Pass the class."
            )
        return transform
    made = transform(**kwargs) if isinstance(transform, type | functools.partial) else transform
    if not isinstance(made, InputTransform):
        raise TypeError(
            f"transform must be an InputTransform or its class, but is a {type(made).__name__}. "
            "Return your ops from the per_sample_transform method of one."
        )
    return made


class _Part(Subset[Any]):
    """One side of a `val_split`. It passes on the input's attributes, such as a `num_classes` set by `load_data`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


def _split(train: Any, val: Any, share: float) -> list[Any]:
    if val is not None:
        raise TypeError("Both val_input and val_split were passed. Pass one of them.")
    if train is None or isinstance(train, IterableDataset):
        raise ValueError("val_split needs a train_input with a length. Split a stream yourself, and pass val_input.")
    if not isinstance(share, float) or not 0 < share < 1:
        raise ValueError(f"val_split={share!r} must be a share between 0 and 1, such as 0.2.")
    count = int(len(train) * share + 1e-9)
    if not count:
        raise ValueError(f"val_split={share} of {len(train)} samples leaves none for validation. Raise it.")
    # A fixed seed of our own: every rank draws the same split, and no generator of the run advances.
    order = np.random.RandomState(0).permutation(len(train)).tolist()
    return [_Part(train, sorted(order[count:])), _Part(train, sorted(order[:count]))]
