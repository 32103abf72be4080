"""Measure the lists and dicts that a dataset holds, to name the one that makes its workers grow."""

from __future__ import annotations

import sys
from itertools import islice
from typing import Any

from datafetch.ops.datasets import datasets_in
from datafetch.values.reach import attributes_of

_MOST_DATASETS = 64
_ITEMS_SIZED, _OTHER_OBJECT = 4, 200  # of each container; bytes


def _builtin_base(obj: object) -> Any:
    """The built-in container that an object is. Its methods run none of a subclass's code."""
    return next((kind for kind in (list, tuple, set, dict) if issubclass(type(obj), kind)), None)


def containers(dataset: Any) -> list[tuple[str, Any]]:
    """The containers that a dataset holds, or one that it wraps, each with its name."""
    held = ((one, pair) for one in datasets_in(dataset, _MOST_DATASETS) for pair in list(attributes_of(one).items()))
    return [(f"{type(one).__name__}.{name}", item) for one, (name, item) in held if _builtin_base(item)]


def container_sizes(dataset: Any) -> dict[str, int]:
    return {name: _builtin_base(item).__len__(item) for name, item in containers(dataset)}


def object_bytes(obj: object, depth: int = 6) -> int:
    """Roughly what the Python objects in nested containers take, from a few items of each."""
    if (kind := _builtin_base(obj)) is None:
        # An array's numbers are not written to when it is read, and other objects' sizes are their own code.
        return sys.getsizeof(obj) if type(obj) in (str, bytes, int, float) else _OTHER_OBJECT
    items = list(islice(getattr(kind, "values", kind.__iter__)(obj), _ITEMS_SIZED if depth else 0))
    inner = sum(object_bytes(item, depth - 1) for item in items) * kind.__len__(obj) // max(1, len(items))
    return int(kind.__sizeof__(obj) + inner)
