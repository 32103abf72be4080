"""Time a loader under some settings. This runs in a forked process."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from datafetch.integrations.torch.loader import detached_attributes
from datafetch.ops.subclass import base_of
from datafetch.values.arrays import is_tensor
from datafetch.values.generators import seed_all
from datafetch.values.walk import leaves

# Workers deliver in waves. The first is the epoch's start, and so many more give a rate.
_FEWEST_WAVES = 3


class Settings(NamedTuple):
    """The arguments of `DataLoader` that are tried."""

    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool

    @classmethod
    def of(cls, loader: Any) -> Settings:
        return cls(*(getattr(loader, name) for name in cls._fields))

    def with_workers(self, count: int, *, persistent: bool) -> Settings:
        return Settings(
            count, (self.prefetch_factor or 2) if count else None, persistent and count > 0, self.pin_memory
        )

    def arguments_for(self, loader: Any) -> dict[str, Any]:
        """What to pass to `DataLoader`, alone or over the arguments that `loader` was made with."""
        arguments = self._asdict()
        if self.prefetch_factor == (loader.prefetch_factor or 2) == 2:
            del arguments["prefetch_factor"]
        if not (self.pin_memory or loader.pin_memory):
            del arguments["pin_memory"]
        # torch refuses these without workers.
        unset = {"timeout": 0, "multiprocessing_context": None} if not self.num_workers else {}
        return arguments | {name: value for name, value in unset.items() if getattr(loader, name)}


class Run(NamedTuple):
    """What one run of a trial measured."""

    rate: float  # batches a second over a whole epoch
    start_share: float  # the part of an epoch that passes before its first batch
    batches: int | None  # of an epoch, if one ran to its end
    batch_bytes: int
    has_gpu: bool


def with_settings(loader: Any, settings: Settings) -> Any:
    """A loader of the user's class over the same dataset, with no workers running."""
    copy: Any = object.__new__(base_of(type(loader)))
    arguments = settings._asdict() | settings.arguments_for(loader)
    if "multiprocessing_context" in arguments:
        arguments["_DataLoader__multiprocessing_context"] = None
    vars(copy).update(detached_attributes(loader, copy) | arguments)
    # CUDA does not survive a fork, so it may be gone here.
    vars(copy)["pin_memory"] &= torch.cuda.is_available()
    return copy


def set_index_sampler(loader: Any, sampler: Any) -> None:
    vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = sampler


def follows_its_sampler(loader: Any) -> bool:
    """Whether an epoch ends with the sampler. A stream has none, and a subclass may run on by its own count."""
    return not isinstance(loader.dataset, IterableDataset) and type(loader).__iter__ is DataLoader.__iter__


class _Until:
    """A sampler that ends at a deadline, so that a long epoch's workers finish their work, as at a real end."""

    def __init__(self, sampler: Any, fewest: int) -> None:
        self.sampler, self.fewest, self.deadline, self.was_cut = sampler, fewest, 0.0, False

    def __iter__(self) -> Iterator[Any]:
        self.was_cut = False
        for count, indices in enumerate(self.sampler):
            if count >= self.fewest and time.perf_counter() > self.deadline:
                self.was_cut = True
                return
            yield indices


def timed_run(loader: Any, settings: Settings | None, seconds: float, seed: int, threads: int) -> Run:
    """Run for about `seconds`, after a warm-up. With `settings`, the loader is a `DataLoader`."""
    # Another seed reads other samples, so that no run profits from the cache that an earlier one filled.
    seed_all(seed)
    torch.set_num_threads(1 if settings and settings.num_workers else threads)
    has_gpu, wave, length = torch.cuda.is_available(), max(1, settings.num_workers if settings else 1), None
    with suppress(TypeError, NotImplementedError):
        length = len(loader)
    loader, until = with_settings(loader, settings) if settings else loader, None
    if settings and follows_its_sampler(loader):
        set_index_sampler(loader, until := _Until(loader._index_sampler, wave))
    # The first epoch pays for what is done once in a job, such as filling a cache or starting persistent workers.
    _, is_whole, batch = _epoch(loader, until, seconds / 3, wave, has_gpu=has_gpu)
    nbytes = sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(batch))
    epochs, deadline = list[list[float]](), time.perf_counter() + seconds
    while not epochs or (is_whole and time.perf_counter() + epochs[-1][-1] < deadline):
        marks, is_whole, _ = _epoch(loader, until, seconds, wave * (1 + _FEWEST_WAVES), has_gpu=has_gpu)
        epochs.append(marks)
        if len(marks) < 2:
            raise ValueError("The loader gave no batch in its second epoch.")
    if is_whole:
        count, total = sum(len(one) - 1 for one in epochs), sum(one[-1] for one in epochs)
        return Run(count / total, sum(one[0] for one in epochs) / total, len(marks) - 1, nbytes, has_gpu)
    *arrivals, end = marks
    steady = arrivals[wave - 1 :: wave]
    period = (steady[-1] - steady[0]) / (len(steady) - 1) / wave
    if not length or length <= len(arrivals):
        return Run(1 / period, 0, None, nbytes, has_gpu)
    total = end + (length - len(arrivals)) * period
    return Run(length / total, arrivals[0] / total, None, nbytes, has_gpu)


def _epoch(
    loader: Any, until: _Until | None, seconds: float, fewest: int, *, has_gpu: bool
) -> tuple[list[float], bool, Any]:
    """When each batch came and when the epoch was over, whether it ran to its end, and its last batch."""
    began, marks, batch, is_whole = time.perf_counter(), list[float](), None, True
    if until:
        until.deadline, until.fewest = began + seconds, fewest
    for batch in loader:
        if has_gpu:
            _send_to_gpu(batch)
        marks.append(time.perf_counter() - began)
        if until is None and len(marks) >= fewest and marks[-1] - marks[0] > seconds:
            is_whole = False
            break
    # Workers that are left with work to do take longer to stop than at a real end.
    end = time.perf_counter() - began if is_whole else marks[-1]
    return [*marks, end], is_whole and not (until and until.was_cut), batch


def _send_to_gpu(batch: Any) -> None:
    for _, leaf in leaves(batch):
        if is_tensor(leaf):
            leaf.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
