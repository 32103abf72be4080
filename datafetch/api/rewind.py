"""Put back the state that looking at data advances, so that the run that follows is as it would have been."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import multiprocessing
import sys
import threading
import types
from collections import UserDict, UserList
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, Sampler

from datafetch.integrations.lightning.stand_in import StandInTrainer
from datafetch.integrations.tokenizers.settings import settings_restorer
from datafetch.interrupts import faults, ignoring
from datafetch.ops.datasets import locate
from datafetch.recording.probes import places_of_row
from datafetch.records.journal.pages import plain_index
from datafetch.session.callbacks import Listener
from datafetch.values.arrays import is_array
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.generators import device_generators, get_state, global_generators, is_own_generator, set_state
from datafetch.values.packages import is_user_code, package_of
from datafetch.values.reach import Reach, attributes_of
from datafetch.values.state.caches import CACHED_FUNCTION
from datafetch.values.state.contents import Place
from datafetch.values.state.objects import SavedState

# A dry run is rare, so it can search much further than a worker does in each epoch.
_MOST_OBJECTS = 200_000
_PIPELINE_TYPES = (Dataset, Sampler, torch.nn.Module)
_PLAIN_HOLDERS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
# A callback keeps what it saw, the stand-in Trainer drives the dry run, and a thread's state is its own.
_OUTSIDERS = (Listener, StandInTrainer, threading.Thread)
_FRAMEWORKS = frozenset(("datafetch", "torch", "lightning", "pytorch_lightning", *sys.stdlib_module_names))
_MOST_WRAPPERS = 4


class _SetUp(NamedTuple):
    """A call of `prepare_data` or `setup` that drew random numbers or changed the datamodule's data."""

    call: Callable[[], object]
    states: dict[int, bytes]  # of the generators before it, by id
    effect: Callable[[], object]
    first_effect: object


