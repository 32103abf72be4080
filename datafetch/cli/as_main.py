"""Run a script or module as `__main__`, so that it sees what it would see if `python` had started it.

`runpy` comes close, but it leaves `__file__` relative, and takes the module and `sys.argv[0]` away again when the last
line has run, while the script's threads and exit handlers still need them.
"""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from datafetch.cli.arguments import UsageError


class Program:
    """What `python TARGET ARGUMENTS` or `python -m TARGET ARGUMENTS` would run."""

    def __init__(self, target: str, arguments: list[str], *, is_module: bool) -> None:
        self._target, self._arguments, self._is_module = target, arguments, is_module
        # Python makes the path absolute, but neither normalises it nor follows links.
        self._path = os.getcwd() if target == "." else os.path.join(os.getcwd(), target)

    def enter(self) -> None:
        """Replace datafetch's own command line and import path by the program's, for the rest of the process."""
        if not sys.flags.safe_path:
            del sys.path[0]
            sys.path.insert(0, os.getcwd() if self._is_module else os.path.dirname(os.path.realpath(self._path)))
        if self._is_module:
            top = self._target.partition(".")[0]
            if not top or importlib.util.find_spec(top) is None:
                raise UsageError(f"There is no module {self._target!r} here or installed.")
        elif not os.path.exists(self._path):
            raise UsageError(f"There is no script {self._target}.")
        elif pkgutil.get_importer(self._path):
            sys.path[: 0 if sys.flags.safe_path else 1] = [self._path]
        interpreter = [word for word in sys.orig_argv[: -len(sys.argv)] if word != "-m"]
        sys.orig_argv = [*interpreter, *(["-m"] if self._is_module else []), self._target, *self._arguments]
        sys.argv = ["-m" if self._is_module else self._target, *self._arguments]

    def run(self) -> None:
        """Run the program in a new `__main__` module, which stays in place afterwards."""
        module = sys.modules["__main__"] = ModuleType("__main__")
        names = vars(module)
        names.update(__builtins__=builtins)
        if sys.version_info < (3, 14):  # From then on, a module computes its annotations when they are asked for.
            names.update(__annotations__={})
        if spec := self._spec():
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
            names.update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
            names.update(__package__=spec.parent, __spec__=spec)
            if self._is_module:
                sys.argv[0] = names["__file__"]
        else:
            code, loader = self._compiled_file()
            names.update(__file__=self._path, __cached__=None, __loader__=loader)
        exec(code, names)

    def _spec(self) -> ModuleSpec | None:
        """Find the module to run. A folder or zip file runs its `__main__.py`, and a plain file has no spec."""
        if self._is_module:
            name = self._target
            spec = importlib.util.find_spec(name)
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(name := f"{name}.__main__")
            if spec is None:
                raise UsageError(f"There is no module {name!r} here or installed.")
            return spec
        if (finder := pkgutil.get_importer(self._path)) is None:
            return None
        if (spec := finder.find_spec("__main__")) is None:
            raise UsageError(f"There is no __main__.py in {self._target}. Name the script to run.")
        return spec

    def _compiled_file(self) -> tuple[CodeType | None, SourceFileLoader | SourcelessFileLoader]:
        if self._path.endswith(".pyc"):
            compiled = SourcelessFileLoader("__main__", self._path)
            return compiled.get_code("__main__"), compiled
        # The loader's get_code would write to __pycache__, which Python does not do for a script.
        loader = SourceFileLoader("__main__", self._path)
        return loader.source_to_code(Path(self._path).read_bytes(), self._path), loader
