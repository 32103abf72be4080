"""Tap torch's loader iterators, below any `__iter__` of the user's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader

from datafetch.tap.envelope import Tagged
from datafetch.tap.fetch import fetch_observed
from datafetch.tap.order import starting_workers
from datafetch.tap.passes import LoaderTap, Pass
from datafetch.tap.subclass import per_class
from datafetch.tap.worker import StartWorker

_PRIVATE_NAMES = (
    "DataLoader._get_iterator",
    "_DatasetKind.create_fetcher",
    "_BaseDataLoaderIter._next_index",
    "_BaseDataLoaderIter._next_data",
    "_BaseDataLoaderIter._reset",
    "_utils.fetch._MapDatasetFetcher.fetch",
    "_utils.fetch._IterableDatasetFetcher.fetch",
)


def missing_private_name() -> str | None:
    for name in _PRIVATE_NAMES:
        found: Any = dataloader
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is None:
            return name
    return None


def tap_of(loader: object) -> LoaderTap | None:
    return getattr(type(loader), "_datafetch_tap", None)


def is_tapped(iterator: object) -> bool:
    return "_datafetch_pass" in getattr(iterator, "__dict__", ())


def tapped_iterator(loader: Any, tap: LoaderTap, make: Callable[[], Any]) -> Any:
    if missing_private_name():
        return make()
    this = Pass(tap, loader)
    this.sent = this.received = _resumes_at(loader)
    if loader.num_workers:
        own = loader.worker_init_fn
        this.sent += loader.prefetch_factor * loader.num_workers
        # Only for now, and past __setattr__: Lightning seeds workers where this is None, and replays assignments.
        vars(loader)["worker_init_fn"] = StartWorker(
            own, [this.order(batch) for batch in range(this.received, this.sent)]
        )
        try:
            with tap.sink._phase("worker_init", loader):
                iterator = _without_observers(make)
        finally:
            vars(loader)["worker_init_fn"] = own
        iterator.__class__ = _class_with_workers(type(iterator))
    else:
        iterator = make()
        if not hasattr(iterator, "_dataset_fetcher"):
            return iterator
        iterator.__class__ = _class_without_workers(type(iterator))
    iterator._datafetch_pass = this
    return iterator


def _without_observers(make: Callable[[], Any]) -> Any:
    token = starting_workers.set(True)
    try:
        return make()
    finally:
        starting_workers.reset(token)


def _resumes_at(loader: Any) -> int:
    """The batch at which torchdata's stateful loader will go on."""
    state = vars(loader).get("next_iter_state") or {}
    if "_snapshot" in state:
        return int(state["_snapshot"].get("_snapshot_step", 0) + state.get("_steps_since_snapshot", 0))
    return int(state.get("_num_yielded", 0))


@per_class
def _class_without_workers(base: Any) -> type:
    def _next_data(self: Any) -> Any:
        this = self._datafetch_pass
        # All that a loader pays while nobody watches.
        if this.may_idle and this.sink._order(this.received) is None:
            this.received += 1
            this.returned = None
            return base._next_data(self)
        return this.next_shown(fetch_as_ordered, self)

    def fetch_as_ordered(self: Any) -> Any:
        this, fetcher = self._datafetch_pass, self._dataset_fetcher
        order = this.order(this.received)
        if order is None:
            return base._next_data(self)
        position = this.received * this.batch_size
        fetcher.fetch = functools.partial(fetch_observed, fetcher, fetcher.fetch, order, position)
        try:
            return base._next_data(self)
        finally:
            del fetcher.fetch

    return type(base.__name__, (base,), {"_next_data": _next_data})


@per_class
def _class_with_workers(base: Any) -> type:
    def _next_index(self: Any) -> Any:
        indices, this = base._next_index(self), self._datafetch_pass
        if this is None:
            return indices
        order = this.order(this.sent)
        this.sent += 1
        return indices if order is None else Tagged(order, indices)

    def _next_data(self: Any) -> Any:
        this = self._datafetch_pass
        return base._next_data(self) if this is None else this.next_shown(base._next_data, self)

    def _reset(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        # Persistent workers serve whichever loader asks, and the unwrapped one records nothing.
        before = self._datafetch_pass
        tap = tap_of(loader) or (before.tap if before and before.tap.is_automatic else None)
        self._datafetch_pass = tap and Pass(tap, loader)
        if tap and before:
            self._datafetch_pass.start = before.start  # the workers keep the seeds that they began with
        base._reset(self, loader, *args, **kwargs)

    return type(base.__name__, (base,), {"_next_index": _next_index, "_next_data": _next_data, "_reset": _reset})


class Yielded:
    """Wraps an iterator that is not torch's own, and records what it yields unless the tap saw it below."""

    def __init__(self, iterator: Iterator[Any], loader: Any, tap: LoaderTap, opened: int, why: str = "") -> None:
        self._iterator, self._tap, self._opened = iterator, tap, opened
        self._pass: Pass | None = None
        self._unused = Pass(tap, loader)
        self._note = f"Only what {type(loader).__name__} yielded was seen, as {why or _why_untapped(iterator, loader)}."

    def __iter__(self) -> Yielded:
        return self

    def __next__(self) -> Any:
        if self._pass is not None:
            return self._pass.next(next, self._iterator, self._note)
        batch = next(self._iterator)
        if self._tap.opened != self._opened:
            return batch
        self._pass = self._unused
        return self._pass.next(lambda _: batch, None, self._note)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __length_hint__(self) -> int:
        return operator.length_hint(self._iterator)


def _why_untapped(iterator: object, loader: Any) -> str:
    if name := missing_private_name():
        return f"this release of torch has no {name}"
    if iterator is vars(loader).get("_iterator"):
        return "its workers were started before it was wrapped"
    return "it does not make its batches through torch's iterator, or made that iterator before it was wrapped"
