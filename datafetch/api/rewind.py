"""Put back the state that looking at data would otherwise advance."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from datafetch.values.generators import get_state, global_generators, owned_generators, set_state
from datafetch.values.reach import Reach, attributes_of


class Rewind:
    """Restores, on leaving, each thing's state from when it was first remembered."""

    def __init__(self) -> None:
        self._undo: dict[tuple[int, str], Callable[[], Any]] = {}

    def __enter__(self) -> Rewind:
        generators = list(global_generators().values())
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators
        self._remember_generators(generators)
        return self

    def __exit__(self, *exception: object) -> None:
        for undo in reversed(self._undo.values()):
            undo()

    def remember(self, root: object) -> None:
        """The generators and epoch counters of all that `root` can reach."""
        generators = owned_generators(root).values()
        self._remember_generators(generators)
        owned = set(map(id, generators))
        for _, obj, _ in Reach(root):
            attributes = attributes_of(obj)
            for name, item in list(attributes.items()):
                # Seeding may replace an op's generator, and not only advance it.
                if id(item) in owned or (isinstance(item, int) and name.lstrip("_") == "epoch"):
                    self._keep(obj, name, functools.partial(attributes.__setitem__, name, item))

    def remember_samplers(self, loader: Any) -> None:
        """Samplers keep their position or epoch under any name."""
        waiting = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
        while waiting:
            attributes = attributes_of(sampler := waiting.pop())
            if attributes and (id(sampler), "") not in self._undo:
                lists = [(item, list(item)) for item in attributes.values() if type(item) is list]
                self._keep(sampler, "", functools.partial(_restore, attributes, dict(attributes), lists))
                waiting += [item for name, item in attributes.items() if "sampler" in name]

    def _remember_generators(self, generators: Any) -> None:
        for generator in generators:
            self._keep(generator, "state", functools.partial(set_state, generator, get_state(generator)))

    def _keep(self, obj: object, what: str, undo: Callable[[], Any]) -> None:
        self._undo.setdefault((id(obj), what), undo)


def _restore(attributes: dict[str, Any], before: dict[str, Any], lists: list[tuple[list[Any], list[Any]]]) -> None:
    attributes.clear()
    attributes.update(before)
    for items, content in lists:
        items[:] = content
