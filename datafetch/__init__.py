"""See what a PyTorch or Lightning input pipeline does to its data.

Names load on first use, as Lightning takes seconds to import and workers have no need of it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from datafetch.pickling import add_old_modules

if TYPE_CHECKING:
    from datafetch.analysis.checks.findings import Finding as Finding
    from datafetch.api.audit.auditing import audit as audit
    from datafetch.api.fabric_config import FabricConfig as FabricConfig
    from datafetch.api.monitor import DataMonitor as DataMonitor
    from datafetch.api.peek import peek as peek
    from datafetch.api.replay.sample import replay as replay
    from datafetch.api.scan import scan as scan
    from datafetch.api.transformers_monitor import TransformersMonitor as TransformersMonitor
    from datafetch.api.tune.tuning import tune as tune
    from datafetch.api.wrap import fetcher_of as fetcher_of
    from datafetch.api.wrap import wrap as wrap
    from datafetch.capture import Capture as Capture
    from datafetch.capture import load as load
    from datafetch.hooks.callback import FlashCallback as FlashCallback
    from datafetch.hooks.control_flow import ControlFlow as ControlFlow
    from datafetch.hooks.fetcher import BaseDataFetcher as BaseDataFetcher
    from datafetch.hooks.group import CallbackGroup as CallbackGroup
    from datafetch.hooks.visualization import BaseVisualization as BaseVisualization
    from datafetch.ops.marking import op as op
    from datafetch.pipeline.datamodule import DataModule as DataModule
    from datafetch.pipeline.input import DatasetInput as DatasetInput
    from datafetch.pipeline.input import Input as Input
    from datafetch.pipeline.input import IterableInput as IterableInput
    from datafetch.pipeline.keys import ApplyToKeys as ApplyToKeys
    from datafetch.pipeline.keys import DataKeys as DataKeys
    from datafetch.pipeline.process import ProcessInput as ProcessInput
    from datafetch.pipeline.transform import InputTransform as InputTransform
    from datafetch.records.record import Record as Record
    from datafetch.records.stages import RunningStage as RunningStage
    from datafetch.values.describe import describe as describe

__version__ = "0.3.0.dev0"

_HOMES = {
    "ApplyToKeys": "pipeline.keys",
    "BaseDataFetcher": "hooks.fetcher",
    "BaseVisualization": "hooks.visualization",
    "CallbackGroup": "hooks.group",
    "Capture": "capture",
    "ControlFlow": "hooks.control_flow",
    "DataKeys": "pipeline.keys",
    "DataModule": "pipeline.datamodule",
    "DataMonitor": "api.monitor",
    "DatasetInput": "pipeline.input",
    "FabricConfig": "api.fabric_config",
    "Finding": "analysis.checks.findings",
    "FlashCallback": "hooks.callback",
    "Input": "pipeline.input",
    "InputTransform": "pipeline.transform",
    "IterableInput": "pipeline.input",
    "ProcessInput": "pipeline.process",
    "Record": "records.record",
    "RunningStage": "records.stages",
    "TransformersMonitor": "api.transformers_monitor",
    "audit": "api.audit.auditing",
    "describe": "values.describe",
    "fetcher_of": "api.wrap",
    "load": "capture",
    "op": "ops.marking",
    "peek": "api.peek",
    "replay": "api.replay.sample",
    "scan": "api.scan",
    "tune": "api.tune.tuning",
    "wrap": "api.wrap",
}
__all__ = list(_HOMES)
add_old_modules()


def __getattr__(name: str) -> Any:
    if name in ("producer", "testing"):
        return importlib.import_module(f"datafetch.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'datafetch' has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"datafetch.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
