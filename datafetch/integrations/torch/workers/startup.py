"""Instrument a worker's dataset fetcher, which is the one place that sees both the indices and the samples."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.data import dataloader

from datafetch import patches
from datafetch.integrations.torch.envelope import RequestedIndices
from datafetch.integrations.torch.fetch import fetch_recorded
from datafetch.integrations.torch.journal_fetch import forget_journal
from datafetch.integrations.torch.workers.status import StatusReporter
from datafetch.ops.subclass import per_class
from datafetch.recording.request import RecordRequest
from datafetch.recording.streams import start_stream


@per_class
def _instrumented_class(base: Any) -> Any:
    def fetch(self: Any, indices: Any) -> Any:
        request = None
        if self._first_requests:
            request = self._first_requests.pop(0)
        if type(indices) is RequestedIndices:
            request, indices = indices
        position = self._position
        if self._is_stream:
            self._position += len(indices) if self.auto_collation else 1
        if request is None:
            forget_journal(self)
            return base.fetch(self, indices)
        indices = self._status.begin_batch(self, indices, position)
        try:
            envelope = fetch_recorded(self, super(cls, self).fetch, request, position, indices)
        except (Exception, KeyboardInterrupt):  # but not SystemExit, with which the worker dies in this batch
            self._status.end()
            raise
        self._status.end()
        for part in (envelope.log, envelope.entry):
            if part is not None:
                # Workers that are threads overwrite each other's `get_worker_info()`.
                part.worker = self._worker_id
        return envelope

    cls: Any = type(base.__name__, (base,), {"fetch": fetch})
    return cls


@dataclass
class _Worker:
    """What the thread of one worker needs to instrument its fetchers. A persistent worker makes one for each epoch."""

    id: int
    first_requests: list[RecordRequest | None]
    stream_request: RecordRequest | None  # decides whether a stream's statements are traced
    status: StatusReporter
    dataset: Any = None

    def claims(self, dataset: Any) -> bool:
        """Whether this is the worker's dataset, which is the first that it makes a fetcher for."""
        self.dataset = dataset if self.dataset is None else self.dataset
        return dataset is self.dataset

    def instrument(self, fetcher: Any) -> None:
        fetcher.__class__ = _instrumented_class(type(fetcher))
        fetcher._first_requests, self.first_requests = self.first_requests, []
        fetcher._worker_id, fetcher._position, fetcher._status = self.id, 0, self.status
        fetcher._is_stream = hasattr(fetcher, "dataset_iter")


# Workers are processes as a rule, but MONAI's can be threads of the consuming process.
_this_thread = threading.local()


def _become(worker: _Worker) -> None:
    """Make the calling thread a worker. torch's `create_fetcher` is wrapped until the thread ends."""
    _this_thread.worker, reference = worker, weakref.ref(worker)

    def create_fetcher(plain: Any, kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        create, own = functools.partial(plain, kind, dataset, *args, **kwargs), reference()
        # A dataset may run a loader of its own.
        is_this_thread = own is getattr(_this_thread, "worker", None)
        if own is None or not is_this_thread or not own.claims(dataset):
            return create()
        own.status.begin(dataset)
        try:
            fetcher = start_stream(dataset, own.stream_request, create)
        finally:
            own.status.end()
        own.instrument(fetcher)
        return fetcher

    weakref.finalize(worker, patches.wrap(dataloader._DatasetKind, "create_fetcher", create_fetcher))


@dataclass
class WorkerInit:
    """Stands for the loader's `worker_init_fn`: it calls that, and then instruments the worker."""

    own: Callable[[int], None] | None
    workers: int
    # The iterator sends its first indices before we can reach it, so their requests come this way.
    first_requests: list[RecordRequest | None]
    folder: Path | None = None  # for the workers' status files
    consumer: int = field(default_factory=os.getpid)

    def __call__(self, worker_id: int) -> None:
        status = StatusReporter(self.folder, worker_id, self.consumer)
        # Before the user's function, which may hang, and whose signal handlers are to have the last word.
        if any(self.first_requests):
            status.open(is_starting=True)
        if self.own is not None:
            try:
                self.own(worker_id)
            except Exception:
                status.end()
                raise
        requests = self.first_requests
        _become(_Worker(worker_id, requests[worker_id :: self.workers], next(filter(None, requests), None), status))
