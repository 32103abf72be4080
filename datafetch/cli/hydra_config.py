"""Build a source from a Hydra config, as an application under `@hydra.main` would."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from datafetch.cli.arguments import UsageError, literal
from datafetch.cli.config_file import remember_credentials, wrong_config
from datafetch.values.secrets import is_secret_name

_STORED_NAME = "_datafetch_target"


def instantiate(path: Path, arguments: dict[str, str], section_of: Callable[[Any], str | None]) -> Any:
    """Compose the config, apply the command's arguments, and instantiate the section that `section_of` names."""
    overrides = {key: value for key, value in arguments.items() if _is_for_hydra(path.parent, key, value)}
    try:
        config = _composed(path, [f"{key}={value}" for key, value in overrides.items()])
        remember_credentials(OmegaConf.to_container(config))
        section = section_of(config)
        node = config[section] if section else config
        if "_target_" not in node:
            raise UsageError(f"{path} has no _target_, at its top or in a data section.")
        for key, value in arguments.items():
            if key not in overrides:
                name = key.partition(".")[0]
                is_global = name in config and name not in node and not _takes(node._target_, name)
                OmegaConf.update(config if is_global else node, key, literal(value))
        return hydra.utils.instantiate(node)
    except yaml.YAMLError as error:
        raise wrong_config(path, error) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise wrong_config(path, _message(error).replace(_STORED_NAME, path.name)) from None


def _message(error: BaseException) -> str:
    """What Hydra says. Of a credential that has `${` in it, OmegaConf would quote a part."""
    cause: BaseException | None = error
    while cause is not None:
        key = str(getattr(cause, "full_key", None))
        if isinstance(cause, GrammarParseError) and is_secret_name(key.rpartition(".")[2]):
            return f"The value of {key} is no valid interpolation. Write a `${{` that is meant as text as `\\${{`."
        cause = cause.__cause__ or cause.__context__
    return str(error)


def _is_for_hydra(folder: Path, key: str, value: str) -> bool:
    """Tell whether an argument is in Hydra's own syntax, or chooses from a config group, as `data=small` does."""
    return key.startswith(("+", "hydra.")) or (folder / key.partition("@")[0] / f"{value}.yaml").is_file()


def _composed(path: Path, overrides: list[str]) -> DictConfig:
    # Hydra opens only UTF-8 files that end in .yaml, so it gets the top file through its store.
    with path.open("rb") as file:
        ConfigStore.instance().store(_STORED_NAME, OmegaConf.load(file))
    with hydra.initialize_config_dir(str(path.resolve().parent), job_name=path.stem, version_base=None):
        config = hydra.compose(_STORED_NAME, overrides, return_hydra_config=True)
    # A real run does the following too. It makes `${hydra:...}` and `get_original_cwd()` work.
    config.hydra.job.config_name = path.stem
    HydraConfig.instance().set_config(config)
    with read_write(config.hydra.runtime):
        config.hydra.runtime.output_dir = os.path.abspath(config.hydra.run.dir)
    HydraConfig.instance().set_config(config)  # it keeps a copy, and the folder's name may have needed the first
    OmegaConf.set_struct(config, False)
    del config["hydra"]
    return config


def _takes(target: str, name: str) -> bool:
    """Tell whether a `_target_` accepts a keyword argument."""
    try:
        inspect.signature(hydra.utils.get_object(target)).bind_partial(**{name: None})
    except TypeError:
        return False
    return True
