"""Let a scan go on past a sample that kills its worker, with new workers and the rest of the same epoch."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Each costs a new set of workers.
_MOST_DEATHS = 100
_LOOK_EVERY = 0.25  # seconds
CUT_SHORT = "A worker died where the scan could not go on, so the rest of that loader was not read."


class Restarter:
    """Stands for a loader's sampler, and remembers the batches that are with the workers.

    `start` initialises torch's iterator, which starts workers: a new one if it is given `None`.
    """

    def __init__(self, loader: Any, start: Callable[[Any], Any]) -> None:
        self._loader, self._start = loader, start
        self._name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = vars(loader)[self._name]
        self._rest: Iterator[Any] = iter(())
        self._again: deque[Any] = deque()
        self._sent: dict[int, Any] = {}  # by torch's number for the task
        self._count = self._deaths = 0
        self._is_starting = self._is_restarting = False

    def __iter__(self) -> Restarter:
        self._sent, self._count = {}, 0
        if not self._is_restarting:
            self._rest, self._again = iter(self._sampler), deque()
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self._is_starting:
            raise StopIteration
        indices = self._sent[self._count] = self._again.popleft() if self._again else next(self._rest)
        self._count += 1
        return indices

    def start(self, iterator: Any = None) -> Any:
        """Start workers that have nothing to do yet, and keep torch from raising in the scan's code when one dies."""
        vars(self._loader)[self._name], self._is_starting = self, True
        try:
            iterator = self._start(iterator)
        finally:
            vars(self._loader)[self._name], self._is_starting = self._sampler, False
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
        return iterator

    def prime(self, iterator: Any) -> None:
        """Give the workers their first batches."""
        iteration = iterator._datafetch_iteration
        iteration.sent = iteration.received
        for _ in range(iterator._prefetch_factor * iterator._num_workers):
            iterator._try_put_index()

    def next(self, iterator: Any, next_data: Callable[[Any], Any]) -> Any:
        """Call torch's `_next_data`, which would look for dead workers only every five seconds."""
        self._forget_delivered(iterator)
        if iterator._timeout:
            return next_data(iterator)
        iterator._try_get_data = functools.partial(iterator._try_get_data, _LOOK_EVERY)
        try:
            return next_data(iterator)
        finally:
            del iterator._try_get_data

    def _forget_delivered(self, iterator: Any) -> None:
        self._sent = {task: self._sent[task] for task in iterator._task_info if task in self._sent}

    def go_on(self, iterator: Any) -> bool:
        """Replace the workers after a death, and say whether that could be done."""
        watch = iterator._datafetch_iteration.watch
        deaths, self._deaths = dict(watch.deaths), self._deaths + 1
        self._forget_delivered(iterator)
        # A worker that is alive may wait for good for a lock that the dead one held.
        workers = list(iterator._workers)
        watch.release()
        for worker in workers:
            worker.kill()
        iterator._shutdown_workers()
        # A persistent loader must not offer these workers to the next epoch, unless they are replaced.
        held, vars(self._loader)["_iterator"] = vars(self._loader).get("_iterator"), None
        is_hopeless = any(where.doing in ("starting up", "sharing") for _, where in deaths.values())
        if is_hopeless or iterator._dataset_kind or self._deaths > _MOST_DEATHS:
            return False
        for status, where in deaths.values():
            if where.samples:
                self._leave_out(status.indices, where.place)
        self._again.extendleft(reversed(self._sent.values()))
        own_class, self._is_restarting = type(iterator), True
        iterator.__class__ = own_class.__base__
        try:
            self.start(iterator)
        finally:
            iterator.__class__, self._is_restarting = own_class, False
        vars(self._loader)["_iterator"] = held
        self.prime(iterator)
        return True

    def _leave_out(self, fatal: list[Any], place: int | None) -> None:
        """Drop the sample at this place of a batch, or the whole batch if the place is not known."""
        for task, indices in self._sent.items():
            listed = [indices] if self._name == "sampler" else list(indices)
            if repr(listed) == repr(fatal):
                self._sent[task] = [one for at, one in enumerate(listed) if place is not None and at != place]
                if not self._sent[task]:
                    del self._sent[task]
                return