class Rewind:
    """A context that puts back, on leaving, the global generators and all the state that it was told to remember.

    A cache or a lazily made attribute is state like any other, since it may hold random draws or the last sample. It
    goes back together with its flags and counters, so the run builds it again. What `set_up` builds stays.

    Attributes:
        notes: One sentence for each thing that could not be put back, complete once the context is left.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._undo: dict[tuple[int, str], Callable[[], Any]] = {}
        self._generators: dict[int, Any] = {}
        self._state = SavedState(_is_row)
        self._before_set_up: SavedState | None = None
        self._set_ups: list[_SetUp] = []
        self._roots: list[object] = []

    def __enter__(self) -> Rewind:
        self._remember_generators((global_generators() | device_generators()).values())
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.put_back(*exception)
        finally:
            for undo in reversed(self._undo.values()):
                undo()

    def put_back(self, exception: object, *details: object) -> None:
        """Put back all but the generators. It may call `setup` again, so call it while the datamodule has a trainer."""
        state, before, set_ups = self._state, self._before_set_up, self._set_ups
        self._state, self._before_set_up, self._set_ups = SavedState(_is_row), None, []
        self._restore(state)
        if before and set_ups and (exception or not all(map(self._repeats, set_ups))):
            self._restore(before)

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

    def remember_loader(self, loader: Any) -> None:
        """Remember a loader's samplers, dataset and collate function, which may be of any class."""
        samplers = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
        for sampler in samplers:
            inner = (item for name, item in attributes_of(sampler).items() if "sampler" in name)
            samplers += [item for item in inner if not any(item is known for known in samplers)]
        self._state.save(filter(attributes_of, samplers))
        for name in ("dataset", "collate_fn"):
            place = Place(id(loader), f"{type(loader).__name__}.{name}", is_dataset=True)
            self._state.contents.save(place, [getattr(loader, name, None)])

    def remember_data(self, loaders: list[Any]) -> None:
        """Remember the large containers and arrays that these loaders, or anything else in this process, may change."""
        self._state.contents.save_data(has_workers=bool(loaders) and all(map(_forks_workers, loaders)))

    def remember_samples(self, dataset: Any, indices: Any) -> None:
        """Remember the stored rows of the samples that are about to be loaded, if some data was not saved whole."""
        contents = self._state.contents
        if (place := next(iter(contents.left_out or contents.mapped_files), None)) is None:
            return
        rows = []
        for index in indices if isinstance(indices, list | tuple) else [indices]:
            # A dataset of any shape must load.
            with ignoring():
                _, inner, position = locate(dataset, plain_index(index))
                is_bare = is_array(inner) or type(inner) is list
                for holder, key in [(inner, position)] if is_bare else places_of_row(inner, position, _MOST_WRAPPERS):
                    rows.append(holder[key : key + 1] if is_array(holder) else holder[key])
        contents.save(place, rows, are_rows=True)
        contents.save_data()

    def remember_device(self, device: torch.device) -> None:
        """Remember the generator of the device on which the transfer hooks run."""
        self._remember_generators(device_generators(device).values())

    def set_up(self, datamodule: Any, call: Callable[[], object], again: Callable[[], object]) -> None:
        """Make a call of `prepare_data` or `setup`, whose work stays unless the run's own call would then differ.

        The generators are put back, so the run's call must draw again what this one draws. A `setup` that skips its
        work the second time does not, and one that changes its data in place does so twice. Either is undone in full.
        `again` makes the same call unrecorded, which tells them from a `setup` that repeats itself.
        """
        self._restore(self._state)
        if self._before_set_up is None:
            self._before_set_up = self._state
            self._state.contents.save_data()
        generators, held = dict(self._generators), list(attributes_of(datamodule).items())
        names = [name for name, item in held if is_array(item) or type(item) is list]

        def effect() -> object:
            data = [_mark(attributes_of(datamodule).get(name)) for name in names]
            return data, list(map(get_state, generators.values()))

        states, before = {key: get_state(one) for key, one in generators.items()}, effect()
        self._state = SavedState(_is_row)
        try:
            call()
        finally:
            if (after := effect()) != before:
                self._set_ups.append(_SetUp(again, states, effect, after))
            for root in self._roots:
                self._search(root)

    def _repeats(self, set_up: _SetUp) -> bool:
        """Whether a second call, from the same generator states, has the effect of the first."""
        for key, state in set_up.states.items():
            set_state(self._generators[key], state)
        try:
            set_up.call()
        except faults():
            return False
        return set_up.effect() == set_up.first_effect

    def _restore(self, state: SavedState) -> None:
        for note in state.restore():
            self._note(note)
        for place in state.contents.left_out:
            self._note(
                f"{place.name} is too large to copy whole. Its rows at the indices that were read are put back, but a "
                "change in place to any other part of it would stay."
            )

    def _remember_seeding(self, obj: object) -> None:
        """Remember what even `setup` must not change: which generator an op has, and an epoch counter."""
        attributes = attributes_of(obj)
        for name, item in list(attributes.items()):
            is_epoch = type(item) is int and str(name).lstrip("_") == "epoch"
            if is_epoch or id(item) in self._generators:
                self._undo.setdefault((id(obj), name), functools.partial(attributes.__setitem__, name, item))

    def _remember_generators(self, generators: Iterable[Any]) -> None:
        for generator in generators:
            if id(generator) not in self._generators:
                self._generators[id(generator)] = generator
                self._undo[id(generator), "state"] = functools.partial(set_state, generator, get_state(generator))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _is_no_part_of_a_pipeline(path: str, obj: object) -> bool:
    return issubclass(type(obj), _OUTSIDERS)


def _owns_state(obj: Any) -> bool:
    """Whether to restore an object's attributes. Those of a library's file or connection must stay true to it."""
    kind = type(obj)
    if issubclass(kind, type):
        return is_user_code(obj.__module__)
    if kind in (types.FunctionType, CACHED_FUNCTION):
        return package_of(obj) not in _FRAMEWORKS
    if package_of(kind) == "datafetch":
        return False
    if issubclass(kind, _PIPELINE_TYPES + _PLAIN_HOLDERS) or _has_users_code(kind):
        return True
    return callable(obj) and package_of(kind) not in _FRAMEWORKS


def _is_row(kind: type) -> bool:
    """Whether to restore the attributes of such an object in a container: the user's own, or a library's record."""
    if issubclass(kind, (type, *_OUTSIDERS)) or package_of(kind) == "datafetch":
        return False
    is_record = dataclasses.is_dataclass(kind) or (hasattr(kind, "keys") and not hasattr(kind, "close"))
    return (
        issubclass(kind, _PLAIN_HOLDERS) or _has_users_code(kind) or (is_record and package_of(kind) not in _FRAMEWORKS)
    )


def _has_users_code(kind: type) -> bool:
    return any(is_user_code(cls.__module__) for cls in kind.__mro__)


def _forks_workers(loader: Any) -> bool:
    """Whether a loader's dataset works on copies. To spawn workers, torch moves its tensors to shared memory."""
    if not getattr(loader, "num_workers", 0):
        return False
    context = loader.multiprocessing_context or multiprocessing
    return (context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork"


def _mark(data: Any) -> object:
    """What shows that `setup` has changed an array, or added to a list of anything but the texts of a log."""
    return sum(not isinstance(item, str) for item in data) if type(data) is list else strided_fingerprint(data)
