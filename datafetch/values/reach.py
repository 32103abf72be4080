"""The objects that a dataset, op or sampler can reach, for finding the state that they own."""

from __future__ import annotations

import functools
import logging
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from datafetch.values.arrays import is_array

# Enough for any pipeline's ops, yet a dataset of a million rows costs milliseconds.
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 256
_INERT = (str, bytes, int, float, type(None), np.generic, type, types.ModuleType, logging.Logger, range)
_LIBRARIES = ("torch", "torchvision", "numpy", "PIL", "datafetch", "lightning", "pytorch_lightning", "random")


def reachable(root: object) -> Iterator[tuple[str, Any]]:
    """Each object once, nearest first, with a path that is the same in every process."""
    seen, waiting = {id(root): root}, deque([("", root)])
    while waiting:
        path, obj = waiting.popleft()
        yield path, obj
        try:
            for key, item in _neighbours(obj):
                if len(seen) < _MOST_OBJECTS and id(item) not in seen and not _is_inert(item):
                    seen[id(item)] = item
                    waiting.append((f"{path}.{key}" if path else str(key), item))
        except Exception:
            continue


def _is_inert(obj: object) -> bool:
    return issubclass(type(obj), _INERT) or is_array(obj)


def _neighbours(obj: Any) -> Iterator[tuple[object, Any]]:
    if type(obj) in (list, tuple):
        # A long list is data, unless it is a list of datasets or ops.
        is_data = len(obj) > _MOST_ITEMS and not hasattr(obj[0], "__dict__")
        yield from () if is_data else enumerate(islice(obj, _MOST_ITEMS))
    elif isinstance(obj, dict):
        yield from list(islice(obj.items(), _MOST_ITEMS))
    elif isinstance(obj, types.FunctionType):
        yield from referenced(obj)
    elif isinstance(obj, types.MethodType | types.BuiltinMethodType):
        yield "self", obj.__self__
        yield "function", getattr(obj, "__func__", None)
    elif isinstance(obj, functools.partial):
        yield from (("func", obj.func), ("args", obj.args), ("keywords", obj.keywords))
    elif type(obj).__name__ != "Trainer":
        yield from list(attributes_of(obj).items())
        for cls in type(obj).__mro__:
            if cls.__module__.partition(".")[0] not in (*_LIBRARIES, "builtins", "typing", "abc"):
                yield from ((f"{cls.__name__}.{name}", item) for name, item in class_state(cls))


def attributes_of(obj: object) -> dict[str, Any]:
    """The instance dict, without waking a `__getattr__`."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def class_state(cls: type) -> Iterator[tuple[str, Any]]:
    """A class's own data attributes, and the globals that its working methods name."""
    for name, item in list(vars(cls).items()):
        if isinstance(item, types.FunctionType):
            if name in ("__call__", "__getitem__", "__getitems__", "__iter__", "forward") or name[:2] != "__":
                yield from referenced(item)
        elif not name.startswith("_") and not hasattr(type(item), "__get__"):
            yield name, item


def referenced(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure variables, defaults and globals of a user's function, but no other global function."""
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES and not hasattr(function, "__wrapped__"):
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


def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that code names, its comprehensions and inner functions included."""
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in names_in(const))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
