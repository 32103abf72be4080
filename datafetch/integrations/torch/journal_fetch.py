"""Run torch's dataset fetcher for a batch that goes into the journal."""

from __future__ import annotations

import dis
import functools
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter
from types import FrameType
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from datafetch.frames import local_value, local_values
from datafetch.integrations.torch.envelope import Envelope
from datafetch.interrupts import faults, ignoring, is_from_outside
from datafetch.recording.loading import NoBatch
from datafetch.recording.request import RecordRequest
from datafetch.recording.samples import SampleTable
from datafetch.recording.screen.journal_entries import EntryMaker
from datafetch.recording.sources import FileLists
from datafetch.records.alerts import reason_for
from datafetch.records.buffer import EntryBuffer
from datafetch.records.entry import Entry
from datafetch.records.journal.pages import plain_index
from datafetch.records.log import LIGHT, BatchLog
from datafetch.records.stages import COLLATE, LOAD
from datafetch.statements.lines import innermost_line
from datafetch.values.generators import global_generators, owned_generators, restore_states
from datafetch.values.identities import identities_of


def forget_journal(fetcher: Any) -> None:
    """Take note that a batch is left out of the journal, so that the next one in it must be a keyframe."""
    fetcher._datafetch_entry_maker = None


def fetch_journalled(
    fetcher: Any, fetch: Callable[[Any], Envelope], request: RecordRequest, position: int, indices: Any
) -> Envelope:
    """Call `fetch`, which records as much as `request` asks for, and add the batch's entry to its envelope."""
    try:
        entry_maker = vars(fetcher).get("_datafetch_entry_maker") or _begin_journal(fetcher)
        if request.restore:
            restore_states(entry_maker.generators, request.restore)
        entry = entry_maker.begin()
    except faults() as error:
        envelope = fetch(indices)
        envelope.fault = reason_for(error)
        return envelope
    collate, is_stream = fetcher.collate_fn, hasattr(fetcher, "dataset_iter")
    if not fetcher.auto_collation:
        listed = [position if is_stream else indices]
    elif is_stream:
        listed = list(range(position, position + len(indices)))
    else:
        listed = indices[:] if isinstance(indices, list) else list(indices)
        indices = indices if hasattr(indices, "__len__") else listed  # an iterator has been used up
    identities: list[int] = []
    if is_stream and request.is_empty:
        fetcher.collate_fn = functools.partial(_collate_stream, collate, listed, identities, fetcher.auto_collation)
    began = perf_counter()
    try:
        envelope = fetch(indices)
    except StopIteration:
        raise
    except Exception as error:
        if is_from_outside(error):
            forget_journal(fetcher)
            raise
        envelope = _failed(fetcher, listed, error)
    finally:
        fetcher.collate_fn = collate
    entry.making, entry.has_failed = perf_counter() - began, envelope.error is not None
    if entry.has_failed:
        forget_journal(fetcher)
    if is_stream and envelope.log is not None:
        listed = envelope.log.indices
    try:
        batch, known = None if envelope.batch is NoBatch else envelope.batch, envelope.identities or identities
        envelope.entry, envelope.identities = (
            entry_maker.finish(entry, listed, batch, known if is_stream else None),
            None,
        )
    except faults() as error:
        envelope.fault = reason_for(error)
    return envelope


def _begin_journal(fetcher: Any) -> EntryMaker:
    generators = global_generators() | owned_generators({"dataset": fetcher.dataset, "collate": fetcher.collate_fn})
    entry_maker = fetcher._datafetch_entry_maker = EntryMaker(generators, is_shared=get_worker_info() is None)
    return entry_maker


def _collate_stream(
    collate: Callable[[Any], Any], positions: list[int], identities: list[int], is_batched: bool, samples: Any
) -> Any:
    """Only the collate function gets to see a stream's samples, and that its last batch is short."""
    del positions[len(samples) if is_batched else 1 :]
    with ignoring():  # They are then not known again.
        identities += identities_of(samples if is_batched else [samples], is_batched)
    return collate(samples)


def _failed(fetcher: Any, indices: Sequence[Any], error: Exception) -> Envelope:
    """The envelope of a batch that raised while no recorder ran. The traceback tells where, and for which sample."""
    worker = get_worker_info()
    envelope = Envelope(NoBatch)
    envelope.error = ExceptionWrapper(where=f"in DataLoader worker process {worker.id}") if worker else error
    try:
        table = SampleTable(None if hasattr(fetcher, "dataset_iter") else fetcher.dataset, FileLists(), None)
        table.add(indices)
        stage, sample = _place_of(fetcher, indices, error)
        entries = EntryBuffer([Entry(stage, None, sample, error=reason_for(error), line=innermost_line(error))])
        about: dict[str, Any] = {"indices": table.indices, "sources": table.sources, "fingerprints": table.fingerprints}
        envelope.log = BatchLog(
            entries.pack(), 1, depth=LIGHT, worker=worker.id if worker else None, failures=(0,), **about
        )
    except faults() as fault:
        envelope.fault = reason_for(fault)
    return envelope


def _place_of(fetcher: Any, indices: Sequence[Any], error: Exception) -> tuple[str, int | None]:
    """The stage that raised, and the position of its sample if that can be told."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    fetching = next(frame for frame in frames if frame.f_code.co_name == "fetch" and "self" in frame.f_code.co_varnames)
    variables = local_values(fetching, ("data",))
    loaded = variables.get("data")
    if hasattr(fetcher, "dataset_iter") and fetcher.auto_collation:
        return (LOAD, len(loaded)) if loaded is not None and len(loaded) < len(indices) else (COLLATE, None)
    if "data" in variables:
        return COLLATE, None
    if len(indices) == 1:
        return LOAD, 0
    loading = next((frame for frame in frames if frame.f_code.co_name == "__getitem__"), None)
    return LOAD, loading and _position_of(loading, fetcher.dataset, indices)


def _position_of(frame: FrameType, dataset: Any, indices: Sequence[Any]) -> int | None:
    """The position in the batch of the index that a call of `__getitem__` got, unless it has rebound the name."""
    code = frame.f_code
    if code.co_argcount != 2:
        return None
    owner, name = code.co_varnames[:2]
    stores = (
        one.argval for one in dis.get_instructions(code) if "STORE_FAST" in one.opname or one.opname == "STORE_DEREF"
    )
    is_rebound = any(name in (stored if isinstance(stored, tuple) else (stored,)) for stored in stores)
    # A `ConcatDataset` rebinds only a negative index.
    if is_rebound and code is not ConcatDataset.__getitem__.__code__:
        return None
    # A `Subset` hands the indices of its dataset straight to that dataset.
    while dataset is not local_value(frame, owner) and isinstance(dataset, Subset):
        indices, dataset = [dataset.indices[index] for index in indices], dataset.dataset
    listed, index = list(map(plain_index, indices)), plain_index(local_value(frame, name))
    return listed.index(index) if dataset is local_value(frame, owner) and index in listed else None
