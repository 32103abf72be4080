"""Find the objects that a dataset, op or sampler can reach, and so the state that it owns."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple, cast

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import is_array
from datafetch.values.packages import is_user_code, package_of
from datafetch.values.state.caches import CACHED_FUNCTION

# Enough for any pipeline's ops, yet a dataset of a million rows costs milliseconds.
MOST_OBJECTS = 20_000
# Each dataset that is found raises that limit, so that a ConcatDataset may have any number of parts.
_OBJECTS_PER_DATASET = 200
# A container with more items than this is taken for data, unless they are datasets or ops.
_MOST_ITEMS = 256
_INERT = (PurePath, str, bytes, int, float, type(None), np.generic, types.ModuleType, logging.Logger, range)
_LIBRARIES = ("torch", "torchvision", "numpy", "PIL", "datafetch", "lightning", "pytorch_lightning", "random")
_KNOWN_PACKAGES = frozenset((*_LIBRARIES, *sys.stdlib_module_names))
_WORKING_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__")
# The slots in which a pydantic model keeps the attributes that are not fields.
PYDANTIC_DICTS = ("__pydantic_private__", "__pydantic_extra__")

Links = Iterator[tuple[object, Any]]
Stop = Callable[[str, Any], bool]


class Reached(NamedTuple):
    """An object, its path from the root, and the object through which it was found."""

    path: str
    obj: Any
    parent: Any


class Reach:
    """Iterates over all that `root` can reach: each object once, by a path that is the same in every process.

    Saved captures name generators by these paths. So every direct link is followed, nearest first, before any indirect
    one, and a new kind of link belongs in `_indirect_links`, where it cannot rename anything.

    Args:
        path: The root's own path.
        stop: Gets each object's path and the object. Where it returns true, the object is left out.
        limit: About how many objects to visit. `cut_short` says afterwards whether there were more.
    """

    def __init__(self, root: object, *, path: str = "", stop: Stop | None = None, limit: int = MOST_OBJECTS) -> None:
        self._root, self._stop, self._limit = Reached(path, root, None), stop, limit
        self.cut_short = False

    def __iter__(self) -> Iterator[Reached]:
        self._seen = {id(self._root.obj): self._root.obj}
        self._room = self._limit
        waiting, visited = deque([self._root]), deque[Reached]()
        while waiting:
            visited.append(found := waiting.popleft())
            yield found
            waiting += self._follow(found, _direct_links)
        # The user's data may have used up the limit, and must not hide the state behind the indirect links.
        self._room = max(self._room, self._limit // 4)
        late: set[int] = set()
        while visited:
            origin = visited.popleft()
            for links in (_direct_links, _indirect_links) if id(origin.obj) in late else (_indirect_links,):
                for found in self._follow(origin, links):
                    visited.append(found)
                    late.add(id(found.obj))
                    yield found

    def _follow(self, origin: Reached, links: Callable[[Any], Links]) -> list[Reached]:
        found = []
        try:
            for key, item in links(origin.obj):
                if id(item) in self._seen or issubclass(type(item), _INERT) or is_array(item):
                    continue
                self._room += _OBJECTS_PER_DATASET * _is_dataset(item)
                if self._room <= 0:
                    self.cut_short = True
                    break
                self._room -= 1
                self._seen[id(item)] = item
                found.append(Reached(f"{origin.path}.{key}" if origin.path else str(key), item, origin.obj))
        except faults():  # A proxy may refuse any question, and another thread may be changing a container.
            pass
        return [one for one in found if not (self._stop and self._stop(one.path, one.obj))]


def _is_dataset(obj: object) -> bool:
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    return issubclass(type(obj), dataset)


def _direct_links(obj: Any) -> Links:
    """Items, instance attributes, and what the methods of the object's classes name. Never a class."""
    return ((key, item) for key, item in _held_by(obj) if not issubclass(type(item), type))


def _held_by(obj: Any) -> Links:
    if type(obj) in (list, tuple):
        is_data = len(obj) > _MOST_ITEMS and not hasattr(obj[0], "__dict__")
        yield from () if is_data else enumerate(islice(obj, _MOST_ITEMS))
    elif isinstance(obj, dict):
        yield from list(islice(dict.items(obj), _MOST_ITEMS))
    elif isinstance(obj, types.FunctionType):
        yield from referenced(obj)
    elif isinstance(obj, types.MethodType | types.BuiltinMethodType):
        yield "self", obj.__self__
        yield "function", getattr(obj, "__func__", None)
    elif isinstance(obj, functools.partial):
        yield from (("func", obj.func), ("args", obj.args), ("keywords", obj.keywords))
    elif not isinstance(obj, type) and type(obj).__name__ != "Trainer":
        yield from list(attributes_of(obj).items())
        for cls in type(obj).__mro__:
            if package_of(cls) not in (*_LIBRARIES, "builtins", "typing", "abc"):
                yield from ((f"{cls.__name__}.{name}", item) for name, item in class_state(cls))


