"""Instrument torch's loader iterators, below any `__iter__` of the user's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import dataloader

from datafetch.integrations import torchdata
from datafetch.integrations.torch.envelope import RequestedIndices
from datafetch.integrations.torch.fetch import fetch_recorded
from datafetch.integrations.torch.iteration import LoaderInstrumentation, LoaderIteration
from datafetch.integrations.torch.journal_fetch import forget_journal
from datafetch.integrations.torch.workers.restarts import CUT_SHORT, Restarter
from datafetch.integrations.torch.workers.startup import WorkerInit
from datafetch.ops.subclass import per_class
from datafetch.recording.request import RecordRequest, starting_workers
from datafetch.recording.streams import start_stream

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
    """The first of the private names that we rely on which this release of torch lacks."""
    for name in _PRIVATE_NAMES:
        found: Any = dataloader
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is None:
            return name
    return None


def instrumentation_of(loader: object) -> LoaderInstrumentation | None:
    return getattr(type(loader), "_datafetch_instrumentation", None)


def is_instrumented(iterator: object) -> bool:
    return "_datafetch_iteration" in getattr(iterator, "__dict__", ())


def instrumented_iterator(loader: Any, instrumentation: LoaderInstrumentation, make: Callable[[], Any]) -> Any:
    """Call `make` for the loader's iterator, and give that a subclass which records."""
    if missing_private_name():
        with _pinning(loader, instrumentation):
            return make()
    iteration = LoaderIteration(instrumentation, loader)
    iteration.sent = iteration.received = torchdata.resumes_at(loader)
    if loader.num_workers:
        iteration.sent += loader.prefetch_factor * loader.num_workers
        requests = [iteration.request(batch) for batch in range(iteration.received, iteration.sent)]
        if torchdata.is_asked_for_state():
            # These batches are made now, though the loop, and the recording, may begin much later.
            requests = [request or RecordRequest(journal=True) for request in requests]
        # A stateful loader has its own ideas of where its sampler stands.
        if requests[0] and requests[0].tolerant and not hasattr(loader, "state_dict"):
            return _restarting_iterator(loader, iteration, requests, make)
        iterator = _start_workers(loader, iteration, requests, make)
        iterator.__class__ = _class_with_workers(type(iterator))
    else:
        with _pinning(loader, instrumentation):
            iterator = start_stream(loader.dataset, iteration.request(iteration.received), make)
        if not hasattr(iterator, "_dataset_fetcher"):
            return iterator
        iterator.__class__ = _class_without_workers(type(iterator))
    iterator._datafetch_iteration = iteration
    return iterator


def take_up_early_iterator(loader: Any, instrumentation: LoaderInstrumentation) -> None:
    """Record the iterator that a stateful loader made when it was asked for its state, and is about to use."""
    iterator = torchdata.early_iterator(loader)
    if iterator is None or missing_private_name():
        return
    before = vars(iterator).get("_datafetch_iteration")
    if before is None and loader.num_workers:
        return  # Its workers run without us.
    # Who drives the loader, and in which epoch, is known only now.
    iteration = iterator._datafetch_iteration = LoaderIteration(instrumentation, loader)
    if before is None:
        iteration.sent = iteration.received = iterator._num_yielded
        iterator.__class__ = _class_without_workers(type(iterator))
    else:
        iteration.sent, iteration.received, iteration.start = before.sent, before.received, before.start
        iteration.watch.take_over(before.watch)


@contextmanager
def _pinning(loader: Any, instrumentation: LoaderInstrumentation) -> Iterator[None]:
    """Keep a dry run's iterator from pinning memory if that would start CUDA, which a later fork could not use."""
    own = vars(loader).get("pin_memory")
    if not (own and instrumentation.stand_in_trainer) or torch.cuda.is_initialized():
        yield
        return
    vars(loader)["pin_memory"] = False
    try:
        yield
    finally:
        vars(loader)["pin_memory"] = own


def _start_workers(
    loader: Any, iteration: LoaderIteration, requests: list[RecordRequest | None], make: Callable[[], Any]
) -> Any:
    own = loader.worker_init_fn
    # Only for now, and past __setattr__: Lightning seeds workers where this is None, and replays assignments.
    vars(loader)["worker_init_fn"] = WorkerInit(own, loader.num_workers, requests, iteration.watch.new_folder())
    token = starting_workers.set(True)
    try:
        with iteration.sink.phase("worker_init", loader), _pinning(loader, iteration.instrumentation):
            iterator = make()
            iteration.watch.attach(iterator)
        return iterator
    except Exception as error:
        iteration.watch.failed_to_start(error)
        raise
    finally:
        starting_workers.reset(token)
        vars(loader)["worker_init_fn"] = own


