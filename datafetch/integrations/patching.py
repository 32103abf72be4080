"""Patch the classes of loaders, datamodules and Trainers for a while, to reach those of an unchanged program."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

from torch.utils.data import DataLoader

from datafetch import patches
from datafetch.integrations.lightning.packages import PACKAGES
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import YieldRecorder, instrumented_iterator, is_instrumented
from datafetch.integrations.torch.loader import makes_iterators
from datafetch.ops.subclass import base_of

# Is called with the plain method, the instance and the method's arguments.
Around = Callable[..., Any]
Phase = Callable[[str, object], AbstractContextManager[None]]
Instrument = Callable[[Any], LoaderInstrumentation | None]

_in_iter: ContextVar[bool] = ContextVar("in_iter", default=False)


def patch_loaders(stack: ExitStack, phase: Phase, instrumentation_for: Instrument) -> None:
    """Until `stack` closes, record each loader for which `instrumentation_for` gives something."""

    def get_iterator(plain: Around, loader: Any) -> Any:
        instrumentation = instrumentation_for(loader)
        if instrumentation is None:
            return plain(loader)
        return instrumented_iterator(loader, instrumentation, lambda: plain(loader))

    def iterate(plain: Around, loader: Any) -> Any:
        # A subclass's own __iter__ may never reach torch's.
        instrumentation = None if _in_iter.get() else instrumentation_for(loader)
        delivered = instrumentation.delivered if instrumentation else 0
        token = _in_iter.set(True)
        try:
            iterator = plain(loader)
        finally:
            _in_iter.reset(token)
        if instrumentation is None or is_instrumented(iterator):
            return iterator
        return YieldRecorder(iterator, loader, instrumentation, delivered)

    def patch_class(cls: type) -> None:
        _patch(stack, cls, "__init__", _in_phase(phase, "loader_init"))
        if makes_iterators(cls):
            _patch(stack, cls, "_get_iterator", get_iterator)
        elif not cls.__module__.startswith(("torch.", "torchdata.", "accelerate.")):
            _patch(stack, cls, "__iter__", iterate)

    _patch_family(stack, DataLoader, patch_class)


def patch_loader_states(
    stack: ExitStack, taken: Callable[[Any, Any], None], loaded: Callable[[Any, Any], None]
) -> None:
    """Until `stack` closes, call these with a loader and each state that the program takes of it or gives to it."""

    def state_dict(plain: Around, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        taken(loader, state := plain(loader, *args, **kwargs))
        return state

    def load_state_dict(plain: Around, loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = plain(loader, *args, **kwargs)
        loaded(loader, next(iter((*args, *kwargs.values())), None))
        return result

    def patch_class(cls: type) -> None:
        for around in (state_dict, load_state_dict):
            _patch(stack, cls, around.__name__, around)

    _patch_family(stack, DataLoader, patch_class)


def patch_before(stack: ExitStack, cls: type, name: str, before: Callable[[Any], None]) -> None:
    """Until `stack` closes, call `before` with the instance at each call of a method that a class has or inherits."""

    def around(plain: Around, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        before(instance)
        return plain(instance, *args, **kwargs)

    for owner in [one for one in cls.__mro__ if name in vars(one)][:1]:
        _patch(stack, owner, name, around)


def patch_lightning(stack: ExitStack, phase: Phase, on_trainer: Callable[[Any], None]) -> None:
    """Until `stack` closes, time the start-up of datamodules, and call `on_trainer` with each new Trainer."""

    def patch_class(cls: type) -> None:
        if inspect.isfunction(plain := vars(cls).get("__init__")):
            stack.callback(patches.replace(cls, "__init__", patches.disguised(_timed_constructor(phase, plain), plain)))
        for name in ("prepare_data", "setup"):
            _patch(stack, cls, name, _in_phase(phase, name))

    def init_trainer(plain: Around, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        plain(trainer, *args, **kwargs)
        on_trainer(trainer)

    for package in filter(importlib.util.find_spec, PACKAGES):
        lightning = importlib.import_module(package)
        _patch_family(stack, lightning.LightningDataModule, patch_class)
        _patch(stack, lightning.Trainer, "__init__", init_trainer)


def _in_phase(phase: Phase, name: str) -> Around:
    def around(plain: Around, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        with phase(name, subject):
            return plain(subject, *args, **kwargs)

    return around


class _NoArguments:
    def __init__(self) -> None:
        pass


def _timed_constructor(phase: Phase, plain: Around) -> Around:
    """Wrap a datamodule's constructor so that `save_hyperparameters` still finds the arguments of every subclass.

    Lightning collects them by climbing the stack, for as long as each frame belongs to an `__init__` and has a
    `__class__` variable. So the wrapper is a single frame that passes for a constructor without arguments.
    """
    uses_super = "__class__" in plain.__code__.co_freevars

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # Lightning skips a constructor that lacks the variable, and must then skip its wrapper too.
        if uses_super:
            __class__ = _NoArguments  # noqa: F841
        with phase("init", self):
            plain(self, *args, **kwargs)

    return __init__


def _patch(stack: ExitStack, cls: type, name: str, around: Around) -> None:
    """Wrap a method that the class itself defines, until `stack` closes."""
    if inspect.isfunction(vars(cls).get(name)):
        stack.callback(patches.wrap(cls, name, around))


def _patch_family(stack: ExitStack, base: Any, patch_class: Callable[[type], None]) -> None:
    """Patch a class, its subclasses, and those that the program has yet to define, but none of our own."""
    stack.callback(patches.for_each_subclass(base, lambda cls: patch_class(cls) if base_of(cls) is cls else None))
