"""The fetchers and callbacks of one source."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from datafetch.hooks.callback import FlashCallback
from datafetch.hooks.control_flow import ControlFlow, flattened
from datafetch.hooks.fetcher import BaseDataFetcher, dispatching
from datafetch.hooks.group import CallbackGroup, phase
from datafetch.hooks.names import STAGE_HOOKS, hook_of, without_repeats
from datafetch.interrupts import faults
from datafetch.recording.arrivals import Arrival
from datafetch.recording.flight import NOT_FINITE
from datafetch.recording.request import RecordRequest
from datafetch.recording.session import Session
from datafetch.records.alerts import reason_for, warn
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog, Origin
from datafetch.records.pages import JournalEntry
from datafetch.records.stages import COLLATE, PER_SAMPLE_ON_DEVICE, STAGES, running_stage_of
from datafetch.records.vocabulary import Vocabulary
from datafetch.values.frozen import Uncopied

_OUR_HOOKS = {vars(cls)[name] for cls in (FlashCallback, BaseDataFetcher, ControlFlow) for name in STAGE_HOOKS}


class Observers(ControlFlow):
    """The `Sink` of a source: it requests what its fetchers and callbacks need, and hands them the records."""

    def __init__(self, fetcher: BaseDataFetcher, callbacks: Iterable[Any] = (), transform: Any = None) -> None:
        super().__init__(callbacks)
        self._fetcher, self._given, self._transform = fetcher, self._callbacks, transform
        self.guests: list[Any] = []
        self._failed = False
        self.refresh()

    @property
    def fetcher(self) -> BaseDataFetcher:
        return self._fetcher

    @property
    def sessions(self) -> list[Any]:
        return [fetcher._session for fetcher in self._fetchers if fetcher.enabled]

    def joined_by(self, fetcher: BaseDataFetcher | None, callbacks: Iterable[Any]) -> Observers:
        """These observers and some more, so that wrapping twice records once for each."""
        given = [self._fetcher, *self._given, *callbacks]
        return Observers(fetcher or self._fetcher, given, self._transform)

    def merged(self, other: Observers) -> Observers:
        return self.joined_by(None, [other._fetcher, *other._given, *other._attached])

    def connect(self, fetcher: BaseDataFetcher, transform: Any) -> None:
        """Take another fetcher and `InputTransform`."""
        self._fetcher, self._transform = fetcher, transform
        self.refresh()

    @contextmanager
    def hosting(self, guests: list[Any]) -> Iterator[None]:
        """Report to these callbacks too inside a block, such as one call of a Trainer."""
        self.guests += guests
        self.refresh()
        try:
            yield
        finally:
            for guest in guests:
                self.guests.remove(guest)
            self.refresh()

    def refresh(self) -> None:
        self._attached = list(self._transform.callbacks) if self._transform else []
        group = CallbackGroup.get_instance()._callbacks
        self._callbacks = without_repeats([self._fetcher, *self._given, *self._attached, *self.guests, *group])
        everyone = without_repeats(flattened(self._callbacks))
        self._fetchers = [one for one in everyone if isinstance(one, BaseDataFetcher)]
        for fetcher in self._fetchers:
            fetcher._session.sinks.add(self)
        hooks = frozenset(
            stage for name, stage in STAGE_HOOKS.items() if any(_has_own_hook(one, name) for one in everyone)
        )
        self._for_hooks = RecordRequest(hooks=hooks) if hooks else None

    def request(self, batch: int, workers: int = 0) -> RecordRequest | None:
        if self._transform and len(self._transform.callbacks) != len(self._attached):
            self.refresh()
        request = self._for_hooks
        for fetcher in self._fetchers:
            if fetcher.enabled:
                session = fetcher._session
                wanted = session.request(batch) if session.is_sampled(batch, workers) else RecordRequest()
                request = wanted if request is None else request.merged(wanted)
        return None if self._failed else request

    def deliver(self, log: BatchLog) -> None:
        values, log.for_hooks = log.values | log.for_hooks if log.for_hooks else log.values, None
        try:
            for fetcher in self._fetchers:
                if fetcher.enabled and log.depth and not self._failed:
                    fetcher._session.receive(log)
            outputs = _outputs(log, self._for_hooks.hooks) if self._for_hooks else []
        except faults() as error:
            self.fail(reason_for(error))
            return
        token = dispatching.set(True)
        try:
            for entry in outputs:
                frozen = values.get(entry.slot) if entry.slot is not None else None
                value = frozen.thaw() if frozen else Uncopied("value", entry.note or "not copied")
                self.run_for_all_callbacks(value, running_stage_of(log.origin.split), method_name=f"on_{entry.stage}")
        finally:
            dispatching.reset(token)

    def wants_detail(self, origin: Origin, batch: int, workers: int, *, is_first: bool) -> bool:
        answers = [one.wants_detail(origin, batch, workers, is_first=is_first) for one in self._journalling()]
        return any(answers)

    def journal(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        try:
            for at, session in enumerate(self._journalling()):
                session.add_entry(copy.copy(entry) if at else entry, batch, dataset)
        except faults() as error:
            self.fail(reason_for(error))

    def keep(self, origin: Origin, batch: Any, stage: str = "") -> None:
        try:
            for session in self._journalling():
                session.keep(origin, batch, NOT_FINITE, stage)
        except faults() as error:
            self.fail(reason_for(error))

    def add_states(self, origin: Origin, states: dict[str, bytes]) -> None:
        for session in self._journalling():
            session.add_states(origin, states)

    def _journalling(self) -> list[Session]:
        sessions = [one._session for one in self._fetchers if one.enabled and one._session.is_journalling]
        return [] if self._failed else sessions

    def learn(self, origin: Origin, facts: dict[str, Any]) -> None:
        for fetcher in self._fetchers:
            # A peek or replay of a wrapped source must not overwrite what its fetcher knows of the run.
            if fetcher.enabled or not facts.get("rehearsal"):
                fetcher._session.learn(origin, facts)

    def learn_vocabularies(self, origin: Origin, vocabularies: Sequence[Vocabulary]) -> None:
        for fetcher in self._fetchers:
            fetcher._session.store.run.add_vocabularies((origin[:2], one) for one in vocabularies)

    def phase(self, name: str, subject: object) -> AbstractContextManager[None]:
        self.refresh()
        return phase(name, subject, self._callbacks)

    @property
    def is_followed(self) -> bool:
        return any(fetcher._session.loop is not None for fetcher in self._fetchers)

    def arrived(self, arrival: Arrival) -> None:
        for fetcher in self._fetchers:
            if fetcher._session.loop is not None:
                fetcher._session.loop.arrived(arrival)

    def ended(self, origin: Origin, *, is_ahead: bool) -> None:
        for fetcher in self._fetchers:
            if fetcher.enabled:
                fetcher._session.end_epoch(origin)
            if fetcher._session.loop is not None:
                fetcher._session.loop.ended(origin, is_ahead=is_ahead)

    def note(self, note: str) -> None:
        for fetcher in self._fetchers:
            fetcher._session.note(note)

    def fail(self, reason: str) -> None:
        if self._failed:
            return
        self._failed = True
        message = f"datafetch stopped recording after a fault of its own, and the run goes on: {reason}"
        self.note(message)
        warn(message)


def _has_own_hook(callback: Any, name: str) -> bool:
    """Whether a user wrote this hook, so that it needs copies of the values."""
    if (
        isinstance(callback, ControlFlow)
        and type(callback).run_for_all_callbacks is not ControlFlow.run_for_all_callbacks
    ):
        return True
    hook = hook_of(callback, name)
    return hook is not None and getattr(hook, "__func__", None) not in _OUR_HOOKS


def _outputs(log: BatchLog, stages: frozenset[str]) -> list[Entry]:
    """The outputs of these stages in the order of their hooks: stage by stage, and not sample by sample."""
    ranks: dict[str, float] = {stage: rank for rank, stage in enumerate(STAGES)}
    if log.follows:
        ranks[COLLATE] = ranks[PER_SAMPLE_ON_DEVICE] + 0.5
    outputs = [entry for entry in log.entries if entry.op is None and not entry.error and entry.stage in stages]
    return sorted(outputs, key=lambda entry: ranks[entry.stage])
