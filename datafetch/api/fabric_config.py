"""How to spread a scan over ranks. The CLI's `--help` imports this, so Lightning is imported late."""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from datafetch.integrations.lightning.fabric import known_precisions
from datafetch.pickling import public
from datafetch.records.stages import unknown

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps", "tpu", "xla")


@public
@dataclass
class FabricConfig:
    """How `scan` is spread over ranks, as the arguments of Lightning's `Fabric`.

    A strategy, logger or callback is either an object, or a dict with a `_target_` and that class's arguments.

    Args:
        accelerator: What each rank runs on, such as `cpu` or `cuda`.
        devices: The number of ranks on each node, a list of device numbers, or `auto`.
        num_nodes: The number of nodes. More than one needs a launcher such as `torchrun`.
        strategy: How the ranks start and communicate, such as `ddp_spawn`.
        precision: The precision that batches are converted to, such as `bf16-true`.
        loggers: One logger or a list. They get the counts of records and findings.
        callbacks: One callback or a list. They get the stage hooks on each rank.

    Raises:
        ValueError: If an argument is not one that Fabric takes, or a `_target_` cannot be imported.
    """

    accelerator: str = field(default="cpu", metadata={"help": "what each rank runs on: cpu, cuda, mps or auto"})
    devices: int | str | list[int] = field(
        default=1, metadata={"help": "ranks on each node: a number, a list such as 0,2, or auto"}
    )
    num_nodes: int = field(default=1, metadata={"help": "how many nodes there are"})
    strategy: Any = field(
        default="auto", metadata={"help": "how ranks start and talk, such as ddp, ddp_spawn or ddp_fork"}
    )
    precision: str | int | None = field(
        default=None, metadata={"help": "the precision that batches are converted to, such as bf16-true"}
    )
    loggers: Any = field(default=None, metadata={"help": "loggers, as a JSON list of _target_ dicts"})
    callbacks: Any = field(default=None, metadata={"help": "callbacks, as a JSON list of _target_ dicts"})

    def __post_init__(self) -> None:
        from lightning.fabric.strategies import STRATEGY_REGISTRY

        if self.accelerator not in _ACCELERATORS:
            raise ValueError(unknown("accelerator", self.accelerator, _ACCELERATORS))
        is_list = (
            isinstance(self.devices, list | tuple) and self.devices and all(_is_count(one, 0) for one in self.devices)
        )
        on_cpu = self.accelerator == "cpu"
        if not (
            self.devices == "auto" or _is_count(self.devices, 1) or (not on_cpu and (is_list or self.devices == -1))
        ):
            lists = "" if on_cpu else ", a list of device numbers"
            raise ValueError(f"devices={self.devices!r} must be a whole number from 1 up{lists} or 'auto'.")
        if not _is_count(self.num_nodes, 1):
            raise ValueError(f"num_nodes={self.num_nodes!r} must be a whole number from 1 up.")
        strategies = ("auto", *sorted(STRATEGY_REGISTRY.available_strategies()))
        if isinstance(self.strategy, str) and self.strategy not in strategies:
            raise ValueError(unknown("strategy", self.strategy, strategies))
        precisions = known_precisions()
        if self.precision is not None and str(self.precision) not in precisions:
            raise ValueError(unknown("precision", self.precision, precisions))
        for name in ("strategy", "loggers", "callbacks"):
            for item in _listed(getattr(self, name)):
                if isinstance(item, Mapping) and (name != "callbacks" or "_target_" in item or not _are_hooks(item)):
                    _target(item, name)
                elif isinstance(item, int | float | type) or (isinstance(item, str) and name != "strategy"):
                    raise ValueError(f"{name} takes objects or dicts with a '_target_', but got {item!r}.")

    def as_kwargs(self) -> dict[str, Any]:
        """`Fabric`'s arguments. Live objects are passed as they are, and dicts are built anew."""
        found = {one.name: getattr(self, one.name) for one in fields(self)}
        lists = {
            name: [_built(item, name) for item in _listed(found[name])] or None for name in ("loggers", "callbacks")
        }
        return found | lists | {"strategy": _built(self.strategy, "strategy")}

    def as_loggable_dict(self) -> dict[str, Any]:
        """A JSON-safe summary without credentials. Of a live object it has the class's name, and reads nothing else."""
        found = {one.name: _summary(getattr(self, one.name)) for one in fields(self)}
        return found | {name: list(map(_summary, _listed(getattr(self, name)))) for name in ("loggers", "callbacks")}


def _is_count(value: object, least: int) -> bool:
    return type(value) is int and value >= least


def _are_hooks(item: Mapping[str, Any]) -> bool:
    return bool(item) and all(map(callable, item.values()))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _target(item: Mapping[str, Any], name: str) -> Any:
    path = item.get("_target_")
    if not isinstance(path, str):
        raise ValueError(f"A dict in {name} needs a '_target_' that names a class, but has {list(item)}.")
    module, _, attribute = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"The _target_ {path!r} in {name} cannot be imported: {error}.") from None


def _built(item: Any, name: str) -> Any:
    if not isinstance(item, Mapping) or "_target_" not in item:
        return item
    return _target(item, name)(**{key: _built(value, name) for key, value in item.items() if key != "_target_"})


def _summary(value: Any) -> Any:
    # Imported late, as `--help` reads this module.
    from datafetch.values.secrets import HIDDEN, is_secret_setting, without_secrets

    if isinstance(value, str):
        return without_secrets(value)
    if isinstance(value, Mapping):
        return {
            str(key): HIDDEN if is_secret_setting(str(key), item) else _summary(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(_summary, value))
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, float | os.PathLike):
        return str(value)
    return f"{type(value).__module__}.{type(value).__qualname__}"