def _indirect_links(obj: Any) -> Links:
    """Slots, private attributes, the rest of a long list of parts, the user's classes, and helper functions."""
    kind = type(obj)
    if issubclass(kind, type):
        yield from _members(obj) if is_user_code(obj.__module__) else ()
    elif kind is types.FunctionType:
        yield from _helpers(obj)
    elif kind.__name__ != "Trainer":
        yield from _more_items(obj)
        yield from all_attributes(obj).items()
        yield from ((cls.__name__, cls) for cls in kind.__mro__ if is_user_code(cls.__module__))
        if kind is types.MethodType:
            yield "self", obj.__self__
        elif callable(obj) or _is_dataset(obj):
            # An installed op may use a helper too, but only its working methods are worth the search.
            yield from ((name, getattr(kind, name, None)) for name in (*_WORKING_METHODS, "forward"))
            yield from _cached_methods(cast(type, kind))


@functools.lru_cache(maxsize=1024)
def _cached_methods(kind: type) -> list[tuple[str, Any]]:
    """Those of an installed class. All members of the user's own classes are followed anyway."""
    installed = [cls for cls in kind.__mro__ if not is_user_code(cls.__module__)]
    members = [(name, item) for cls in installed for name, item in list(vars(cls).items())]
    return [(name, item) for name, item in members if type(item) is CACHED_FUNCTION]


def _more_items(obj: Any) -> Links:
    base = next((base for base in (dict, list, tuple, deque) if issubclass(type(obj), base)), None)
    if base is None:
        return iter(())
    items = dict.items(obj) if base is dict else enumerate(base.__iter__(obj))
    first = list(islice(items, _MOST_ITEMS))
    if base.__len__(obj) <= _MOST_ITEMS:
        return iter(first)
    # Touching every row of the user's data would copy its memory into each forked worker.
    if any(_is_dataset(item) or (callable(item) and not hasattr(type(item), "__len__")) for _, item in first):
        return iter(dict.items(obj)) if base is dict else enumerate(base.__iter__(obj))
    return iter(())


def _members(cls: type) -> Links:
    """A class's data attributes, private ones too, and its functions of every kind."""
    for name, item in list(vars(cls).items()):
        if isinstance(item, staticmethod | classmethod):
            yield name, item.__func__
        elif isinstance(item, property):
            yield name, item.fget
        elif name in (*_WORKING_METHODS, "__next__") or not name.startswith(("__", "_abc_")):
            yield name, item
    yield from ((base.__name__, base) for base in cls.__bases__)


def _helpers(function: types.FunctionType) -> Links:
    """A function's attributes and keyword defaults, and the functions, classes and modules' members that it names."""
    if package_of(function) in _KNOWN_PACKAGES:
        return
    yield from list(vars(function).items())
    yield from (function.__kwdefaults__ or {}).items()
    yield from referenced(function)
    for namespace in namespaces_of(function):
        for name in names_in(function.__code__):
            item = namespace.get(name)
            is_code = type(item) is types.FunctionType or issubclass(type(item), type)
            if not is_code or item.__module__ == function.__module__ or is_user_code(item.__module__):
                yield name, item


def namespaces_of(function: types.FunctionType) -> list[dict[str, Any]]:
    """A function's globals, and those of the user's modules that it names."""
    found = [function.__globals__]
    for namespace in found:
        for item in map(namespace.get, names_in(function.__code__)):
            is_module = type(item) is types.ModuleType and is_user_code(item.__name__)
            if is_module and not any(vars(item) is known for known in found):
                found.append(vars(item))
    return found


def attributes_of(obj: object) -> dict[str, Any]:
    """The instance dict itself, without waking a `__getattr__`."""
    if type(obj) is functools.partial:
        return {}  # asking would create its dict, and so change its pickle
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def all_attributes(obj: object) -> dict[str, Any]:
    """A new dict of an object's attributes: its instance dict, its slots, and pydantic's private and extra ones.

    No property, `__getattr__` or other code of the object runs.
    """
    found = dict(attributes_of(obj))
    kind: type = type(obj)
    for name, slot in slots_of(kind).items():
        try:
            item = slot.__get__(obj)
        except AttributeError:  # The slot is empty.
            continue
        if name in PYDANTIC_DICTS:
            found.update(item or {})
        elif not name.startswith("__pydantic"):
            found[name] = item
    return found


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    """The descriptors of the slots that a class and its bases declare, by name."""
    return {
        name: member
        for cls in kind.__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def class_state(cls: type) -> Iterator[tuple[str, Any]]:
    """A class's own data attributes, and the globals that its working methods name."""
    for name, item in list(vars(cls).items()):
        if isinstance(item, types.FunctionType):
            if name in _WORKING_METHODS or name[:2] != "__":
                yield from referenced(item)
        elif not name.startswith("_") and not hasattr(type(item), "__get__"):
            yield name, item


def referenced(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure variables, defaults and globals of a user's function, but no other global function."""
    if package_of(function) in _LIBRARIES and not hasattr(function, "__wrapped__"):
        names: tuple[str, ...] = ()
    else:
        names = names_in(function.__code__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    yield from ((f"default{at}", item) for at, item in enumerate(function.__defaults__ or ()))
    for name in names:
        item = function.__globals__.get(name)
        if item is not None and not isinstance(item, types.FunctionType | types.BuiltinFunctionType):
            yield name, item


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that code names, its comprehensions and inner functions included."""
    inner = (name for one in codes_in(code) for name in names_in(one))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """The code of the functions, classes and comprehensions that are defined directly inside this code."""
    return [const for const in code.co_consts if isinstance(const, types.CodeType)]
