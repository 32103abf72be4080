"""The consumer's side of an instrumented loader: make requests, open envelopes, deliver records."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

import torch
from torch.utils.data import DataLoader

from datafetch.integrations.lightning.loops import driving_trainer, running_split
from datafetch.integrations.lightning.transfer import Transfers
from datafetch.integrations.torch.distributed import global_rank
from datafetch.integrations.torch.envelope import Envelope, failure_note
from datafetch.integrations.torch.facts import facts_of
from datafetch.ops.declared import Stages
from datafetch.ops.graph import OpGraph
from datafetch.recording.loading import NoBatch
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.recording.sink import Sink
from datafetch.records.alerts import reason_for
from datafetch.records.log import BatchLog, Origin
from datafetch.records.stages import COLLATE, PER_BATCH
from datafetch.values.finite import is_finite
from datafetch.values.generators import get_states, global_generators

# The prefix of the generator states from which an epoch began.
START = "start:"
PREFETCHED = "Some batches were prefetched before recording began, so only what the loader yielded was seen."


def seeding_generators(loader: Any) -> dict[str, Any]:
    """The generators from which a loader draws its order and its workers' seeds."""
    own = getattr(loader, "generator", None)
    return global_generators() | ({"loader": own} if isinstance(own, torch.Generator) else {})


class LoaderInstrumentation:
    """Where one loader reports to, and as what. It outlives the loader's iterators, and any rebuilding of it."""

    def __init__(self, sink: Sink, split: str | None, number: int = 0, transfers: Transfers | None = None) -> None:
        self.sink, self.split, self.number, self.transfers = sink, split, number, transfers
        self.stand_in_trainer: Any = None  # while peek, scan or replay drives the loader
        self.epochs = 0
        self.delivered = 0  # batches, over all epochs
        self.is_automatic = False  # whether `datafetch run` made it, for a loader that nobody wrapped
        self.batches_ahead = 0  # how many batches a wrapper fetches before it yields one
        self.classes: dict[type, type] = {}

    def __reduce__(self) -> Any:
        return LoaderInstrumentation, (self.sink, self.split, self.number)


