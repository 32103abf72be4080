"""List the leaves of a nested value with their paths, without reading anything that is lazy."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import is_array
from datafetch.values.containers import Items, holds_array, is_in_memory, mapping_items, sequence_items
from datafetch.values.packages import is_from
from datafetch.values.reach import all_attributes, attributes_of

Key = str | int
Path = tuple[Key, ...]

MAX_ITEMS = 64
MAX_LEAVES = 256
MAX_DEPTH = 8
# Even a walk of the whole value ends here, since a sample may refer to its entire dataset.
_MOST_PARTS = 1 << 21
# A shorter tuple is a record, such as (input, label), and not a vector.
SHORTEST_VECTOR_TUPLE = 5
LONGEST_VECTOR = 1_000_000

NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_PLACES = [(at,) for at in range(SHORTEST_VECTOR_TUPLE)]
# The types that were found to have no parts. Asking `isinstance` each time is most of a walk's cost.
_leaf_types: set[type] = set()
_MOST_LEAF_TYPES = 256


class Cut(NamedTuple):
    """Stands for what a walk left out."""

    reason: str


_ATOMS = (*NUMBERS, str, bytes, bytearray, memoryview, range, type(None), enum.Enum, os.PathLike, type, Cut)


def leaves(value: Any) -> list[tuple[Path, Any]]:
    """The leaves with their paths, and a `Cut` wherever the limits above leave some out.

    A list of numbers or of strings is one leaf.
    """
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
    except faults() as error:
        found.append((path, _unreadable(value, error)))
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


def all_leaves(value: Any) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, past the limits of `leaves`. A container that occurs twice is walked once."""
    seen: dict[int, Any] = {}
    waiting: list[tuple[Path, Any]] = [((), value)]
    room = _MOST_PARTS
    while waiting:
        path, part = waiting.pop()
        if type(part) in _leaf_types:
            yield path, part
        elif id(part) not in seen:
            try:
                parts = parts_of(part)
                items = [((*path, key), item) for key, item in islice(parts[1], room)] if parts else []
            except faults() as error:
                yield path, _unreadable(part, error)
                continue
            if parts is None:
                yield path, part
                continue
            if len(items) == room < parts[0]:
                yield path, Cut("too many items")
            seen[id(part)] = part
            room -= len(items)
            waiting += reversed(items)


def _unreadable(value: Any, error: Exception) -> Cut:
    return Cut(f"{type(value).__name__} could not be read: {type(error).__name__}")


def is_unread(leaf: Any) -> bool:
    """Whether a leaf has contents that were not read, since that might load them, use them up or change the run."""
    kind: type = type(leaf)
    if kind in _leaf_types or isinstance(leaf, _ATOMS) or is_array(leaf) or is_series(leaf):
        return False
    return any(hasattr(kind, name) for name in ("__getitem__", "__array__", "__next__")) and not is_in_memory(kind)


def parts_of(value: Any) -> tuple[int, Iterable[tuple[Key, Any]]] | None:
    """The number of a value's parts and each part with its key, or `None` for a leaf."""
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
        return _with_plain_keys(mapping_items(value))
    if isinstance(value, Sequence):
        return None if is_vector(value) else sequence_items(value)
    if dataclasses.is_dataclass(value):
        return _fields_of(value)
    if is_series(value):
        return None
    if callable(getattr(type(value), "keys", None)) and hasattr(type(value), "__getitem__"):
        return _with_plain_keys(mapping_items(value))
    attributes = [] if callable(value) else _public_attributes(value)
    return (len(attributes), attributes) if any(holds_array(item) for _, item in attributes) else None


def _with_plain_keys(items: Items | None) -> Items | None:
    return items and (items[0], ((key if type(key) is str else _key(key), item) for key, item in items[1]))


def _fields_of(value: Any) -> Items:
    """A dataclass's fields as they are stored. A property that stands in a field's place is not called."""
    stored = all_attributes(value)
    # A proxy stores nothing itself, and a tensorclass keeps its fields in a TensorDict.
    is_indirect = value.__class__ is not type(value) or "_tensordict" in stored
    found = []
    for field in dataclasses.fields(value):
        if field.name in stored:
            item = stored[field.name]
        elif is_indirect:
            item = getattr(value, field.name, None)
        else:
            item = inspect.getattr_static(value, field.name, None)
            if isinstance(item, MemberDescriptorType):  # an empty slot
                item = None
            elif hasattr(type(item), "__get__"):
                item = stored.get(f"_{field.name}", Cut("a property, which was not read"))
        found.append((field.name, item))
    return len(found), found


def _key(key: object) -> Key:
    if isinstance(key, enum.Enum):
        key = key.value
    return key if type(key) is int else str(key)


def _public_attributes(value: object) -> list[tuple[str, Any]]:
    stored = all_attributes(value)
    # Fingerprints depend on the order, which is that of the declaration.
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    names = (*attributes_of(value), *slots)
    return [(name, stored[name]) for name in names if not name.startswith("_") and name in stored]


def is_series(value: object) -> bool:
    # Every walk asks this, so the quick test of the name comes first.
    kind = type(value)
    return kind.__module__.startswith("pandas") and is_from(kind, "pandas") and getattr(value, "ndim", None) == 1


def is_vector(value: Any) -> bool:
    """Whether a sequence holds only strings, only numbers, or equally long lists of numbers."""
    if not isinstance(value, list | tuple) or not is_in_memory(value.__class__) or not 0 < len(value) <= LONGEST_VECTOR:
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
