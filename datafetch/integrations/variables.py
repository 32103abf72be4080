"""Find the objects of a running script, and the names that it has for them. None of their code runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from datafetch.frames import local_values
from datafetch.integrations.frames import calling_frames
from datafetch.integrations.iterables.contents import contents_of, is_iterable_of_batches
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.datasets import is_dataset
from datafetch.values.packages import is_user_code, is_users_file
from datafetch.values.reach import all_attributes

# A longer container holds data. Loaders lie at most as deep as `self.data.loaders["val"]`.
_MOST_ITEMS, _DEEPEST, _MOST_OBJECTS = 64, 3, 20_000

Named = tuple[str, Any]


def variables() -> list[Named]:
    """The variables of the user's running functions and modules, and then their items and attributes."""
    frames = [one for one in calling_frames() if is_users_file(one.f_code.co_filename)]
    spaces = [*map(local_values, frames), vars(sys.modules["__main__"])]
    level = [pair for space in spaces for pair in list(space.items()) if not str(pair[0]).startswith("__")]
    found, seen = list(level), set[int]()
    for _ in range(_DEEPEST):
        unseen = {id(obj): (name, obj) for name, obj in level if id(obj) not in seen}
        seen.update(unseen)
        level = [pair for name, obj in unseen.values() for pair in _inside(name, obj)][:_MOST_OBJECTS]
        found += level
    return found


def _inside(name: str, obj: Any) -> Iterator[Named]:
    kind = type(obj)
    if issubclass(kind, dict) and dict.__len__(obj) <= _MOST_ITEMS:
        yield from ((key if type(key) is str else name, item) for key, item in list(dict.items(obj)))
    elif kind in (list, tuple) and len(obj) <= _MOST_ITEMS:
        yield from ((name, item) for item in obj)
    elif is_user_code(kind.__module__) and not (issubclass(kind, type | nn.Module) or is_dataset(obj)):
        yield from all_attributes(obj).items()


def holders_of(loader: Any, named: list[Named]) -> list[Named]:
    """The variables that hold a `DataLoader`: itself, or an iterable of batches that has no other inside."""
    return [(name, obj) for name, obj in named if [id(one) for one in _loaders_of(obj)] == [id(loader)]]


def _loaders_of(obj: Any) -> list[Any]:
    if (inner := torch_loader(obj)) is not None:
        return [inner]
    # An iterator is the loop's own, and has been started.
    is_source = hasattr(type(obj), "__iter__") and type(obj).__module__.partition(".")[0] not in ("builtins", "tqdm")
    return contents_of(obj).loaders if is_source and is_iterable_of_batches(obj) else []
