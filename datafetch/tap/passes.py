"""The consumer's side of a tapped loader: give orders, open envelopes, deliver records."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

import torch
from torch.utils.data import DataLoader

from datafetch.records.log import BatchLog, Origin
from datafetch.records.stages import COLLATE, PER_BATCH
from datafetch.tap.declared import Stages
from datafetch.tap.envelope import Envelope, NoBatch, failure_note
from datafetch.tap.facts import facts_of
from datafetch.tap.order import Order, Sink, reason_for
from datafetch.tap.plan import Plan
from datafetch.tap.recorder import Recorder
from datafetch.tap.trainers import driving_trainer, global_rank, running_split
from datafetch.tap.transfer import Transfers
from datafetch.values.generators import get_states, global_generators
from datafetch.values.glance import is_finite

START = "start:"
PREFETCHED = "Some batches were prefetched before recording began, so only what the loader yielded was seen."


def seeding_generators(loader: Any) -> dict[str, Any]:
    own = getattr(loader, "generator", None)
    return global_generators() | ({"loader": own} if isinstance(own, torch.Generator) else {})


class LoaderTap:
    """What outlives a loader's iterators, and the loader itself when Lightning rebuilds it."""

    def __init__(self, sink: Sink, split: str | None, number: int = 0, transfers: Transfers | None = None) -> None:
        self.sink, self.split, self.number, self.transfers = sink, split, number, transfers
        self.driver: Any = None  # a stand-in for the Trainer
        self.epochs = self.opened = 0
        self.is_automatic = False  # whether it taps loaders that nobody wrapped
        self.ahead = 0  # how many batches a wrapper fetches before it yields one
        self.classes: dict[type, type] = {}

    def __reduce__(self) -> Any:
        return LoaderTap, (self.sink, self.split, self.number)


class Pass:
    """One iteration of a loader. It holds no iterator, since workers stop only when theirs is collected."""

    def __init__(self, tap: LoaderTap, loader: Any) -> None:
        self.tap, self.sink = tap, tap.sink
        self.sent = self.received = 0
        self.may_idle = False
        self.batch_size = getattr(loader, "batch_size", None) or 1
        self._declared = isinstance(getattr(loader, "collate_fn", None), Stages)
        # A scan's failed batch must not reach an `__iter__` of the user's, which would work on it.
        own_iters = (
            cls for cls in type(loader).__mro__ if "__iter__" in vars(cls) and "_datafetch_tap" not in vars(cls)
        )
        self._hides_failures = not next(own_iters, DataLoader).__module__.startswith("torch")
        self._epoch: int | None = None
        self.returned: tuple[float, float, float] | None = None  # when, the CPU clock then, and our time before
        trainer, loaders = (tap.driver, []) if tap.driver else driving_trainer()
        self._trainer = weakref.ref(trainer) if trainer else lambda: None
        self._transfers = tap.transfers if trainer else None
        self._hook_follows = bool(self._transfers and self._transfers.has_per_batch_hook(trainer))
        number = tap.number
        if tap.transfers is None:
            number = next((at for at, one in enumerate(loaders) if one is loader), number)
        told, running = tap.split, running_split(trainer)
        split = (running or told if tap.is_automatic else told or running) or "train"
        self._origin = Origin(split, number, sanity=bool(trainer and trainer.sanity_checking), rank=global_rank())
        self.sink._begin()
        self._facts: dict[str, Any] = {}
        self.start: dict[str, bytes] = {}  # the states that decide the workers' seeds, which a replay needs
        try:
            self._facts, self.start = facts_of(loader, trainer), get_states(seeding_generators(loader), START)
        except Exception as error:
            self.sink._fail(reason_for(error))
        if self._transfers:
            self._transfers.begin(self._origin)

    def order(self, batch: int) -> Order | None:
        order = self.sink._order(batch)
        return order._replace(hook_follows=True) if order and self._hook_follows else order

    def next(self, fetch: Callable[[Any], Any], iterator: Any, unseen: str = PREFETCHED) -> Any:
        """The next batch, once its records are delivered. Or raise what its making raised."""
        asked = perf_counter()
        try:
            data = self._first(fetch, iterator) if self._epoch is None else fetch(iterator)
        except StopIteration:
            self.sink._ended(self._origin_of(self.received))
            raise
        number = self.received
        self.received += 1
        self.tap.opened += 1
        if type(data) is Envelope:
            return self._open(data, number, asked)
        order = self.sink._order(number)
        if order is None and self._transfers is None:
            self.returned = None
            return data
        return self._open(self._yielded(data, order, unseen), number, asked)

    def next_shown(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        while (batch := self.next(fetch, iterator)) is NoBatch and self._hides_failures:
            pass
        return batch

    def _first(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        self._epoch = self.tap.epochs
        self.tap.epochs += 1
        self.may_idle = self._transfers is None
        with self.sink._phase("first_batch", None):
            return fetch(iterator)

    def _open(self, envelope: Envelope, number: int, asked: float) -> Any:
        got, origin, log = perf_counter(), self._origin_of(number), envelope.log
        if envelope.fault:
            self.sink._fail(envelope.fault)
        if log is not None:
            log.origin = origin
            log.timing = log.timing._replace(asked=asked, wait=got - asked)
            if self.returned is not None:
                returned, cpu, ours = self.returned
                step_cpu = process_time() - cpu - (log.timing.cpu if log.worker is None else 0)
                log.timing = log.timing._replace(step=asked - returned, step_cpu=max(0, step_cpu), ours_after=ours)
            if log.generators:
                log.generators |= self.start
            self.sink._learn(origin, self._facts)
            self.sink._deliver(log)
        if envelope.error is not None:
            _raise(envelope, log)
        if self._transfers is not None:
            self._transfers.arrived(origin, envelope.batch, log)
        self.sink._arrived(origin, self.tap.ahead)
        now = perf_counter()
        self.returned = now, process_time(), now - got
        return envelope.batch

    def _origin_of(self, batch: int) -> Origin:
        trainer, (split, loader, _, _, sanity, rank) = self._trainer(), self._origin
        return Origin(split, loader, trainer.current_epoch if trainer else self._epoch or 0, batch, sanity, rank)

    def _yielded(self, batch: Any, order: Order | None, note: str) -> Envelope:
        """All that can be recorded of a batch that was made unobserved."""
        if order is None or order.is_empty:
            return Envelope(batch)
        recorder = Recorder(order, Plan())
        if not self._declared:
            recorder.repeat(COLLATE, None, batch)
        if self._declared or not self._hook_follows:
            recorder.repeat(PER_BATCH, None, batch, recorder.entries.last_look())
        finite = recorder.guard(is_finite, batch)
        for position in range(len(recorder.entries)) if finite is False else ():
            recorder.guard(recorder.look_closer, position, batch)
        log = recorder.guard(lambda: recorder.finish(finite=finite, notes=(note,)))
        return Envelope(batch, log, fault=recorder.fault)


def _raise(envelope: Envelope, log: BatchLog | None) -> None:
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
