"""The batches that loaders have delivered and no step has taken yet, and how to recognise one of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from datafetch.records.incidents import Samples
from datafetch.records.log import BatchLog, Origin
from datafetch.values.arrays import host_numbers
from datafetch.values.walk import leaves

# A loader that runs further ahead of the steps than this has its oldest batches forgotten.
MOST_WAITING = 1024
_MOST_TENSORS = 8
_NUMBERS_PER_TENSOR = 32


class Signature:
    """What a batch can be recognised by: its tensors themselves, or a few of their numbers. It keeps none alive."""

    def __init__(self, batch: Any) -> None:
        tensors = _tensors_in(batch)
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._contents = set(map(_content_of, tensors)) - {None}

    @property
    def is_alive(self) -> bool:
        """Whether the program still holds any of the batch's tensors."""
        return any(tensor() is not None for tensor in self._tensors)

    def shared_with(self, other: Signature) -> tuple[int, int]:
        """How many tensors the two have in common, and how many with the same numbers."""
        ours = {id(tensor) for ref in self._tensors if (tensor := ref()) is not None}
        return sum(id(ref()) in ours for ref in other._tensors), len(self._contents & other._contents)


def _tensors_in(batch: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(batch) if isinstance(leaf, torch.Tensor)][:_MOST_TENSORS]


def _content_of(tensor: torch.Tensor) -> Hashable:
    """Evenly spaced numbers of a tensor, which a copy, a reshape or a wider type leaves the same."""
    if (numbers := host_numbers(tensor)) is None:
        return None
    # An odd stride, so that the numbers do not all come from one column of padding.
    return numbers.size, numbers.flat[:: numbers.size // _NUMBERS_PER_TENSOR | 1].real.astype("f8").tobytes()


@dataclass(eq=False)
class Arrival:
    """A batch as its loader delivered it."""

    origin: Origin
    signature: Signature
    log: BatchLog | None = field(default=None, repr=False)  # its indices and sources, if it was recorded
    is_first: bool = False  # of an iteration of its loader
    thread: object = None  # the one that fetched it
    caller: Hashable = None  # the frame whose `for` statement fetched it, if one did
    is_for_this_rank: bool = True  # false if the batches are cut up and sent to other ranks


class Loop(Protocol):
    """Works out the steps of a training loop from the batches that it gets. Any thread that fetches may call it."""

    def arrived(self, arrival: Arrival) -> None: ...

    def ended(self, origin: Origin, *, is_ahead: bool) -> None:
        """A loader ran out after `origin.batch` batches. If it `is_ahead`, the last one's step is still to come."""


class Training(Protocol):
    """The part of `training.run.TrainingRun` that a loader uses."""

    loop: Loop | None  # `None` under Lightning, whose transfer hooks tell which batch a step gets

    def expect(self, origin: Origin, batch: Any, size: int, samples: Callable[[], Samples]) -> None:
        """A batch of `size` samples has been delivered. If it is for training, it is on its way to a step."""


def best_matches(arrivals: Sequence[Arrival], signature: Signature) -> list[Arrival]:
    """The arrivals that have the most in common with a value, oldest first. Empty if none has anything."""
    scores = [arrival.signature.shared_with(signature) for arrival in arrivals]
    best = max(scores, default=(0, 0))
    return [arrival for arrival, score in zip(arrivals, scores, strict=True) if score == best and any(score)]
