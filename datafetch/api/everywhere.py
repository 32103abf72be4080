"""Record every loader and datamodule of a program, by hooking their classes for the while."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, SequentialSampler, get_worker_info

from datafetch.api.monitor import DataMonitor
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.hooks.group import CallbackGroup, phase
from datafetch.hooks.observers import Observers
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import Yielded, instrumentation_of, instrumented_iterator, is_instrumented

Around = Callable[..., Any]
_in_iter: ContextVar[bool] = ContextVar("in_iter", default=False)


class _Quiet(DataMonitor):
    """Sees a Trainer's transfer hooks and losses for the program's fetcher, and neither logs nor prints."""

    _reports = False

    def __init__(self, fetcher: BaseDataFetcher, level: str) -> None:
        super().__init__(level)
        self.data_fetcher = fetcher

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self._stack is not None:
            self._stack.callback(setattr, self.data_fetcher, "_loop", self.data_fetcher._loop)
            self.data_fetcher._loop = None


class _Loaders:
    def __init__(self, fetcher: BaseDataFetcher) -> None:
        self._fetcher, self._observers = fetcher, Observers(fetcher)
        self._instrumentations: dict[tuple[type, type, str], dict[LoaderInstrumentation, Callable[[], Any]]] = {}
        self._has_shuffled = False

    def instrumentation_for(self, loader: Any) -> LoaderInstrumentation | None:
        if instrumentation_of(loader) or get_worker_info() is not None or not hasattr(loader, "dataset"):
            return None
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        in_order = isinstance(sampler, SequentialSampler) or getattr(sampler, "shuffle", True) is False
        # Nobody says which loader is which: evaluation runs without gradients, or in order after shuffled training.
        split = "val" if not torch.is_grad_enabled() or (in_order and self._has_shuffled) else "train"
        self._has_shuffled |= not in_order
        instrumentation = self._instrumentation_of(loader.dataset, type(sampler), split)
        frames = (frame.f_globals.get("__name__") for frame, _ in islice(traceback.walk_stack(None), 12))
        instrumentation.ahead = int("accelerate.data_loader" in frames)
        return instrumentation

    def _instrumentation_of(self, dataset: Any, sampler: type, split: str) -> LoaderInstrumentation:
        """Some programs make a new loader for each epoch, or even a new dataset: it carries on the old one's count."""
        known = self._instrumentations.setdefault((type(dataset), sampler, split), {})
        instrumentation = next(
            (
                instrumentation
                for wanted in (dataset, None)
                for instrumentation, held in known.items()
                if held() is wanted
            ),
            None,
        )
        if instrumentation is None:
            instrumentation = LoaderInstrumentation(self._observers, split, self._fetcher._loaders[split])
            instrumentation.is_automatic = True
            self._fetcher._loaders[split] += 1
        try:
            known[instrumentation] = weakref.ref(dataset)
        except TypeError:
            known[instrumentation] = lambda: None  # a list cannot be referred to weakly, and must not be kept alive
        return instrumentation

    def get_iterator(self, plain: Around, loader: Any) -> Any:
        instrumentation = self.instrumentation_for(loader)
        return (
            plain(loader)
            if instrumentation is None
            else instrumented_iterator(loader, instrumentation, lambda: plain(loader))
        )

    def iterate(self, plain: Around, loader: Any) -> Any:
        """For a subclass with an `__iter__` of its own, which may never reach torch's."""
        instrumentation = None if _in_iter.get() else self.instrumentation_for(loader)
        token = _in_iter.set(True)
        try:
            opened, iterator = instrumentation.opened if instrumentation else 0, plain(loader)
        finally:
            _in_iter.reset(token)
        return (
            iterator
            if instrumentation is None or is_instrumented(iterator)
            else Yielded(iterator, loader, instrumentation, opened)
        )


def _hook(stack: ExitStack, cls: type, name: str, around: Around) -> None:
    plain = vars(cls).get(name)
    if inspect.isfunction(plain):

        @functools.wraps(plain)
        def hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return around(plain, self, *args, **kwargs)

        setattr(cls, name, hooked)
        stack.callback(setattr, cls, name, plain)


def _in_phase(name: str) -> Around:
    def around(plain: Around, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        with phase(name, subject, CallbackGroup.get_instance()._callbacks):
            return plain(subject, *args, **kwargs)

    return around


def _hook_family(stack: ExitStack, base: Any, hook_one: Callable[[type], None]) -> None:
    """The class, its subclasses, and those that the program has yet to define."""
    waiting, seen = [base], set()
    while waiting:
        if (cls := waiting.pop()) not in seen:
            seen.add(cls)
            hook_one(cls)
            waiting += type.__subclasses__(cls)

    def on_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(base, cls).__init_subclass__(**kwargs)
        if "_datafetch_base" not in vars(cls):
            hook_one(cls)

    base.__init_subclass__ = classmethod(on_subclass)
    stack.callback(delattr, base, "__init_subclass__")


@contextmanager
def everywhere(fetcher: BaseDataFetcher, level: str) -> Iterator[None]:
    group, loaders = CallbackGroup.get_instance(), _Loaders(fetcher)

    def hook_loader(cls: type) -> None:
        _hook(stack, cls, "__init__", _in_phase("loader_init"))
        if cls.__module__.startswith(("torch.", "torchdata.")):
            if not getattr(vars(cls).get("_get_iterator"), "__module__", "").startswith("datafetch"):
                _hook(stack, cls, "_get_iterator", loaders.get_iterator)
        elif not cls.__module__.startswith("accelerate."):
            _hook(stack, cls, "__iter__", loaders.iterate)

    def hook_datamodule(cls: type) -> None:
        for method, name in (("__init__", "init"), ("prepare_data", "prepare_data"), ("setup", "setup")):
            _hook(stack, cls, method, _in_phase(name))

    def after_trainer_init(plain: Around, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        plain(trainer, *args, **kwargs)
        group.attach(trainer)
        trainer.callbacks.insert(0, _Quiet(fetcher, level))

    with ExitStack() as stack:
        group.register(fetcher)
        stack.callback(group.unregister, fetcher)
        _hook_family(stack, DataLoader, hook_loader)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            if importlib.util.find_spec(package):
                lightning = importlib.import_module(package)
                _hook_family(stack, lightning.LightningDataModule, hook_datamodule)
                _hook(stack, lightning.Trainer, "__init__", after_trainer_init)
        yield
