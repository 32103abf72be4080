"""Put back the state that looking at data advances, so that the run that follows is as it would have been."""

from __future__ import annotations

import argparse
import functools
import gc
import sys
import threading
import types
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from datafetch.hooks.callback import FlashCallback
from datafetch.integrations.lightning.stand_in import StandInTrainer
from datafetch.integrations.tokenizers.settings import settings_restorer
from datafetch.values.generators import device_generators, get_state, global_generators, is_own_generator, set_state
from datafetch.values.reach import Reach, attributes_of, is_user_code
from datafetch.values.saved_state import SavedState

# A dry run is rare, so it can search much further than a worker does in each epoch.
_MOST_OBJECTS = 200_000
_PIPELINE_TYPES = (Dataset, Sampler, torch.nn.Module)
_PLAIN_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
_FRAMEWORKS = frozenset(("datafetch", "torch", "lightning", "pytorch_lightning", *sys.stdlib_module_names))
_CACHED_FUNCTION = type(functools.cache(len))


class Rewind:
    """A context that puts back, on leaving, the global generators and all the state that it was told to remember.

    A cache or a lazily made attribute is state like any other, since it may hold random draws or the last sample. It
    goes back together with its flags and counters, so the run builds it again. What is built in `keeping()` stays.

    Attributes:
        notes: One sentence for each thing that could not be put back, complete once the context is left.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._undo: dict[tuple[int, str], Callable[[], Any]] = {}
        self._state = SavedState()
        self._roots: list[object] = []

    def __enter__(self) -> Rewind:
        self._remember_generators((global_generators() | device_generators()).values())
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore_state()
        for undo in reversed(self._undo.values()):
            undo()

    def remember(self, root: object) -> None:
        """Remember the generators and the other state of all that `root` can reach, unless it is known already."""
        self._roots.append(root)
        self._search(root)

    def _search(self, root: object) -> None:
        reach = Reach(root, stop=_is_no_part_of_a_pipeline, limit=_MOST_OBJECTS)
        found = [one.obj for one in reach]
        self._remember_generators(filter(is_own_generator, found))
        for obj in found:
            self._remember_seeding(obj)
            if restore := settings_restorer(obj):
                self._undo.setdefault((id(obj), "tokenizer"), restore)
        self._state.save(filter(_owns_state, found))
        if reach.cut_short:
            self._note(f"Only the nearest {len(found):,} objects were searched for state to put back afterwards.")

    def remember_samplers(self, loader: Any) -> None:
        """Remember a loader's samplers, which may be of any class."""
        samplers = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
        for sampler in samplers:
            inner = (item for name, item in attributes_of(sampler).items() if "sampler" in name)
            samplers += [item for item in inner if not any(item is known for known in samplers)]
        self._state.save(filter(attributes_of, samplers))

    def remember_device(self, device: torch.device) -> None:
        """Remember the generator of the device on which the transfer hooks run."""
        self._remember_generators(device_generators(device).values())

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep what a block builds, as `setup` does. Only its random draws are undone."""
        self._restore_state()
        yield
        for root in self._roots:
            self._search(root)

    def _restore_state(self) -> None:
        state, self._state = self._state, SavedState()
        for note in state.restore():
            self._note(note)

    def _remember_seeding(self, obj: object) -> None:
        """Remember what even `setup` must not change: which generator an op has, and an epoch counter."""
        attributes = attributes_of(obj)
        for name, item in list(attributes.items()):
            is_epoch = type(item) is int and str(name).lstrip("_") == "epoch"
            if is_epoch or (id(item), "state") in self._undo:
                self._undo.setdefault((id(obj), name), functools.partial(attributes.__setitem__, name, item))
        if type(obj) is _CACHED_FUNCTION:
            known = _generators_in_cache(obj)
            self._remember_generators(known)
            self._undo.setdefault((id(obj), "cache"), functools.partial(_forget_new_generators, obj, known))

    def _remember_generators(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            if (id(generator), "state") not in self._undo:
                self._undo[id(generator), "state"] = functools.partial(set_state, generator, get_state(generator))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _is_no_part_of_a_pipeline(path: str, obj: object) -> bool:
    """A callback keeps what it saw, the stand-in Trainer drives the dry run, and a thread's state is its own."""
    return issubclass(type(obj), FlashCallback | StandInTrainer | threading.Thread)


def _owns_state(obj: Any) -> bool:
    """Whether to restore an object's attributes. Those of a library's file or connection must stay true to it."""
    kind = type(obj)
    if issubclass(kind, type):
        return is_user_code(obj.__module__)
    if kind is types.FunctionType:
        return is_user_code(obj.__module__) or _package(obj) not in _FRAMEWORKS
    if _package(kind) == "datafetch":
        return False
    if issubclass(kind, _PIPELINE_TYPES + _PLAIN_HOLDERS) or any(is_user_code(cls.__module__) for cls in kind.__mro__):
        return True
    return callable(obj) and _package(kind) not in _FRAMEWORKS


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def _generators_in_cache(function: object) -> list[Any]:
    """The generators that a function under `functools.cache` has returned. Only the collector can list its results."""
    held = gc.get_referents(function)
    held += [item for cache in held if type(cache) is dict for item in cache.values()]
    return list(filter(is_own_generator, held))


def _forget_new_generators(function: Any, known: list[Any]) -> None:
    if not known and _generators_in_cache(function):
        function.cache_clear()
