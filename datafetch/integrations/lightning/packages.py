"""Lightning comes as two packages, `lightning.pytorch` and `pytorch_lightning`, each with classes of its own."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from datafetch.ops.subclass import per_class, with_base
from datafetch.pickling import stored

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def is_datamodule(source: object) -> bool:
    return any(cls.__name__ == "LightningDataModule" for cls in type(source).__mro__)


def is_callback(callback: object) -> bool:
    return any(cls.__name__ == "Callback" for cls in type(callback).__mro__)


def trainer_states(source: object) -> ModuleType:
    """The module with the enums of the Trainer that would run this source."""
    module = next((cls.__module__ for cls in type(source).__mro__ if cls.__name__ == "LightningDataModule"), "")
    return importlib.import_module(f"{module.partition('.core')[0] or PACKAGES[0]}.trainer.states")


def callback_class(cls: type) -> type:
    """A callback's class or, once `pytorch_lightning` is imported, a subclass that its Trainer accepts too."""
    other = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
    return cls if other is None or issubclass(cls, other) else in_both_packages(cls)


@stored
@per_class
def in_both_packages(cls: Any) -> type:
    return with_base(cls, importlib.import_module("pytorch_lightning").Callback, in_both_packages)
