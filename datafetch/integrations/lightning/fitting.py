"""The data that a call of `Trainer.fit` would train on, as a source for a dry run."""

from __future__ import annotations

import importlib
from typing import Any

from datafetch.integrations.lightning.datamodule import each_loader, uncombined
from datafetch.integrations.lightning.packages import PACKAGES, is_datamodule
from datafetch.integrations.lightning.transfer import is_default
from datafetch.integrations.models.wrappers import unwrapped

_HOOKS = ("prepare_data", "setup", "train_dataloader", "val_dataloader")


def source_of_fit(
    model: Any, train_dataloaders: Any = None, val_dataloaders: Any = None, datamodule: Any = None, *_: Any, **__: Any
) -> tuple[Any, Any]:
    """Takes the arguments of `fit`, and returns the source and the model."""
    model = model if hasattr(type(model), "training_step") else unwrapped(model)
    if is_datamodule(train_dataloaders) or datamodule is not None:
        return train_dataloaders if datamodule is None else datamodule, model
    if train_dataloaders is not None:
        given = {"train": train_dataloaders, "val": val_dataloaders}
        flat = {split: each_loader(uncombined(one)) for split, one in given.items() if one is not None}
        return {split: [loader for _, loader in loaders] for split, loaders in flat.items()}, model
    datamodule = importlib.import_module(PACKAGES[0]).LightningDataModule()
    vars(datamodule).update({name: hook for name in _HOOKS if not is_default(hook := getattr(model, name))})
    return datamodule, model
