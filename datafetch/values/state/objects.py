"""Save the mutable state of Python objects, and put it back in place.

Nothing is deep-copied. Each object's attributes, each container's items and each array's numbers are saved on their
own, so every reference to them stays valid.
"""

from __future__ import annotations

import dis
import functools
import inspect
import io
import itertools
import multiprocessing.queues
import multiprocessing.sharedctypes
import operator
import queue
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from datafetch.interrupts import faults
from datafetch.values.generators import get_state, is_own_generator, set_state
from datafetch.values.packages import is_user_code
from datafetch.values.reach import PYDANTIC_DICTS, attributes_of, codes_in, names_in, namespaces_of, slots_of
from datafetch.values.state.caches import CACHED_FUNCTION, SavedCache
from datafetch.values.state.contents import ABSENT, CODE, Place, Saved, SavedContents, read_slot, write_slot

_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)


class SavedState:
    """The state of some objects, each as it was when it was first saved.

    Args:
        is_row: Whether to save the attributes of an object of this class, where one is found inside a container.

    Attributes:
        contents: What their containers and arrays hold. Large ones are saved only by its `save_data`.
    """

    def __init__(self, is_row: Callable[[type], bool]) -> None:
        self._seen: dict[int, Any] = {}
        self._saved: list[Saved] = []
        # Each says whether its owner has changed in a way that cannot be undone.
        self._spent: list[tuple[int, str | None, Callable[[], bool]]] = []
        self.contents = SavedContents(self._saved, self._seen, is_row, self._save_others)

    def save(self, owners: Iterable[Any]) -> None:
        """Save the variables of objects, classes and functions, and the containers and arrays that they hold."""
        owners = [owner for owner in owners if self._is_new(owner)]
        logs = _only_appended_to(owner for owner in owners if isinstance(owner, types.FunctionType))
        for owner in owners:
            is_named = isinstance(owner, (*CODE, CACHED_FUNCTION))
            label = getattr(owner, "__name__", "") if is_named else type(owner).__name__
            whole = Place(id(owner), label, issubclass(type(owner), Dataset))
            for name, variable in _variables(owner):
                value, place = variable.get(), whole._replace(name=f"{label}.{name}")
                self._saved.append(Saved(place, functools.partial(variable.restore, value)))
                if not (name in logs and type(value) is list):
                    self.contents.save(place, [value])
            self._save_owner(owner, whole)

    def restore(self) -> list[str]:
        """Put back all that has changed, and give a note for each thing that could not be."""
        notes, spent = [], set()
        for owner, name, has_changed in self._spent:
            if has_changed():
                # What the owner has built from a spent iterator could not be built again.
                spent.add(owner)
                notes += [f"{name} could not be rewound, so a run that follows may go on from here."] if name else []
        for place, restore in reversed(self._saved):
            try:
                if place.owner not in spent:
                    restore()
            except faults() as error:
                notes.append(f"{place.name} could not be put back as it was: {error}")
        return notes

    def _is_new(self, obj: object) -> bool:
        is_new = id(obj) not in self._seen
        self._seen[id(obj)] = obj
        return is_new

    def _save_owner(self, owner: Any, place: Place) -> None:
        """Save what an owner has besides its present variables."""
        kind = type(owner)
        # A lazy module that has made its parameters becomes another class, and cannot go back.
        self._spent.append((id(owner), None, lambda: type(owner) is not kind))
        if not issubclass(kind, types.FunctionType):
            names = set(_namespace(owner))
            self._saved.append(Saved(place, functools.partial(_remove_new_attributes, owner, names)))
        if kind is CACHED_FUNCTION:
            cache = SavedCache(owner)
            self._saved.append(Saved(place, cache.restore))
            self.contents.save(place, [cache.results])
        self.contents.save(place, self.contents.save_items(place, kind, [owner]))

    def _save_others(self, place: Place, values: list[Any]) -> None:
        """Save objects of one class that are neither containers nor arrays, if they have a state that we know."""
        kind = type(values[0])
        if kind in (types.MethodWrapperType, types.BuiltinMethodType):  # such as count().__next__
            self.contents.save(place, [value.__self__ for value in values])
        elif is_own_generator(values[0]):
            self._saved += (Saved(place, functools.partial(set_state, one, get_state(one))) for one in values)
        elif issubclass(kind, multiprocessing.sharedctypes.Synchronized):
            self._saved += (Saved(place, functools.partial(setattr, one, "value", one.value)) for one in values)
        elif issubclass(kind, io.IOBase):
            for file in values:
                self._save_file(place, file)
        elif (hasattr(kind, "__next__") or issubclass(kind, _QUEUES)) and not _is_ours(values[0]):
            for iterator in values:
                self._watch_iterator(place, iterator)

    def _save_file(self, place: Place, file: Any) -> None:
        if file.closed or not file.readable() or file.writable():
            return
        try:
            position = file.tell()
        except OSError:  # a pipe, or a text file that is being iterated
            self._watch_iterator(place, file)
        else:
            self._saved.append(Saved(place, functools.partial(file.seek, position)))

    def _watch_iterator(self, place: Place, iterator: Any) -> None:
        before = _position(iterator)
        label = f"{place.name} (a {type(iterator).__name__})"
        self._spent.append((place.owner, label, lambda: before is None or _position(iterator) != before))


