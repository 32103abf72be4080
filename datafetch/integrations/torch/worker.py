"""Instrument a worker's dataset fetcher, which is the one place that sees both the indices and the samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import dataloader, get_worker_info

from datafetch.integrations.torch.envelope import RequestedIndices
from datafetch.integrations.torch.fetch import fetch_recorded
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
            return base.fetch(self, indices)
        return fetch_recorded(self, super(cls, self).fetch, request, position, indices)

    cls: Any = type(base.__name__, (base,), {"fetch": fetch})
    instrumented: type = cls
    return instrumented


def _instrument_fetcher(fetcher: Any, first_requests: list[RecordRequest | None]) -> Any:
    fetcher.__class__ = _instrumented_class(type(fetcher))
    fetcher._first_requests, fetcher._position = first_requests, 0
    fetcher._is_stream = hasattr(fetcher, "dataset_iter")
    return fetcher


@dataclass
class WorkerInit:
    """Stands for the loader's `worker_init_fn`: it calls that, and then instruments the worker."""

    own: Callable[[int], None] | None
    # The iterator sends its first indices before we can reach it, so their requests come this way.
    first_requests: list[RecordRequest | None]

    def __call__(self, worker_id: int) -> None:
        if self.own is not None:
            self.own(worker_id)
        info = get_worker_info()
        assert info is not None
        kinds: Any = dataloader._DatasetKind
        create, waiting = kinds.create_fetcher, self.first_requests[worker_id :: info.num_workers]

        def create_instrumented(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
            request = next(filter(None, self.first_requests), None)
            fetcher = start_stream(dataset, request, lambda: create(kind, dataset, *args, **kwargs))
            if dataset is not info.dataset:
                return fetcher
            requests, waiting[:] = list(waiting), []
            return _instrument_fetcher(fetcher, requests)

        # This process is the worker's alone, so the patch needs no undoing.
        kinds.create_fetcher = staticmethod(create_instrumented)
