"""Run torch's dataset fetcher for one batch, and put the batch and its records in an envelope."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar, cast

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

from datafetch.integrations.torch.envelope import Envelope, for_the_queue
from datafetch.integrations.torch.journal_fetch import fetch_journalled, forget_journal
from datafetch.interrupts import faults
from datafetch.recording.clocks import Clocks
from datafetch.recording.loading import BatchLoader, NoBatch
from datafetch.recording.request import RecordRequest, Screening
from datafetch.recording.screen.batch import ScreenedBatch
from datafetch.recording.screen.chooser import Chooser
from datafetch.recording.worker_state import WorkerState
from datafetch.records.alerts import reason_for
from datafetch.records.journal.pages import plain_index

L = TypeVar("L", bound=BatchLoader)
_TOO_VARIED = "The samples are so varied that not all which stood out in the screen were recorded in detail."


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
    if request.screening is not None:
        return _fetch_screened(fetcher, fetch, request, request.screening, position, indices)
    return _fetch_with(BatchLoader, fetcher, fetch, request, position, indices)[0]


def _fetch_screened(
    fetcher: Any, fetch: Callable[[Any], Any], request: RecordRequest, asked: Screening, position: int, indices: Any
) -> Envelope:
    """Screen a batch, or record it in detail. One that stands out in the screen is made again, if it is no stream's."""
    is_stream, worker = hasattr(fetcher, "dataset_iter"), get_worker_info()
    if (chooser := vars(fetcher).get("_datafetch_chooser")) is None:
        place = (worker.id, worker.num_workers) if worker else (0, 1)
        chooser = fetcher._datafetch_chooser = Chooser(*place, is_stream=is_stream)
    if fetcher.auto_collation and not hasattr(indices, "__len__"):
        indices = list(indices)  # they may be needed twice
    in_detail = asked.in_detail
    if in_detail is None:
        is_listed = asked.indices and type(indices) is list and any(plain_index(at) in asked.indices for at in indices)
        in_detail = bool(chooser.is_due or is_listed)
    envelope, first = _fetch_with(
        partial(ScreenedBatch, in_detail=in_detail), fetcher, fetch, request, position, indices
    )
    if (log := envelope.log) is None or not asked.measures:
        return envelope
    is_suspect = chooser.stands_out(first.traits, first.faults, in_detail=in_detail)
    if is_suspect and not is_stream:
        again = request._replace(restore=log.generators)
        remade, second = _fetch_with(partial(ScreenedBatch, in_detail=True), fetcher, fetch, again, position, indices)
        # An exception that was caught need not come again if the batch is the same, as after a miss in a cache.
        if remade.log and (second.faults == first.faults or second.fingerprint == first.fingerprint != 0):
            envelope, in_detail, remade.log.passed_over = remade, True, chooser.passed_over
    if log.screen is not None:
        log.screen.is_suspect = is_suspect and is_stream
        log.generators = log.generators if log.screen.is_suspect else {}
        log.passed_over = chooser.passed_over
        log.notes += (_TOO_VARIED,) * chooser.has_refused
    chooser.count(len(log.indices), first.nbytes, in_detail=in_detail)
    return envelope


def _fetch_with(
    make_loader: Callable[..., L], fetcher: Any, fetch: Any, request: RecordRequest, position: int, indices: Any
) -> tuple[Envelope, L]:
    began = Clocks.now(counts_bytes=request.lines)
    try:
        state = vars(fetcher).get("_datafetch_state")
        if state is None or not state.graph.refresh():
            state = fetcher._datafetch_state = WorkerState(fetcher.dataset, fetcher.collate_fn)
        place = {"stream": getattr(fetcher, "dataset_iter", None), "position": position}
        loader = make_loader(
            state, request, fetcher.dataset, fetcher.collate_fn, is_batched=fetcher.auto_collation, **place
        )
    except faults() as error:
        fault = reason_for(error)
    else:
        return _run(fetcher, fetch, loader, indices, began), loader
    return Envelope(fetch(indices), fault=fault), cast(L, None)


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
        return Envelope(batch, log, error, recorder.fault, identities=loader.stream_identities)
    finally:
        del error  # its traceback holds this frame
