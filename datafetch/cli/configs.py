"""Build a source from a YAML config, with LightningCLI's library or with Hydra's."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from datafetch.cli.arguments import UsageError
from datafetch.cli.config_file import as_text, read_config, wrong_config

_SECTIONS = ("data", "datamodule", "data_module", "dataloader", "dataset")


def from_config(path: Path, arguments: dict[str, str]) -> Any:
    if not path.is_file():
        raise UsageError(f"There is no config file {path}.")
    sys.path[:0] = [os.getcwd(), str(path.resolve().parent)]
    config = read_config(path)
    if not isinstance(config, dict):
        raise UsageError(f"{path} holds no mapping, so it names no datamodule.")
    section = _section(config)
    node = config[section] if section else config
    if "_target_" in node or "defaults" in config:
        _require("hydra")
        from datafetch.cli.hydra_config import instantiate

        return instantiate(path, arguments, _section)
    if "class_path" in arguments:
        node = {"class_path": arguments.pop("class_path"), "init_args": node.get("init_args", node)}
    if "class_path" not in node:
        raise UsageError(
            f"{path} has no class_path or _target_, at its top or in a data section. "
            "If it holds only the arguments, add class_path=package.module.Name to the command."
        )
    return _by_jsonargparse(path, node, arguments)


def _section(config: Any) -> str | None:
    """Return the key of the data section, or `None` if the whole config describes the source."""
    if "class_path" in config or ("_target_" in config and "model" not in config):
        return None
    return next((name for name in _SECTIONS if hasattr(config.get(name), "keys")), None)


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f'This config needs {package}. In a checkout of datafetch, run: pip install ".[config]"')


def _by_jsonargparse(path: Path, node: dict[str, Any], arguments: dict[str, str]) -> Any:
    _require("jsonargparse")
    import jsonargparse

    module, _, name = str(node["class_path"]).rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"The class_path {node['class_path']!r} in {path} cannot be imported: {error}.") from None
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(cls, "data", required=True, fail_untyped=False)
    try:
        words = [
            f"--data={as_text(node)}",
            *(f"--data.init_args.{key}={value}" for key, value in arguments.items()),
        ]
        parsed = parser.parse_args(words)
    except jsonargparse.ArgumentError as error:
        raise wrong_config(path, error) from None
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)["data"]
