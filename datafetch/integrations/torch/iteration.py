"""The consumer's side of an instrumented loader: make requests, open envelopes, deliver records."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

import torch
from torch.utils.data import DataLoader

from datafetch.integrations import accelerate, torchdata
from datafetch.integrations.frames import iterating_frame
from datafetch.integrations.instrumented import guarded
from datafetch.integrations.lightning.loops import driving_trainer, next_position, running_split
from datafetch.integrations.lightning.transfer import Transfers
from datafetch.integrations.tokenizers.finding import find_vocabularies
from datafetch.integrations.torch.distributed import global_rank
from datafetch.integrations.torch.envelope import Envelope, failure_note
from datafetch.integrations.torch.facts import facts_of
from datafetch.integrations.torch.workers.watch import LoaderWatch
from datafetch.interrupts import faults
from datafetch.ops.declared import Stages
from datafetch.ops.graph import OpGraph
from datafetch.pickling import stored
from datafetch.recording.loading import NoBatch
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records.alerts import reason_for
from datafetch.records.journal.pages import JournalEntry, pack_indices
from datafetch.records.log import BatchLog, Origin, Timing
from datafetch.records.stages import COLLATE, PER_BATCH
from datafetch.session.arrivals import Arrival, Loop, Signature, Training
from datafetch.session.observers import Delivery, Observers
from datafetch.values.fingerprints import batch_fingerprint
from datafetch.values.finite import is_finite
from datafetch.values.generators import get_states, global_generators
from datafetch.values.packages import is_from

# The prefix of the generator states from which an epoch began.
START = "start:"
# The seconds for which a batch is traced at most, at level `auto`.
_TRACING_IN_A_RUN = 1.0
PREFETCHED = "Some batches were prefetched before recording began, so only what the loader yielded was seen."


def seeding_generators(loader: Any) -> dict[str, Any]:
    """The generators from which a loader draws its order and its workers' seeds."""
    own = getattr(loader, "generator", None)
    return global_generators() | ({"loader": own} if isinstance(own, torch.Generator) else {})


@stored
class LoaderInstrumentation:
    """Where one loader reports to, and as what. It outlives the loader's iterators, and any rebuilding of it."""

    def __init__(self, sink: Observers, split: str | None, number: int = 0, transfers: Transfers | None = None) -> None:
        self.sink, self.split, self.number, self.transfers = sink, split, number, transfers
        self.stand_in_trainer: Any = None  # while peek, scan or replay drives the loader
        self.epochs = 0
        self.delivered = 0  # batches, over all epochs
        self.is_automatic = False  # whether `datafetch run` made it, for a loader that nobody wrapped
        self.is_inner = False  # whether its batches go to an iterable around the loader, and not to a step
        self.ran_out_at: Origin | None = None  # where the latest iteration ended, under a Trainer
        self.offsets: dict[int, list[int]] = {}  # by epoch, the numbers other than 0 at which an iteration began
        # Each epoch from which on Accelerate's count, which it tells the dataset, lags behind ours by so many.
        self.epoch_lags: list[list[int]] = []
        self._driver: tuple[int, Callable[[], Any]] | None = None
        self.classes: dict[type, type] = {}
        self.loaded_state: Any = None  # what `load_state_dict` was given since the latest iteration began

    def __reduce__(self) -> Any:
        return LoaderInstrumentation, (self.sink, self.split, self.number)

    def state_taken(self, state: Any) -> None:
        """Take note of what the loader's `state_dict` has given, so that a resume from it can be recognised."""
        if self.epochs and not self.stand_in_trainer:
            origin = Origin(self.split or "train", self.number, self.epochs - (self.ran_out_at is None))
            for session in self.sink.all_sessions:
                guarded(self.sink, session.journal_policy.state_taken, lambda: _state_fingerprint(state), origin)

    def take_up_state(self, loader: Any) -> None:
        """As an iteration begins: go on as the loader whose state this one was given, if the run knows that."""
        state, self.loaded_state = self.loaded_state or torchdata.pending_state(loader), None
        for session in self.sink.sessions if state and not self.stand_in_trainer else ():
            resume = session.policy.resume_from
            if known := guarded(self.sink, resume, lambda: _state_fingerprint(state), global_rank()):
                self.number, self.epochs = known.loader or 0, known.epoch

    def note_driver(self) -> None:
        """Remember the Trainer that asks for an iterator, in case the loader makes torch's in another thread."""
        trainer, _ = driving_trainer()
        self._driver = (threading.get_ident(), weakref.ref(trainer)) if trainer else None

    def driver(self) -> tuple[Any, list[Any]]:
        """The Trainer that iterates the loader, if any, with the loaders of its loop where they are known."""
        if self.stand_in_trainer:
            return self.stand_in_trainer, []
        if self._driver and self._driver[0] != threading.get_ident():
            return self._driver[1](), []
        return driving_trainer()