class _Variable(NamedTuple):
    """An attribute, slot, global or closure variable. `get` and `set` use `ABSENT` for one that is not bound."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    def restore(self, value: Any) -> None:
        now = self.get()
        # An import is not repeated, and whoever attached an object of ours takes it off again.
        if now is not value and not (isinstance(now, types.ModuleType) or _is_ours(now) or _is_ours(value)):
            self.set(value)


def _variables(owner: Any) -> Iterable[tuple[str, _Variable]]:
    if type(owner) is types.FunctionType:
        yield from _variables_of_function(owner)
    elif issubclass(type(owner), type):
        for name in _namespace(owner):
            yield name, _Variable(functools.partial(vars(owner).get, name, ABSENT), _class_setter(owner, name))
    else:
        yield from ((name, _in_dict(attributes_of(owner), name)) for name in _namespace(owner))
        kind: type = type(owner)
        for name, slot in slots_of(kind).items():
            if name in PYDANTIC_DICTS or not name.startswith("__pydantic"):
                yield name, _in_slot(slot, owner)


def _variables_of_function(function: types.FunctionType) -> Iterable[tuple[str, _Variable]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, _in_slot(vars(types.CellType)["cell_contents"], cell)
    if is_user_code(function.__module__):
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            yield name, _in_slot(vars(types.FunctionType)[name], function)
        for namespace in namespaces_of(function):
            yield from ((name, _in_dict(namespace, name)) for name in names_in(function.__code__) if name[:2] != "__")


def _namespace(owner: Any) -> list[str]:
    if issubclass(type(owner), type):
        return [name for name in vars(owner) if not name.startswith(("__", "_abc_"))]
    return [name for name in attributes_of(owner) if not str(name).startswith("_datafetch")]


def _remove_new_attributes(owner: Any, names: set[str]) -> None:
    for name, variable in list(_variables(owner)) if set(_namespace(owner)) - names else ():
        if name not in names and name in _namespace(owner):
            variable.restore(ABSENT)


def _in_dict(namespace: dict[str, Any], name: str) -> _Variable:
    return _Variable(
        lambda: namespace.get(name, ABSENT),
        lambda value: namespace.pop(name) if value is ABSENT else operator.setitem(namespace, name, value),
    )


def _in_slot(slot: Any, holder: object) -> _Variable:
    return _Variable(functools.partial(read_slot, slot, holder), functools.partial(write_slot, slot, holder))


def _class_setter(cls: type, name: str) -> Callable[[Any], object]:
    return lambda value: delattr(cls, name) if value is ABSENT else setattr(cls, name, value)


def _is_ours(value: object) -> bool:
    return str(type(value).__module__).partition(".")[0] == "datafetch"


def _only_appended_to(functions: Iterable[types.FunctionType]) -> set[str]:
    """The names that these functions append to and never read. Such a list is the user's log, and not state."""
    appended: set[str] = set()
    read: set[str] = set()
    codes = list({function.__code__ for function in functions if is_user_code(function.__module__)})
    for code in codes:
        codes += codes_in(code)
        for this, following in itertools.pairwise(dis.get_instructions(code)):
            if this.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
                is_append = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval == "append"
                (appended if is_append else read).add(this.argval)
    return appended - read


def _position(iterator: Any) -> object:
    """What changes as an iterator advances, or `None` where nothing shows it."""
    if type(iterator) is itertools.count:
        return repr(iterator)
    if type(iterator) is types.GeneratorType:
        state = inspect.getgeneratorstate(iterator)
        return state if state in (inspect.GEN_CREATED, inspect.GEN_CLOSED) else None
    return operator.length_hint(iterator) if hasattr(type(iterator), "__length_hint__") else None