class LoaderIteration:
    """One iteration of a loader. It holds no iterator, since workers stop only when theirs is collected."""

    def __init__(self, instrumentation: LoaderInstrumentation, loader: Any) -> None:
        self.instrumentation, self.sink = instrumentation, instrumentation.sink
        self.sent = self.received = 0  # batches asked of the workers, and batches got
        self.may_idle = False  # whether a batch that nobody listens to can skip `next`
        self.batch_size = getattr(loader, "batch_size", None) or 1
        self._declared = isinstance(getattr(loader, "collate_fn", None), Stages)
        own_iters = (
            cls
            for cls in type(loader).__mro__
            if "__iter__" in vars(cls) and "_datafetch_instrumentation" not in vars(cls)
        )
        self._hides_failures = not next(own_iters, DataLoader).__module__.startswith("torch")
        self._epoch: int | None = None
        self.returned: tuple[float, float, float] | None = None  # when, the CPU clock then, and our time before
        trainer, loaders = (
            (instrumentation.stand_in_trainer, []) if instrumentation.stand_in_trainer else driving_trainer()
        )
        self._trainer = weakref.ref(trainer) if trainer else lambda: None
        self._transfers = instrumentation.transfers if trainer else None
        self._hook_follows = bool(self._transfers and self._transfers.has_per_batch_hook(trainer))
        number = instrumentation.number
        if instrumentation.transfers is None:
            number = next((at for at, one in enumerate(loaders) if one is loader), number)
        told, running = instrumentation.split, running_split(trainer)
        split = (running or told if instrumentation.is_automatic else told or running) or "train"
        self._origin = Origin(split, number, sanity=bool(trainer and trainer.sanity_checking), rank=global_rank())
        self.sink.refresh()
        self._facts: dict[str, Any] = {}
        self.start: dict[str, bytes] = {}  # the states that decide the workers' seeds, which a replay needs
        try:
            self._facts, self.start = facts_of(loader, trainer), get_states(seeding_generators(loader), START)
        except Exception as error:
            self.sink.fail(reason_for(error))
        if self._transfers:
            self._transfers.begin(self._origin)

    def request(self, batch: int) -> RecordRequest | None:
        request = self.sink.request(batch)
        return request._replace(hook_follows=True) if request and self._hook_follows else request

    def next(self, fetch: Callable[[Any], Any], iterator: Any, unseen: str = PREFETCHED) -> Any:
        """Return `fetch(iterator)` once its records are delivered. `unseen` is the note for a batch that has none."""
        asked = perf_counter()
        try:
            data = self._first(fetch, iterator) if self._epoch is None else fetch(iterator)
        except StopIteration:
            self.sink.ended(self._origin_of(self.received))
            raise
        number = self.received
        self.received += 1
        self.instrumentation.delivered += 1
        if type(data) is Envelope:
            return self._open(data, number, asked)
        request = self.sink.request(number)
        if request is None and self._transfers is None:
            self.returned = None
            return data
        return self._open(self._record_final_value(data, request, unseen), number, asked)

    def next_for_user(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """As `next`, but a failed batch is passed over if a user's own `__iter__` would get it."""
        while (batch := self.next(fetch, iterator)) is NoBatch and self._hides_failures:
            pass
        return batch

    def _first(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        self._epoch = self.instrumentation.epochs
        self.instrumentation.epochs += 1
        self.may_idle = self._transfers is None
        with self.sink.phase("first_batch", None):
            return fetch(iterator)

    def _open(self, envelope: Envelope, number: int, asked: float) -> Any:
        got, origin, log = perf_counter(), self._origin_of(number), envelope.log
        if envelope.fault:
            self.sink.fail(envelope.fault)
        if log is not None:
            log.origin = origin
            log.timing = log.timing._replace(asked=asked, wait=got - asked)
            if self.returned is not None:
                returned, cpu, ours = self.returned
                step_cpu = process_time() - cpu - (log.timing.cpu if log.worker is None else 0)
                log.timing = log.timing._replace(step=asked - returned, step_cpu=max(0, step_cpu), ours_after=ours)
            if log.generators:
                log.generators |= self.start
            self.sink.learn(origin, self._facts)
            self.sink.deliver(log)
        if envelope.error is not None:
            _raise(envelope, log)
        if self._transfers is not None:
            self._transfers.arrived(origin, envelope.batch, log)
        self.sink.arrived(origin, self.instrumentation.batches_ahead)
        now = perf_counter()
        self.returned = now, process_time(), now - got
        return envelope.batch

    def _origin_of(self, batch: int) -> Origin:
        trainer, (split, loader, _, _, sanity, rank) = self._trainer(), self._origin
        return Origin(split, loader, trainer.current_epoch if trainer else self._epoch or 0, batch, sanity, rank)

    def _record_final_value(self, batch: Any, request: RecordRequest | None, note: str) -> Envelope:
        """Record only the final value of a batch whose making was not seen, as when it was prefetched."""
        if request is None or request.is_empty:
            return Envelope(batch)
        recorder = Recorder(request, OpGraph())
        if not self._declared:
            recorder.repeat(COLLATE, None, batch)
        if self._declared or not self._hook_follows:
            recorder.repeat(PER_BATCH, None, batch, recorder.last_snapshot)
        recorder.notes[note] = None
        finite = recorder.guard(is_finite, batch)
        for position in range(len(recorder.entries)) if finite is False else ():
            recorder.guard(recorder.add_statistics, position, batch)
        log = recorder.guard(lambda: recorder.finish(finite=finite))
        return Envelope(batch, log, fault=recorder.fault)


def _raise(envelope: Envelope, log: BatchLog | None) -> None:
    """Raise what the making of a batch raised, with a note on where that was."""
    try:
        if isinstance(envelope.error, BaseException):
            raise envelope.error
        envelope.error.reraise()
    except Exception as error:
        if log is not None and log.failures:
            error.add_note(failure_note(log))
        raise
    finally:
        envelope.error = None  # the traceback holds the envelope
