"""Read the items of a mapping or sequence without running code that might load, decode or draw random numbers.

A container's own `__getitem__` is called only if its library is known to hold items in memory. Any other container is
read from the dict or list in which it stores its items, and is left unread if it has none.
"""

from __future__ import annotations

import dis
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import FunctionType
from typing import Any

from datafetch.values.arrays import is_array
from datafetch.values.packages import is_from
from datafetch.values.reach import all_attributes

Items = tuple[int, Iterable[tuple[Any, Any]]]

_IN_MEMORY_PACKAGES = (
    "builtins",
    "collections",
    "omegaconf",
    "pandas",
    "tensordict",
    "torch_geometric",
    "transformers",
)
_ON_DISK_CLASSES = ("PersistentTensorDict",)
_ITEMS_SAMPLED = 64


def mapping_items(mapping: Any) -> Items | None:
    """The number of items and each key with its value, or `None` if the values may be lazy."""
    if type(mapping) is dict:
        return len(mapping), mapping.items()
    look_up = mapping.__getitem__ if is_in_memory(mapping.__class__) else _stored_look_up(mapping)
    if look_up is None:
        return None
    # Not len(mapping) or iter(mapping): a TensorDict answers those with its batch dimension.
    keys = mapping.keys()
    return len(keys), ((key, look_up(key)) for key in keys)


def sequence_items(sequence: Any) -> Items | None:
    """The number of items and each position with its item, or `None` if the items may be lazy."""
    if is_in_memory(sequence.__class__):
        return len(sequence), enumerate(sequence)
    for base in (list, tuple, deque):
        if issubclass(type(sequence), base):
            return base.__len__(sequence), enumerate(base.__iter__(sequence))
    for name, stored in all_attributes(sequence).items():
        if type(stored) in (list, tuple, deque) and len(stored) == len(sequence):
            is_own_store = isinstance(sequence, UserList) and name == "data"
            if is_own_store or _only_looks_up(sequence, name) or any(map(holds_array, islice(stored, _ITEMS_SAMPLED))):
                return len(stored), enumerate(stored)
    return None


@lru_cache(maxsize=1024)
def is_in_memory(kind: Any) -> bool:
    """Whether indexing and iterating a container of this class only hands out what it holds."""
    if kind.__name__ in _ON_DISK_CLASSES:
        return False
    is_builtin = issubclass(kind, dict | list | tuple)
    for name in ("__getitem__", "__iter__") if issubclass(kind, list | tuple) else ("__getitem__",):
        owner = next((cls for cls in kind.__mro__ if name in vars(cls)), None)
        if owner is None:
            return False
        is_compiled = is_builtin and not isinstance(vars(owner)[name], FunctionType)  # as in torch.Size
        if not is_compiled and not is_from(owner, *_IN_MEMORY_PACKAGES):
            return False
    return True


def holds_array(value: object) -> bool:
    """Whether a value is an array, or a built-in container that begins with one."""
    kind = type(value)
    if issubclass(kind, dict):
        return any(map(is_array, islice(dict.values(value), _ITEMS_SAMPLED)))  # type: ignore[arg-type]
    for base in (list, tuple):
        if issubclass(kind, base):
            return is_array(next(base.__iter__(value), None))  # type: ignore[arg-type]
    return is_array(value)


def _stored_look_up(mapping: Any) -> Callable[[Any], Any] | None:
    for is_certain, stored in _stores(mapping):
        values = islice(dict.values(stored), _ITEMS_SAMPLED)
        # A lazy mapping has a dict with the same keys too, but of paths, offsets or functions.
        looks_like_data = is_certain or any(holds_array(item) or type(item) in (float, list) for item in values)
        if looks_like_data and all(dict.__contains__(stored, key) for key in mapping.keys()):  # noqa: SIM118
            return dict.__getitem__.__get__(stored)  # type: ignore[no-any-return]
    return None


def _stores(mapping: Any) -> Iterator[tuple[bool, dict[Any, Any]]]:
    """The dicts that might hold a mapping's values, each with whether it surely does if it has the keys."""
    if issubclass(type(mapping), dict):
        yield True, mapping
    attributes = all_attributes(mapping)
    for name, item in attributes.items():
        if issubclass(type(item), dict):
            yield (isinstance(mapping, UserDict) and name == "data") or _only_looks_up(mapping, name), item
    yield _names_in_getitem(mapping) in (("getattr",), ("__dict__",), ("vars",)), attributes


def _names_in_getitem(container: Any) -> tuple[str, ...] | None:
    method = type(container).__getitem__
    return method.__code__.co_names if isinstance(method, FunctionType) else None


def _only_looks_up(container: Any, attribute: str) -> bool:
    """Whether `__getitem__` does no more than `return self.<attribute>[key]`."""
    return _names_in_getitem(container) == (attribute,) and not _makes_calls(type(container).__getitem__)


@lru_cache(maxsize=256)
def _makes_calls(function: FunctionType) -> bool:
    return any(instruction.opname.startswith("CALL") for instruction in dis.get_instructions(function))


def short_items(value: Any, most: int) -> list[Any]:
    """The items of a plain list or tuple, or the values of a plain dict. A longer one holds data, and gives none."""
    if type(value) not in (list, tuple, dict) or len(value) > most:
        return []
    return list(value.values() if type(value) is dict else value)