def _restarting_iterator(
    loader: Any, iteration: LoaderIteration, requests: list[RecordRequest | None], make: Callable[[], Any]
) -> Any:
    """An iterator with workers that goes on when one of them dies."""

    def start(old: Any) -> Any:
        if old is None:
            return _start_workers(loader, iteration, requests, make)
        return _start_workers(
            loader, old._datafetch_iteration, requests, lambda: type(old).__init__(old, loader) or old
        )

    restarter = Restarter(loader, start)
    iterator = restarter.start()
    iterator.__class__ = _class_with_workers(type(iterator))
    iterator._datafetch_iteration, iterator._datafetch_restarter = iteration, restarter
    restarter.prime(iterator)
    return iterator


@per_class
def _class_without_workers(base: Any) -> type:
    def _next_data(self: Any) -> Any:
        iteration = self._datafetch_iteration
        # This test is all that a loader pays while nobody listens.
        if iteration.may_idle and iteration.sink.request(iteration.received) is None:
            forget_journal(self._dataset_fetcher)
            iteration.received += 1
            iteration.returned = None
            return base._next_data(self)
        return iteration.next_for_user(fetch_as_requested, self)

    def fetch_as_requested(self: Any) -> Any:
        iteration, fetcher = self._datafetch_iteration, self._dataset_fetcher
        request = iteration.request(iteration.received)
        if request is None:
            forget_journal(fetcher)
            return base._next_data(self)
        position = iteration.received * iteration.batch_size

        def fetch(indices: Any, own: Any = fetcher.fetch) -> Any:
            if dry_run := iteration.instrumentation.stand_in_trainer:
                dry_run.before_fetch(fetcher.dataset, indices)
            return fetch_recorded(fetcher, own, request, position, indices)

        fetcher.fetch = fetch
        try:
            return base._next_data(self)
        finally:
            del fetcher.fetch

    return type(base.__name__, (base,), {"_next_data": _next_data})


@per_class
def _class_with_workers(base: Any) -> type:
    def _next_index(self: Any) -> Any:
        indices, iteration = base._next_index(self), self._datafetch_iteration
        if iteration is None:
            return indices
        request = iteration.request(iteration.sent)
        iteration.sent += 1
        return indices if request is None else RequestedIndices(request, indices)

    def _next_data(self: Any) -> Any:
        iteration = self._datafetch_iteration
        return base._next_data(self) if iteration is None else iteration.next_for_user(receive, self)

    def receive(self: Any) -> Any:
        watch, restarter = self._datafetch_iteration.watch, self._datafetch_restarter
        while True:
            try:
                return base._next_data(self) if restarter is None else restarter.next(self, base._next_data)
            except StopIteration:
                raise
            except Exception as error:
                watch.raised(error)
                if restarter is None or not watch.deaths:
                    raise
            if not restarter.go_on(self):
                self._datafetch_iteration.sink.note(CUT_SHORT)
                raise StopIteration

    def _shutdown_workers(self: Any) -> None:
        try:
            if iteration := vars(self).get("_datafetch_iteration"):
                iteration.watch.release()
        finally:
            base._shutdown_workers(self)

    def _reset(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        # Persistent workers serve whichever loader asks, and the unwrapped one records nothing.
        before = self._datafetch_iteration
        instrumentation = instrumentation_of(loader) or (
            before.instrumentation if before and before.instrumentation.is_automatic else None
        )
        self._datafetch_iteration = instrumentation and LoaderIteration(instrumentation, loader)
        if instrumentation and before:
            self._datafetch_iteration.start = before.start  # the workers keep the seeds that they began with
            self._datafetch_iteration.watch.take_over(before.watch)
        base._reset(self, loader, *args, **kwargs)

    methods = {one.__name__: one for one in (_next_index, _next_data, _reset, _shutdown_workers)}
    return type(base.__name__, (base,), methods | {"_datafetch_restarter": None})


class YieldRecorder:
    """Wraps an iterator that is not torch's own, and records what it yields.

    It records nothing if the loader has delivered batches since it had `delivered`: then torch's is at work below.
    """

    def __init__(
        self, iterator: Iterator[Any], loader: Any, instrumentation: LoaderInstrumentation, delivered: int
    ) -> None:
        self._iterator, self._instrumentation, self._delivered = iterator, instrumentation, delivered
        self._iteration: LoaderIteration | None = None
        self._unused = LoaderIteration(instrumentation, loader)
        self._note = (
            f"Only what {type(loader).__name__} yielded was seen, as {_why_not_instrumented(iterator, loader)}."
        )

    def __iter__(self) -> YieldRecorder:
        return self

    def __next__(self) -> Any:
        if self._iteration is not None:
            return self._iteration.next(next, self._iterator, self._note)
        batch = next(self._iterator)
        if self._instrumentation.delivered != self._delivered:
            return batch
        self._iteration = self._unused
        return self._iteration.next(lambda _: batch, None, self._note)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def __length_hint__(self) -> int:
        return operator.length_hint(self._iterator)


def _why_not_instrumented(iterator: object, loader: Any) -> str:
    if name := missing_private_name():
        return f"this release of torch has no {name}"
    if iterator is vars(loader).get("_iterator"):
        return "its workers were started before it was wrapped"
    return "it does not make its batches through torch's iterator, or made that iterator before it was wrapped"
