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

from datafetch.integrations.torch.envelope import RequestedIndices
from datafetch.integrations.torch.fetch import fetch_recorded
from datafetch.integrations.torch.journalled import forget_journal
from datafetch.integrations.torch.noting import WorkerNotes
from datafetch.ops.subclass import per_class
from datafetch.recording.request import RecordRequest
from datafetch.recording.streams import start_stream


@per_class
def _instrumented_class(base: Any) -> type:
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
        indices = self._notes.begin_batch(self, indices, position)
        try:
            envelope = fetch_recorded(self, super(cls, self).fetch, request, position, indices)
        except (Exception, KeyboardInterrupt):  # but not SystemExit, with which the worker dies in this batch
            self._notes.end()
            raise
        self._notes.end()
        for part in (envelope.log, envelope.entry):
            if part is not None:
                # Workers that are threads overwrite each other's `get_worker_info()`.
                part.worker = self._worker_id
        return envelope

    cls: Any = type(base.__name__, (base,), {"fetch": fetch})
    instrumented: type = cls
    return instrumented


@dataclass
class _Worker:
    """What the thread of one worker needs to instrument its fetchers. A persistent worker makes one for each epoch."""

    id: int
    first_requests: list[RecordRequest | None]
    stream_request: RecordRequest | None  # decides whether a stream's statements are traced
    notes: WorkerNotes
    dataset: Any = None

    def instrument(self, fetcher: Any) -> None:
        fetcher.__class__ = _instrumented_class(type(fetcher))
        fetcher._first_requests, self.first_requests = self.first_requests, []
        fetcher._worker_id, fetcher._position, fetcher._notes = self.id, 0, self.notes
        fetcher._is_stream = hasattr(fetcher, "dataset_iter")


class _FetcherPatch:
    """Wraps torch's `create_fetcher` for as long as a worker lives in this process, and only for workers' threads.

    Workers are processes as a rule, but MONAI's can be threads of the consuming process.
    """

    def __init__(self) -> None:
        self._lock, self._local = threading.RLock(), threading.local()
        self._workers = 0
        self._plain: Any = None

    def join(self, worker: _Worker) -> None:
        """Make the calling thread a worker, until it ends."""
        kinds: Any = dataloader._DatasetKind
        with self._lock:
            if not self._workers:
                self._plain, kinds.create_fetcher = kinds.create_fetcher, staticmethod(self._create_fetcher)
            self._workers += 1
        self._local.worker = worker
        weakref.finalize(worker, self._leave)

    def _leave(self) -> None:
        kinds: Any = dataloader._DatasetKind
        with self._lock:
            self._workers -= 1
            if not self._workers:
                kinds.create_fetcher = staticmethod(self._plain)

    def _create_fetcher(self, kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        worker = getattr(self._local, "worker", None)
        create = functools.partial(self._plain, kind, dataset, *args, **kwargs)
        if worker is not None and worker.dataset is None:
            worker.dataset = dataset
        # A dataset may run a loader of its own.
        if worker is None or dataset is not worker.dataset:
            return create()
        worker.notes.begin(dataset)
        try:
            fetcher = start_stream(dataset, worker.stream_request, create)
        finally:
            worker.notes.end()
        worker.instrument(fetcher)
        return fetcher


# By process, since a forked worker must not use a lock that its parent may have held.
_patches: dict[int, _FetcherPatch] = {}


@dataclass
class WorkerInit:
    """Stands for the loader's `worker_init_fn`: it calls that, and then instruments the worker."""

    own: Callable[[int], None] | None
    workers: int
    # The iterator sends its first indices before we can reach it, so their requests come this way.
    first_requests: list[RecordRequest | None]
    folder: Path | None = None  # for the workers' notes
    consumer: int = field(default_factory=os.getpid)

    def __call__(self, worker_id: int) -> None:
        notes = WorkerNotes(self.folder, worker_id, self.consumer)
        # Before the user's function, which may hang, and whose signal handlers are to have the last word.
        if any(self.first_requests):
            notes.open(is_starting=True)
        if self.own is not None:
            try:
                self.own(worker_id)
            except Exception:
                notes.end()
                raise
        patch = _patches.setdefault(os.getpid(), _FetcherPatch())
        requests = self.first_requests
        patch.join(_Worker(worker_id, requests[worker_id :: self.workers], next(filter(None, requests), None), notes))
