"""The old places of classes and functions that have moved, so that old checkpoints and configs still load.

A pickle names each class by its module, and LightningCLI writes such names into configs. Importing `datafetch.tap` or
`datafetch.verbs`, as they do on the way to one of those names, makes that package's old modules importable.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# By old module: the new one, and the names that changed on the way.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "tap.current": ("ops.marking", {}),
    "tap.datamodule": (
        "integrations.lightning.datamodule",
        {"ModuleTap": "DataModuleInstrumentation", "_tapped_class": "_instrumented_class"},
    ),
    "tap.declared": ("ops.declared", {}),
    "tap.loader": ("integrations.torch.loader", {"tapped_class": "instrumented_class"}),
    "tap.order": ("recording.request", {"Order": "RecordRequest"}),
    "tap.passes": ("integrations.torch.iteration", {"LoaderTap": "LoaderInstrumentation"}),
    "tap.subclass": ("ops.subclass", {}),
    "verbs.fabric_config": ("api.fabric_config", {}),
    "verbs.monitor": ("api.monitor", {"_in_both_namespaces_of": "callback_class"}),
    "verbs.peek": ("api.peek", {}),
    "verbs.replay": ("api.replay", {}),
    "verbs.scan": ("api.scan", {}),
    "verbs.wrap": ("api.wrap", {}),
}


def restore_modules(package: str) -> None:
    """Give the module `package` its old submodules. Each imports its successor only once a name is asked of it."""
    for old, (new, renamed) in _MOVED.items():
        parent, _, name = f"datafetch.{old}".rpartition(".")
        if parent == package:
            module = sys.modules[f"{parent}.{name}"] = ModuleType(f"{parent}.{name}")
            vars(module)["__getattr__"] = functools.partial(_look_up, new, renamed)
            setattr(sys.modules[package], name, module)


def _look_up(module: str, renamed: dict[str, str], name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)  # tools that walk sys.modules must not set off an import
    return getattr(importlib.import_module(f"datafetch.{module}"), renamed.get(name, name))
