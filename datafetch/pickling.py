"""Keep pickles of our objects loadable, as in a checkpoint, wherever the code moves. This module never does.

A pickle names a public class as `datafetch.Name`. It reaches all else through `rebuild`, by a name from `_HOMES`.
"""

from __future__ import annotations

import copyreg
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

T = TypeVar("T")

# The private classes and functions that a pickle may hold, by the module that has them now. A name here is for good.
# `name=attribute` is for one that the module calls otherwise.
_HOMES = {
    "analysis.checks.findings": "Findings",
    "analysis.diff.diff": "Diff Difference",
    "analysis.profile.profile": "Profile Row",
    "files.journal": "PagesInFile PagesOfRun _Overlay",
    "files.kept": "Unknown",
    "files.reader": "Reader",
    "integrations.iterables.instrument": "iterable_class=instrumented_class",
    "integrations.lightning.datamodule": "DataModuleInstrumentation datamodule_class=_instrumented_class",
    "integrations.lightning.packages": "in_both_packages",
    "integrations.tokenizers.spelling": "Decoding TokenTable",
    "integrations.torch.iteration": "LoaderInstrumentation",
    "integrations.torch.loader": "loader_class=instrumented_class",
    "integrations.transformers": "as_callback",
    "ops.declared": "Stages keep_apart",
    "ops.subclass": "_build same",
    "pipeline.keys": "collate_with_metadata",
    "recording.request": "RecordRequest",
    "records.entry": "Entry Line OpInfo Statement",
    "records.identity": "Ledger",
    "records.incidents": "Incident",
    "records.journal.journal": "Attempts Journal",
    "records.journal.pages": "AtStepZero InMemory JournalEntry Page PageHead",
    "records.journal.steps": "JournalTotal Step Steps",
    "records.log": "BatchLog Origin Timing",
    "records.model": "ModelFacts",
    "records.renaming": "_UnderOldName",
    "records.run": "LoaderState Run Spike",
    "records.selection": "Lines Records Selection",
    "records.sketches": "Sketches",
    "records.statement_room": "StatementRoom",
    "records.store": "Store",
    "records.totals": "FieldTotal LoaderTotal RowTotal Totals",
    "records.verdicts": "Coverage Judgement Verdict",
    "records.vocabulary": "Vocabulary",
    "session.callbacks": "Event",
    "session.observers": "Observers",
    "session.session": "Session",
    "session.settings": "Settings",
    "session.step_counter": "StepCounter",
    "values.frozen": "Frozen Uncopied _image _local_class _tensor _tensor_view",
    "values.summary": "Field Summary",
    "values.views": "View restrided",
}
_PLACES = {
    word.partition("=")[0]: (f"datafetch.{module}", word.rpartition("=")[2])
    for module, words in _HOMES.items()
    for word in words.split()
}

# What versions 0.1 and 0.2 wrote into pickles and configs, and is no longer there: by module, each name or `old=new`.
_OLD_NAMES = {
    "analysis.diff": "Diff Difference",
    "analysis.findings": "Finding Findings",
    "analysis.profile": "Profile Row",
    "hooks.fetcher": "_Settings=Settings",
    "hooks.names": "Event",
    "hooks.observers": "Observers",
    "recording.session": "Session Settings",
    "recording.step_counter": "StepCounter",
    "records.journal": "Attempts Journal",
    "records.pages": "InMemory JournalEntry Page PageHead",
    "records.steps": "Step Steps",
    "tap.datamodule": "ModuleTap=DataModuleInstrumentation _tapped_class=datamodule_class",
    "tap.declared": "Stages",
    "tap.loader": "tapped_class=loader_class",
    "tap.order": "Order=RecordRequest",
    "tap.passes": "LoaderTap=LoaderInstrumentation",
    "tap.subclass": "_build",
    "verbs.fabric_config": "FabricConfig",
    "verbs.monitor": "DataMonitor _in_both_namespaces_of=in_both_packages",
}
# These still exist, and each takes its `__getattr__` from `old_names`.
_STILL_THERE = ("analysis.diff", "analysis.profile", "hooks.fetcher", "records.journal")


def rebuild(name: str, arguments: tuple[Any, ...] | None = None) -> Any:
    """The class or function of this name or, with `arguments`, a new instance whose state is still to be set."""
    found = _look_up(name)
    return found if arguments is None else found.__new__(found, *arguments)


@functools.cache
def _look_up(name: str) -> Any:
    module, attribute = _PLACES.get(name, ("datafetch", name))
    return getattr(importlib.import_module(module), attribute)


class _ByName:
    """Stands for a function or a constructor, which pickle would name by its module."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Any:
        return rebuild, (self._name,)


def public(cls: type[T]) -> type[T]:
    """Make a class that `datafetch` exports go by that name."""
    # Tools would look for the names in its annotations in the new module.
    cls.__annotations__ = inspect.get_annotations(cls, locals={cls.__name__: cls}, eval_str=True)
    cls.__module__ = "datafetch"
    return cls


def stored(thing: T) -> T:
    """Have pickle write a private class or function, which `_HOMES` lists, through `rebuild`."""
    own: Any = thing
    (name,) = (name for name, place in _PLACES.items() if place == (own.__module__, own.__name__))
    if not isinstance(own, type):
        return cast(T, functools.update_wrapper(_ByName(name, own), own))
    reduce: Any = own.__reduce_ex__

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if type(self) is own and issubclass(own, tuple) and not own.__dictoffset__:
            return rebuild, (name, tuple(cast(Any, self)))  # a batch has hundreds of named tuples
        make, arguments, *rest = reduce(self, max(protocol, 2))
        if make is own:
            return _ByName(name, own), arguments, *rest
        is_new = make is vars(copyreg)["__newobj__"] and arguments[0] is own
        return (rebuild, (name, arguments[1:]), *rest) if is_new else (make, arguments, *rest)

    type.__setattr__(own, "__reduce_ex__", __reduce_ex__)
    return thing


def old_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that old pickles name."""
    words = _OLD_NAMES.get(module.removeprefix("datafetch."), "").split()
    names = {word.partition("=")[0]: word.rpartition("=")[2] for word in words}

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return _look_up(names[name])

    return look_up


def add_old_modules() -> None:
    """Make the modules that are gone importable. They import nothing until an old name is asked of them."""
    for name in (f"datafetch.{one}" for one in ("tap", "verbs", *_OLD_NAMES) if one not in _STILL_THERE):
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = old_names(name)