class LoaderIteration:
    """One iteration of a loader. It holds no iterator, since workers stop only when theirs is collected.

    The thread that iterates the loader calls its methods. The watchdog's thread only reads `received` and
    `next_origin`, through `watch`.
    """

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
        self._hides_failures = not is_from(next(own_iters, DataLoader), "torch", "torchdata")
        self._epoch: int | None = None
        # What is still to be searched for tokenizers. That waits for the first batch that is recorded.
        self._unsearched: tuple[Any, ...] = getattr(loader, "collate_fn", None), getattr(loader, "dataset", None)
        self.returned: tuple[float, float, float] | None = None  # when, the CPU clock then, and our time before
        self._workers = getattr(loader, "num_workers", 0)
        self._timeout = getattr(loader, "timeout", 0) or math.inf
        self._wrapping = accelerate.wrapping_of(loader)
        self._offset = accelerate.skipped_batches(loader)  # from our count of batches to the trainer's
        self._ahead: Arrival | None = None  # a batch that Accelerate has fetched, and not yet yielded
        self._has_announced = False
        self._paced: tuple[int, list[RecordRequest]] | None = None  # the latest batch asked about, with the answers
        self._dataset = getattr(loader, "dataset", None)
        instrumentation.take_up_state(loader)
        trainer, loaders = instrumentation.driver()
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
        except faults() as error:
            self.sink.fail(reason_for(error))
        if self._wrapping.is_dispatched:
            self.sink.note(accelerate.DISPATCHED)
        self.watch = LoaderWatch(self, loader, self._facts)

    @property
    def next_origin(self) -> Origin:
        return self._origin_of(self.received)

    def request(self, batch: int) -> RecordRequest | None:
        request = self.sink.request(batch, self._workers)
        if request and request.journal:
            request = self._with_detail(request, batch)
        if request and request.lines:
            # Tracing must neither make the loader time out, nor pass for a stall.
            patience = min(self._timeout, *(session.settings.stall for session in self.sink.sessions), math.inf)
            request = request._replace(
                seconds=min(patience / 4, _TRACING_IN_A_RUN if request.journal else request.seconds)
            )
        return request._replace(hook_follows=True) if request and self._hook_follows else request

    def _with_detail(self, request: RecordRequest, batch: int) -> RecordRequest:
        """The request for a batch of the journal, which may be due for records. A stream asks twice about its first."""
        if self._paced is None or self._paced[0] != batch:
            asked, is_first = (self._origin, batch, self._workers), self._paced is None
            answers = (session.policy.detail_for(*asked, is_first=is_first) for session in self.sink.sessions)
            self._paced = batch, [answer for answer in answers if answer]
        return functools.reduce(RecordRequest.merged, self._paced[1], request)

    def next(self, fetch: Callable[[Any], Any], iterator: Any, unseen: str = PREFETCHED) -> Any:
        """Return `fetch(iterator)` once its records are delivered. `unseen` is the note for a batch that has none."""
        asked = perf_counter()
        try:
            data = self._first(fetch, iterator) if self._epoch is None else fetch(iterator)
        except StopIteration:
            if not self.received and self._facts.get("extent", {}).get("length"):
                # The checks ask why it gave no batch.
                self.sink.deliver(Delivery(self._origin, facts=self._facts))
            self._end()
            raise
        number = self.received
        self.received += 1
        self.instrumentation.delivered += 1
        if type(data) is Envelope:
            if data.entry is None and (request := self.sink.request(number, self._workers)) and request.journal:
                _add_entry(data)
            return self._open(data, number, asked)
        request = self.sink.request(number, self._workers)
        if request is None and self._transfers is None:
            self.returned = None
            return data
        return self._open(self._envelope_of(data, request, number, unseen), number, asked)

    def _envelope_of(self, batch: Any, request: RecordRequest | None, number: int, unseen: str) -> Envelope:
        """The envelope of a batch that came without one."""
        if not (request and request.journal):
            return self._record_final_value(batch, request, unseen)
        is_undecided = self._paced is None or self._paced[0] <= number
        detail = self._with_detail(request, number) if is_undecided else request
        envelope = self._record_final_value(batch, detail, unseen)
        _add_entry(envelope)
        return envelope

    def next_for_user(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """As `next`, but a failed batch is passed over if a user's own `__iter__` would get it."""
        while (batch := self.next(fetch, iterator)) is NoBatch and self._hides_failures:
            pass
        return batch

    def _first(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        self._begin()
        self.may_idle = self._transfers is None
        with self.sink.phase("first_batch", None):
            return fetch(iterator)

    def _begin(self) -> None:
        """Find the epoch and the batch number at which this iteration starts, as the trainer counts them."""
        instrumentation, trainer = self.instrumentation, self._trainer()
        self._epoch = max(instrumentation.epochs, self._wrapping.epoch)
        instrumentation.epochs = self._epoch + 1
        if trainer is not None:
            self._epoch = trainer.current_epoch
        if trainer is not None and not instrumentation.stand_in_trainer and self._origin.split == "train":
            self._epoch, batch = next_position(trainer)
            # A combined loader starts its shorter parts again within the epoch, perhaps a batch ahead of the step.
            if batch and (ended := instrumentation.ran_out_at) and ended.epoch == self._epoch:
                batch = ended.batch
            self._offset = max(self._offset, batch - self.received)
        if self._offset:
            instrumentation.offsets.setdefault(self._epoch, []).append(self._offset)
        if instrumentation.offsets and self._facts.get("stream"):
            self._facts["offsets"] = [[epoch, one] for epoch, some in instrumentation.offsets.items() for one in some]
        if self._wrapping.looks_ahead:
            lags, lag = instrumentation.epoch_lags, self._epoch - self._wrapping.epoch
            lags += [] if lags and lags[-1][1] == lag else [[self._epoch, lag]]
            self._facts["epoch_lags"] = list(lags)
        instrumentation.ran_out_at = None
        if self._transfers:
            self._transfers.begin(self._origin)

    def _end(self) -> None:
        self.watch.ended()
        ahead, self._ahead = self._ahead, None
        origin = self.instrumentation.ran_out_at = self._origin_of(self.received)
        for session in () if self.instrumentation.is_inner else self.sink.sessions:
            session.store.run.end(origin)
        for loop in self._loops():
            if ahead is not None:
                loop.arrived(ahead)
            loop.ended(origin, is_ahead=ahead is not None)

    def _runs(self) -> list[Training]:
        sessions = () if self.instrumentation.is_inner else self.sink.sessions
        return [session.run for session in sessions if session.run is not None]

    def _loops(self) -> list[Loop]:
        return [run.loop for run in self._runs() if run.loop is not None]

    def _announce(self, origin: Origin, batch: Any, log: BatchLog | None, entry: JournalEntry | None) -> None:
        """Tell those who follow the steps that a batch is on its way to one."""
        loops = self._loops() if self.received > self._wrapping.discarded else []
        if self._transfers is None and not loops:
            return
        try:
            arrival = Arrival(origin, Signature(batch), is_first=not self._has_announced)
            indices, sources = (log.indices, log.sources) if log else (entry.indices if entry else [], [])
            for run in self._runs():
                run.expect(origin, batch, len(indices), functools.partial(self.watch.listed, indices, sources))
        except faults() as error:
            self.sink.fail(reason_for(error))
            return
        self._has_announced = True
        if self._transfers is not None:
            arrival.log = log and BatchLog(b"", 0, screen=log.screen, **log.about_samples())
            self._transfers.arrived(arrival)
        if loops:
            arrival.thread, arrival.caller = threading.current_thread(), iterating_frame()
            arrival.is_for_this_rank = not self._wrapping.is_dispatched
            yielded, self._ahead = (self._ahead, arrival) if self._wrapping.looks_ahead else (arrival, None)
            if yielded is not None:
                for loop in loops:
                    loop.arrived(yielded)

    def _open(self, envelope: Envelope, number: int, asked: float) -> Any:
        got, origin, log, entry = perf_counter(), self._origin_of(number), envelope.log, envelope.entry
        if envelope.fault:
            self.sink.fail(envelope.fault)
        if "no_loader" in self._facts:
            asked = got  # How long its making took is not known.
        if entry is not None:
            entry.origin, entry.is_detailed, entry.wait = origin, bool(log and log.depth), got - asked
            entry.making = entry.making or entry.wait
            if self.returned is not None:
                entry.busy = asked - self.returned[0]
            if entry.is_keyframe:
                entry.states |= self.start
        if log is not None:
            log.origin = origin
            log.timing = log.timing._replace(asked=asked, wait=got - asked)
            if self.returned is not None:
                returned, cpu, ours = self.returned
                step_cpu = process_time() - cpu - (log.timing.cpu if log.worker is None else 0)
                log.timing = log.timing._replace(step=asked - returned, step_cpu=max(0, step_cpu), ours_after=ours)
            if log.generators:
                log.generators |= self.start
            if log.depth and self._unsearched:
                found, self._unsearched = find_vocabularies(*self._unsearched), ()
                for session in self.sink.sessions:
                    session.store.run.add_vocabularies((origin[:2], one) for one in found)
        if log is not None or entry is not None:
            self.sink.deliver(Delivery(origin, log, self._facts, entry, envelope.batch, self._dataset))
        if envelope.error is not None:
            try:
                _raise(envelope, log)
            except RuntimeError as error:
                self.watch.raised(error)
                raise
        self._announce(origin, envelope.batch, log, entry)
        now = perf_counter()
        self.returned = now, process_time(), now - got
        return envelope.batch

    def _origin_of(self, batch: int) -> Origin:
        trainer, (split, loader, _, _, sanity, rank) = self._trainer(), self._origin
        epoch = max(trainer.current_epoch if trainer else 0, self._epoch or 0)
        return Origin(split, loader, epoch, batch + self._offset, sanity, rank)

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
        log = recorder.guard(lambda: recorder.finish(finite=finite, timing=Timing(ours=recorder.overhead)))
        return Envelope(batch, log, fault=recorder.fault)


def _state_fingerprint(state: Any) -> str:
    return f"{batch_fingerprint(state)[0]:x}"


def _add_entry(envelope: Envelope) -> None:
    """Make the journal's entry for a batch whose loader has made none."""
    try:
        indices = pack_indices(envelope.log.indices) if envelope.log and envelope.log.indices else b""
        envelope.entry = JournalEntry(
            indices, *batch_fingerprint(envelope.batch), has_failed=envelope.error is not None
        )
    except faults() as error:
        envelope.fault = reason_for(error)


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
