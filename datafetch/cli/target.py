"""Turn `path.py:Name` or `package.module:Name` into a source."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from datafetch.cli.arguments import UsageError, literal
from datafetch.records.stages import unknown

_SPARE_NAME = "_datafetch_target"


@contextmanager
def without_our_arguments(target: str) -> Iterator[None]:
    """Make `sys.argv` that of a script started with no arguments, for a target that parses the command line."""
    ours, sys.argv = sys.argv, [target.rpartition(":")[0] or target]
    try:
        yield
    finally:
        sys.argv = ours


def is_config(target: str) -> bool:
    return target.lower().endswith((".yaml", ".yml"))


def load_target(target: str, arguments: dict[str, str]) -> Any:
    """Import or read a target, and return the datamodule, loader or dataset that it names."""
    from datafetch.values.secrets import remember_secrets

    remember_secrets(arguments)
    with _loading(target):
        if is_config(target):
            from datafetch.cli.configs import from_config

            return from_config(Path(target), arguments)
        return _instance(_find(target), target, arguments)


def find_target(target: str) -> Any:
    """Import a target, and return the object that it names as it is."""
    with _loading(target):
        return _find(target)


@contextmanager
def _loading(target: str) -> Iterator[None]:
    try:
        with without_our_arguments(target):
            yield
    except SystemExit as ending:
        # Passed on, its exit code would read as our verdict on the data.
        raise UsageError(
            f"{target} called sys.exit({ending.code!r}) while it was loaded. It gets no command-line arguments, so "
            'put code that needs them under `if __name__ == "__main__":`, or use `datafetch run`.'
        ) from None


def _find(target: str) -> Any:
    where, _, name = target.rpartition(":")
    if not where or not name or not name.replace(".", "_").isidentifier():
        raise UsageError(f"{target!r} is not a target. Write path.py:Name, package.module:Name or config.yaml.")
    found: Any = _import_file(Path(where)) if where.endswith(".py") or os.sep in where else _import_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [
                known for known in vars(found) if not known.startswith("_") and not inspect.ismodule(vars(found)[known])
            ]
            raise UsageError(f"In {where}: {unknown('name', part, public[:40])}")
        found = getattr(found, part)
    return found


def _instance(found: Any, target: str, arguments: dict[str, str]) -> Any:
    """Return the source itself, or build it by calling a class or factory with the arguments."""
    is_source = not isinstance(found, type) and (hasattr(found, "__getitem__") or hasattr(found, "__iter__"))
    if is_source or not callable(found):
        if arguments:
            raise UsageError(f"{target} is already built, so it takes no arguments, but got {', '.join(arguments)}.")
        return found
    signature = inspect.signature(found)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    for key in () if takes_any else arguments.keys() - signature.parameters.keys():
        raise UsageError(f"{target}: {unknown('argument', key, signature.parameters)}")
    values = {key: _value(text, signature.parameters.get(key)) for key, text in arguments.items()}
    try:
        signature.bind(**values)
    except TypeError as error:
        raise UsageError(f"{target} cannot be built: {error}. Give arguments as KEY=VALUE.") from None
    return found(**values)


def _value(text: str, parameter: inspect.Parameter | None) -> Any:
    """Convert an argument's text. A `str` or `Path` parameter keeps it as text, even for a folder named 2024."""
    kind = "" if parameter is None else str(getattr(parameter.annotation, "__name__", parameter.annotation))
    if parameter is not None and parameter.annotation is parameter.empty:
        kind = type(parameter.default).__name__
    if re.fullmatch(r"(pathlib\.)?(Posix)?Path( \| None)?", kind):
        return Path(text)
    return text if kind in ("str", "str | None") else literal(text)


def _import_file(path: Path) -> ModuleType:
    """Import a file under its real name, so that its own imports work and spawned workers find its classes."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path = path.resolve()
    # One command may look for several names in a file, which must run only once.
    for known in (path.stem, _SPARE_NAME):
        if getattr(sys.modules.get(known), "__file__", None) == str(path):
            return sys.modules[known]
    folder, name = path.parent, path.stem
    sys.path[:0] = [str(folder), os.getcwd()]
    while (folder / "__init__.py").is_file():
        folder, name = folder.parent, f"{folder.name}.{name}"
        sys.path.insert(0, str(folder))
    spec = None if "." in path.stem or name in sys.modules else importlib.util.find_spec(name)
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(name)
    # The name is taken, as by a user's code.py or data.v2.py.
    name = _SPARE_NAME
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    if name.startswith("."):
        raise UsageError(f"{name!r} is relative. Give the module's full name, or its file.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {name!r} here or installed. For a file, write {name}.py.") from None
        raise
