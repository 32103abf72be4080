"""Let a script run until it begins to train, and then take the data, the model and the tokenizer that it has built."""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from datafetch import patches
from datafetch.api.script_loaders import GivenSplits, ScriptLoader, by_split, script_loaders, training_loaders
from datafetch.frames import local_value
from datafetch.integrations import transformers
from datafetch.integrations.frames import calling_frames, module_of
from datafetch.integrations.lightning.fitting import source_of_fit
from datafetch.integrations.patching import patch_lightning, patch_loaders
from datafetch.integrations.tokenizers.finding import only_tokenizer
from datafetch.integrations.torch.loader import detached_attributes
from datafetch.integrations.variables import variables
from datafetch.integrations.wrappers import torch_loader

_NO_LOADER = (
    "The script {} without a DataLoader or a Trainer in this process, so there is no data to read on its own. "
    "Plain `datafetch run` keeps a journal of a loop that has no loader."
)
_SPAWNS = (
    "The script starts {} processes of its own, in which it would train for real. Give it one process, or start its "
    "ranks with `torchrun -m datafetch run`."
)
_MOST_ITERATED = 8


class Taken(NamedTuple):
    """What a script has built. `loaders` are those of a plain loop, by split."""

    source: Any
    model: Any = None
    tokenizer: Any = None
    loaders: dict[str, list[ScriptLoader]] | None = None


class Takeover(ExitStack):
    """Watches a script until it is closed, and calls `then` once, with a function that gives what was `Taken`.

    A trainer begins to train when it is told to. A plain loop does when it has an optimizer, and starts on a loader
    while it is clear which one trains. Otherwise its first backward pass or optimizer step tells.
    """

    def __init__(self, given: GivenSplits, then: Callable[[Callable[[], Taken]], None]) -> None:
        super().__init__()
        self._given, self._then = given, then
        self._built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest: Callable[[], Any] = lambda: None  # the loader that was iterated last
        self._iterated: dict[int, ScriptLoader] = {}  # by dataset: copies, for a script that ends without training
        self._building = 0
        patch_loaders(self, self._phase, self._iterating)
        patch_lightning(self, self._phase, self._on_trainer)
        self.callback(patches.wrap(torch.optim.Optimizer, "__init__", self._make_optimizer))
        self.callback(patches.wrap(torch.autograd, "backward", self._training))
        self.callback(patches.before_optimizer_steps(self._training))
        for module in {torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]}:
            self.callback(patches.wrap(module, "start_processes", self._start_processes))

    def _take(self, take: Callable[[], Taken]) -> None:
        self.close()
        self._then(take)

    def ended(self) -> None:
        """The script has ended without training."""
        self._take(functools.partial(self._plain_loop, "ended"))

    def _on_trainer(self, trainer: Any) -> None:
        vars(trainer)["fit"] = lambda *args, **kwargs: self._take(lambda: Taken(*source_of_fit(*args, **kwargs)))

    def _make_optimizer(self, plain: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        plain(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _training(self, *args: Any, **kwargs: Any) -> None:
        self._take(functools.partial(self._plain_loop, "began to train"))

    def _start_processes(self, plain: Any, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
        def refuse() -> Taken:
            raise ValueError(_SPAWNS.format(nprocs))

        fn(0, *args) if nprocs == 1 else self._take(refuse)

    @contextmanager
    def _phase(self, name: str, subject: Any) -> Iterator[None]:
        if name != "loader_init":
            yield
            return
        if getattr(trainer := transformers.calling_trainer(), "is_in_train", False):
            self._take(lambda: Taken(trainer))
        self._building += 1
        try:
            yield
        finally:
            self._building -= 1
        self._built[id(subject)] = subject
        # Accelerate and Fabric build a loader anew from the one that they are given.
        for frame in calling_frames():
            if module_of(frame).startswith(("accelerate.", "lightning")):
                earlier = local_value(frame, "dataloader")
                if earlier is not subject:
                    self._built.pop(id(torch_loader(earlier)), None)

    def _iterating(self, loader: Any) -> None:
        is_the_loop = threading.current_thread() is threading.main_thread() and get_worker_info() is None
        if self._building or id(loader) not in self._built:
            return
        self._latest = weakref.ref(loader)
        if not is_the_loop:
            return
        loaders = self._loaders()
        if self._optimizers and training_loaders(loaders):
            self._take(functools.partial(self._plain_loop, "began to train", is_in_use=False))
        for one in (one for one in loaders if one.loader is loader and len(self._iterated) < _MOST_ITERATED):
            # The loader itself must be free to die, which shows that the script has replaced it.
            copy = object.__new__(type(loader))
            vars(copy).update(detached_attributes(loader, copy))
            self._iterated[id(loader.dataset)] = one._replace(source=copy, loader=copy)

    def _loaders(self) -> list[ScriptLoader]:
        return script_loaders([one for one in self._built.values() if hasattr(one, "dataset")], self._given)

    def _plain_loop(self, when: str, *, is_in_use: bool = True) -> Taken:
        gc.collect()
        loaders, has_ended = self._loaders(), when == "ended"
        datasets = {id(one.loader.dataset) for one in loaders}
        # The loader of a script that has read its batches into a list is gone too.
        if has_ended or not loaders:
            loaders = [one for key, one in self._iterated.items() if key not in datasets] + loaders
        if not loaders:
            raise ValueError(_NO_LOADER.format(when))
        self._given.check()
        trained = training_loaders(loaders, self._latest() if is_in_use and not has_ended else None)
        splits = by_split(loaders, trained or [one for one in loaders if one.split is None][:1])
        objects = [obj for _, obj in variables()]
        source = {split: [one.source for one in some] for split, some in splits.items()}
        return Taken(source, self._model_among(objects), only_tokenizer(objects), splits)

    def _model_among(self, objects: list[Any]) -> Any:
        """The outermost module that has all the parameters which are trained, unless another one has parameters too."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        modules = {id(obj): obj for obj in objects if issubclass(type(obj), torch.nn.Module)}
        owners = [one for one in modules.values() if trained and trained.issubset(map(id, one.parameters()))]
        # A head that is trained on a frozen backbone's features does not get the batches.
        has_others = any(
            next(one.parameters(), None) is not None and not _is_within(one, owners) for one in modules.values()
        )
        return None if has_others else max(owners, key=lambda one: len(list(one.modules())), default=None)


def _is_within(module: Any, models: list[Any]) -> bool:
    return any(module is inner for model in models for inner in model.modules())
