"""Tell which of a script's loaders it trains on, by which of them have a batch out when a backward pass runs."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

from datafetch.interrupts import ignoring
from datafetch.records.run import Run
from datafetch.session.arrivals import MOST_WAITING, Arrival

Key = tuple[str, int | None]


class DatasetMark(NamedTuple):
    """What a dataset is known by, without keeping it alive."""

    identity: Any
    kind: type
    size: int | None

    @classmethod
    def of(cls, dataset: Any) -> DatasetMark:
        identity, size = object(), None
        with ignoring(TypeError):
            identity = weakref.ref(dataset)
        with ignoring():
            size = len(dataset)
        return cls(identity, type(dataset), size)

    def is_second_pass(self, trained: list[DatasetMark], held_out: list[DatasetMark]) -> bool:
        """Whether it is a training set again, as for a neighbour bank.

        A copy with other ops may as well be an evaluation set with the wrong files, unless there is another such set.
        """
        is_ref = isinstance(self.identity, weakref.ref)
        if is_ref and any(one.identity is self.identity for one in trained):
            return True
        sizes = {one[1:] for one in trained if one.size}
        return self[1:] in sizes and any(one[1:] not in sizes for one in held_out)


class LoaderUses:
    """Keeps `run.renamed` up to date. Until a backward pass has been seen, the guessed splits stand.

    Any thread that fetches may call `add`, `arrived` and `ended`. The loop's thread calls `backward`.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, threading.RLock()
        self._guessed: dict[Key, tuple[DatasetMark, str | None]] = {}  # each with the split that the user gave it
        self._trained: set[Key] = set()
        self._fresh: dict[Key, deque[Arrival]] = {}  # the batches since the latest backward pass, by loader
        self._ended: set[Key] = set()
        self._open_before: set[Key] = set()

    def add(self, key: Key, dataset: Any, given: str | None) -> None:
        """Take in a loader whose split was guessed, or `given`."""
        with self._lock:
            self._guessed[key] = DatasetMark.of(dataset), given
            self._rename()

    def arrived(self, arrival: Arrival) -> None:
        with self._lock:
            key = arrival.origin[:2]
            self._ended.discard(key)
            # The loader that delivered last comes last.
            self._fresh[key] = self._fresh.pop(key) if key in self._fresh else deque(maxlen=MOST_WAITING)
            if arrival.is_first:
                self._fresh[key].clear()
            self._fresh[key].append(arrival)

    def ended(self, key: Key) -> None:
        self._ended.add(key)

    def backward(self) -> list[Arrival]:
        """Take note of a backward pass, and return the batches that were wrongly taken to be held out."""
        with self._lock:
            fresh, self._fresh = self._fresh, {}
            if not fresh:
                return []
            # An evaluation between two steps has run out, or was left. It is not there again at the next step.
            still_open = fresh.keys() - self._ended
            used = still_open if len(still_open) == 1 else still_open & self._open_before
            self._open_before = still_open
            if not (still_open or self._trained):
                used = {next(reversed(fresh))}  # Its batches were read into a list.
            if used <= self._trained:
                return []
            missed = [one for key in used for one in fresh[key] if not self._run.trains_on(one.origin)]
            self._trained |= used
            self._rename()
            return [one for one in missed if self._run.trains_on(one.origin)]

    def _rename(self) -> None:
        if not self._trained:
            return
        splits = {
            key: given or ("train" if key in self._trained else "val") for key, (_, given) in self._guessed.items()
        }
        trained, held_out = (
            [self._guessed[key][0] for key in splits if splits[key] == one] for one in ("train", "val")
        )
        others, numbers = set(self._run.facts) - splits.keys(), defaultdict[str, Any](itertools.count)
        names: dict[Key, Key] = {}
        for key, split in splits.items():
            mark, given = self._guessed[key]
            # No check compares the samples of `predict` with those of training.
            split = "predict" if split == "val" and not given and mark.is_second_pass(trained, held_out) else split
            names[key] = next((split, number) for number in numbers[split] if (split, number) not in others)
        self._run.renamed = {key: name for key, name in names.items() if key != name}
