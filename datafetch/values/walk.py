"""The parts of a nested value, within bounds."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from datafetch.values.arrays import is_array

Key = str | int
Path = tuple[Key, ...]

MAX_ITEMS = 64
MAX_LEAVES = 256
MAX_DEPTH = 8
# A shorter tuple is a record, such as (input, label), and not a vector.
SHORTEST_VECTOR_TUPLE = 5
LONGEST_VECTOR = 1_000_000

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_ATOMS = (*NUMBERS, str, bytes, bytearray, memoryview, range, type(None), enum.Enum, os.PathLike, type)
_PLACES = [(at,) for at in range(SHORTEST_VECTOR_TUPLE)]
# The types that were found to have no parts. Asking `isinstance` each time is most of a walk's cost.
_leaf_types: set[type] = set()
_MOST_LEAF_TYPES = 256


class Cut(NamedTuple):
    """Stands for what a walk left out."""

    reason: str


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """Every leaf with its path. A list of numbers or of strings is one leaf."""
    # Most values are a lone array or a short record of them, which need no walk.
    if type(value) in _leaf_types:
        return [((), value)]
    is_record = type(value) is tuple or (type(value) is list and value and is_array(value[0]))
    if is_record and 0 < len(value) < SHORTEST_VECTOR_TUPLE and _leaf_types.issuperset(map(type, value)):
        return [(_PLACES[at], value[at]) for at in range(len(value))]
    found: list[tuple[Path, Any]] = []
    _descend(value, (), (), found)
    return found


def _descend(value: Any, path: Path, above: tuple[int, ...], found: list[tuple[Path, Any]]) -> None:
    if type(value) in _leaf_types:
        found.append((path, value))
        return
    try:
        parts = parts_of(value)
        items = list(islice(parts[1], MAX_ITEMS)) if parts else []
    except Exception as error:
        found.append((path, Cut(f"{type(value).__name__} could not be read: {type(error).__name__}")))
        return
    if parts is None or not items:
        found.append((path, value))
    elif id(value) in above:
        found.append((path, Cut("cycle")))
    elif len(path) >= MAX_DEPTH:
        found.append((path, Cut("nested deeper")))
    else:
        shown = 0
        for key, item in items:
            if len(found) >= MAX_LEAVES:
                break
            _descend(item, (*path, key), (*above, id(value)), found)
            shown += 1
        if shown < parts[0]:
            found.append(((*path, "..."), Cut(f"{parts[0] - shown:,} more items")))


def parts_of(value: Any) -> tuple[int, Iterable[tuple[Key, Any]]] | None:
    if isinstance(value, _ATOMS) or is_array(value):
        # A proxy passes for whatever it holds, so its type says nothing of the next one.
        if len(_leaf_types) < _MOST_LEAF_TYPES and value.__class__ is type(value):
            _leaf_types.add(type(value))
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        if (parts := getattr(value, "__dict__", {}).get("parts")) is not None:
            # What a file gives for an object of an unknown class.
            return (len(parts), parts.items()) if parts else None
        return len(value), zip(value._fields, value, strict=True)
    if isinstance(value, Mapping):
        return _by_key(value)
    if isinstance(value, Sequence):
        return None if is_vector(value) else (len(value), enumerate(value))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return len(names), ((name, getattr(value, name, None)) for name in names)
    if is_series(value):
        return None
    if callable(getattr(type(value), "keys", None)) and hasattr(type(value), "__getitem__"):
        return _by_key(value)
    attributes = [] if callable(value) else list(_attributes(value))
    return (len(attributes), attributes) if any(_holds_array(item) for _, item in attributes) else None


def _by_key(value: Any) -> tuple[int, Iterable[tuple[Key, Any]]]:
    # Not len(value) or iter(value): a TensorDict answers those with its batch dimension.
    keys = value.keys()
    return len(keys), ((_key(key), value[key]) for key in keys)


def _key(key: object) -> Key:
    if isinstance(key, enum.Enum):
        key = key.value
    return key if type(key) is int else str(key)


def _attributes(value: object) -> Iterator[tuple[str, Any]]:
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    for name in (*getattr(value, "__dict__", ()), *slots):
        if not name.startswith("_") and hasattr(value, name):
            yield name, getattr(value, name)


def _holds_array(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(is_array, islice(value.values(), MAX_ITEMS)))
    return is_array(value[0] if isinstance(value, list | tuple) and value else value)


def is_series(value: object) -> bool:
    pandas = type(value).__module__.partition(".")[0] == "pandas"
    return pandas and getattr(value, "ndim", None) == 1


def is_vector(value: Any) -> bool:
    """Whether a sequence holds only strings, only numbers, or equally long lists of numbers."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= LONGEST_VECTOR:
        return False
    if isinstance(value[0], list):
        width = len(value[0])
        rows = isinstance(value, list) and all(type(row) is list and len(row) == width for row in value)
        return rows and 0 < width * len(value) <= LONGEST_VECTOR and all(_all(row, NUMBERS) for row in value)
    if isinstance(value[0], str):
        return (isinstance(value, list) or len(value) >= SHORTEST_VECTOR_TUPLE) and _all(value, (str,))
    if isinstance(value, tuple) and len(value) < SHORTEST_VECTOR_TUPLE:
        return False
    return isinstance(value[0], NUMBERS) and _all(value, NUMBERS)


def _all(items: Iterable[object], kinds: tuple[type, ...]) -> bool:
    return all(issubclass(kind, kinds) for kind in set(map(type, items)))


def name_of(path: Path) -> str:
    """A path as a user would type it: `boxes[0].area`."""
    name = ""
    for key in path:
        if isinstance(key, int) or key in ("*", "..."):
            name += f"[{key}]"
        else:
            name += f".{key}" if name else key
    return name
