"""Run torch's dataset fetcher for one batch, and put the batch and its records in an envelope."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

from datafetch.integrations.torch.envelope import Envelope, for_the_queue
from datafetch.integrations.torch.journal_fetch import fetch_journalled, forget_journal
from datafetch.interrupts import faults
from datafetch.recording.clocks import Clocks
from datafetch.recording.loading import BatchLoader, NoBatch
from datafetch.recording.request import RecordRequest
from datafetch.recording.worker_state import WorkerState
from datafetch.records.alerts import reason_for


def fetch_recorded(
    fetcher: Any, fetch: Callable[[Any], Any], request: RecordRequest, position: int, indices: Any
) -> Envelope:
    """Call the fetcher's own `fetch`. `position` is that of the batch's first sample, if the dataset is a stream."""
    if request.journal:
        return fetch_journalled(fetcher, partial(_fetch, fetcher, fetch, request, position), request, position, indices)
    forget_journal(fetcher)
    return _fetch(fetcher, fetch, request, position, indices)


def _fetch(fetcher: Any, fetch: Callable[[Any], Any], request: RecordRequest, position: int, indices: Any) -> Envelope:
    if request.is_empty:
        return Envelope(fetch(indices))
    began = Clocks.now()
    try:
        loader = _batch_loader(fetcher, request, position)
    except faults() as error:
        fault = reason_for(error)
    else:
        return _run(fetcher, fetch, loader, indices, began)
    return Envelope(fetch(indices), fault=fault)


def _batch_loader(fetcher: Any, request: RecordRequest, position: int) -> BatchLoader:
    state = vars(fetcher).get("_datafetch_state")
    if state is None or not state.graph.refresh():
        state = fetcher._datafetch_state = WorkerState(fetcher.dataset, fetcher.collate_fn)
    return BatchLoader(
        state,
        request,
        fetcher.dataset,
        fetcher.collate_fn,
        stream=getattr(fetcher, "dataset_iter", None),
        position=position,
        is_batched=fetcher.auto_collation,
    )


def _run(fetcher: Any, fetch: Callable[[Any], Any], loader: BatchLoader, indices: Any, began: Clocks) -> Envelope:
    """Fetch with `loader` in the place of the fetcher's dataset, or stream, and of its collate function."""
    recorder, attributes, worker = loader.recorder, vars(fetcher), get_worker_info()
    stand_ins = {"collate_fn": loader.collate, "dataset_iter" if "dataset_iter" in attributes else "dataset": loader}
    originals = {name: attributes[name] for name in stand_ins}
    batch, error = NoBatch, None
    recorder.overhead += perf_counter() - began.wall
    try:
        attributes.update(stand_ins)
        batch = recorder.record(fetch, indices)
    except Exception as raised:
        if not (recorder.failures and loader.tolerates(raised)):
            if isinstance(raised, StopIteration):
                raise
            error = ExceptionWrapper(where=f"in DataLoader worker process {worker.id}") if worker else raised
    finally:
        attributes.update(originals)
        loader.close()
    log = recorder.guard(loader.finish, batch, worker.id if worker else None)
    if log is not None:
        if worker and log.values:
            log.values = recorder.guard(for_the_queue, log.values) or {}
        log.timing = began.timing(ours=recorder.overhead)
    try:
        return Envelope(batch, log, error, recorder.fault)
    finally:
        del error  # its traceback holds this frame
