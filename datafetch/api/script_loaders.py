"""Say which split each loader of an unchanged script is, by the user's word, its names and its order."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import SequentialSampler

from datafetch.integrations import accelerate
from datafetch.integrations.variables import Named, holders_of, variables
from datafetch.integrations.wrappers import torch_loader
from datafetch.training.loader_uses import DatasetMark
from datafetch.values.fields.roles import words_of

# In this order, as `train_eval_loader` does not train. A name may run on, as `testloader` does.
_NAMES = {
    "test": r"test.*",
    "val": r"(val|valid|validation|eval|evaluation|dev)(data|set|loader|dl|iter)*s?",
    "train": r".*train.*|trn",
}


def is_in_order(loader: Any) -> bool:
    samplers = accelerate.samplers_of(loader)
    sampler = samplers[-1] if samplers else None
    in_order = isinstance(sampler, SequentialSampler) or getattr(sampler, "shuffle", True) is False
    return in_order and not any(getattr(one, "shuffle", False) is True for one in samplers)


class GivenSplits:
    """The splits that the user has given with `--loader`, by the names of the script's variables."""

    def __init__(self, splits: Mapping[str, str]) -> None:
        self._splits, self._seen = dict(splits), set[str]()

    def split_of(self, loader: Any, named: list[Named] | None = None) -> str | None:
        if not self._splits:
            return None
        names = {name for name, _ in holders_of(loader, variables() if named is None else named)}
        self._seen |= names
        return next((split for name, split in self._splits.items() if name in names), None)

    def check(self) -> None:
        """Raise if a name has matched no loader."""
        if missing := self._splits.keys() - self._seen:
            known = f"Its loaders are in: {', '.join(sorted(self._seen))}." if self._seen else ""
            raise ValueError(
                f"--loader names {', '.join(sorted(missing))}, which holds no loader of the script. {known}"
            )


class ScriptLoader(NamedTuple):
    source: Any  # the `DataLoader`, or the iterable that the script has around it
    loader: Any
    split: str | None  # as the user or its name says
    name: str


def script_loaders(loaders: list[Any], given: GivenSplits) -> list[ScriptLoader]:
    named, found = variables(), []
    for loader in loaders:
        holders = holders_of(loader, named)
        words = [word for name, _ in holders for word in words_of(name)]
        by_name = (split for split, pattern in _NAMES.items() if any(re.fullmatch(pattern, word) for word in words))
        # An iterable around the loader, such as a prefetcher, may do work of its own. Accelerate's only moves batches.
        source = next((obj for _, obj in holders if torch_loader(obj) is None or accelerate.tells_epoch(obj)), loader)
        name = holders[-1][0] if holders else type(loader.dataset).__name__
        found.append(ScriptLoader(source, loader, given.split_of(loader, named) or next(by_name, None), name))
    return found


def training_loaders(loaders: list[ScriptLoader], in_use: Any = None) -> list[ScriptLoader]:
    """Those that clearly train, if any. `in_use` is the loader that was last iterated before a backward pass."""
    unnamed = [one for one in loaders if one.split is None]
    shuffled = [one for one in unnamed if not is_in_order(one.loader)]
    return (
        [one for one in loaders if one.split == "train"]
        or [one for one in unnamed if one.loader is in_use]
        or (shuffled if len(shuffled) == 1 else [])
        or [one for one in loaders if one.loader is in_use]
    )


def by_split(loaders: list[ScriptLoader], trained: list[ScriptLoader]) -> dict[str, list[ScriptLoader]]:
    """All others are held out. A second pass over a training set is left out."""
    others = [one for one in loaders if not any(one is train for train in trained)]
    marks = [[DatasetMark.of(one.loader.dataset) for one in some] for some in (trained, others)]
    found = {"train": trained} if trained else {}
    for one, mark in zip(others, marks[1], strict=True):
        if not mark.is_second_pass(*marks):
            found.setdefault(one.split or "val", []).append(one)
    return found
