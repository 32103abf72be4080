"""The fetchers and callbacks of one source."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from datafetch.interrupts import faults
from datafetch.pickling import stored
from datafetch.recording.request import RecordRequest
from datafetch.records.alerts import reason_for, warn
from datafetch.records.entry import Entry
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import BatchLog, Origin
from datafetch.records.stages import COLLATE, PER_SAMPLE_ON_DEVICE, STAGES, running_stage_of
from datafetch.session.callbacks import (
    STAGE_HOOKS,
    Event,
    Fanout,
    Listener,
    emit,
    flattened,
    hook_of,
    is_ours,
    without_repeats,
)
from datafetch.session.session import Session
from datafetch.values.frozen import Frozen, Uncopied

# True while hooks fire for records that the fetchers have already received.
dispatching: ContextVar[bool] = ContextVar("dispatching", default=False)
# The phases under way, each with the time of those inside it.
_under_way: ContextVar[tuple[tuple[str, list[float]], ...]] = ContextVar("phases", default=())


class Fetcher(Listener):
    """Has a session that records while it is `enabled`. It is the part of `BaseDataFetcher` that a dry run needs."""

    def __init__(self, session: Session) -> None:
        self.enabled, self._session = True, session


class Delivery(NamedTuple):
    """What was seen of one batch, or of one of its transfer hooks. Any part may be missing."""

    origin: Origin
    log: BatchLog | None = None
    facts: dict[str, Any] | None = None  # of its loader
    entry: JournalEntry | None = None
    batch: Any = None  # these two go with the entry
    dataset: Any = None


@stored
class Observers(Fanout):
    """Requests what the fetchers and callbacks of a source need, and hands them the records."""

    def __init__(self, fetcher: Fetcher, callbacks: Iterable[Any] = (), transform: Any = None) -> None:
        super().__init__(callbacks)
        self._fetcher, self._given, self._transform = fetcher, self._callbacks, transform
        self.guests: list[Any] = []
        self._failed = False
        self.refresh()

    @property
    def fetcher(self) -> Any:
        return self._fetcher

    @property
    def sessions(self) -> list[Session]:
        return [fetcher._session for fetcher in self._fetchers if fetcher.enabled]

    @property
    def all_sessions(self) -> list[Session]:
        """Also those of the fetchers that are not enabled now."""
        return [fetcher._session for fetcher in self._fetchers]

    def joined_by(self, fetcher: Fetcher | None, callbacks: Iterable[Any]) -> Observers:
        """These observers and some more, so that wrapping twice records once for each."""
        given = [self._fetcher, *self._given, *callbacks]
        return Observers(fetcher or self._fetcher, given, self._transform)

    def merged(self, other: Observers) -> Observers:
        return self.joined_by(None, [other._fetcher, *other._given, *other._attached])

    def connect(self, fetcher: Fetcher, transform: Any) -> None:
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
        """Look again at who is listening, as a loader is about to be iterated."""
        self._attached = list(self._transform.callbacks) if self._transform else []
        group = self._group._callbacks if self._group else []
        self._callbacks = without_repeats([self._fetcher, *self._given, *self._attached, *self.guests, *group])
        everyone = without_repeats(flattened(self._callbacks))
        self._fetchers = [one for one in everyone if isinstance(one, Fetcher)]
        for fetcher in self._fetchers:
            fetcher._session.attach(self)
        hooks = frozenset(
            stage for name, stage in STAGE_HOOKS.items() if any(_has_own_hook(one, name) for one in everyone)
        )
        self._for_hooks = RecordRequest(hooks=hooks) if hooks else None

    def request(self, batch: int, workers: int = 0) -> RecordRequest | None:
        """What to record for a batch: `None` while nobody listens, an empty request if `every=` passes it over."""
        if self._transform and len(self._transform.callbacks) != len(self._attached):
            self.refresh()
        request = self._for_hooks
        for fetcher in self._fetchers:
            if fetcher.enabled:
                wanted = fetcher._session.request(batch, workers)
                request = wanted if request is None else request.merged(wanted)
        return None if self._failed else request

    def deliver(self, delivery: Delivery) -> None:
        origin, log, facts, entry, batch, dataset = delivery
        values = {} if log is None else log.take_values_for_hooks()
        try:
            for at, session in enumerate(() if self._failed else self.sessions):
                if facts is not None:
                    session.learn(origin, facts)
                if entry is not None:
                    session.policy.add_entry(copy.copy(entry) if at else entry, batch, dataset)
                if log is not None and log.depth:
                    session.policy.receive(log)
                if entry is not None and entry.finite is False:
                    session.policy.not_finite(origin, batch)
            outputs = _outputs(log, self._for_hooks.hooks) if log and self._for_hooks else []
        except faults() as error:
            self.fail(reason_for(error))
            return
        if outputs:
            self._call_hooks(origin, outputs, values)

    def _call_hooks(self, origin: Origin, outputs: list[Entry], values: dict[int, Frozen]) -> None:
        token = dispatching.set(True)
        try:
            for entry in outputs:
                frozen = values.get(entry.slot) if entry.slot is not None else None
                value = frozen.thaw() if frozen else Uncopied("value", entry.note or "not copied")
                self.run_for_all_callbacks(value, running_stage_of(origin.split), method_name=f"on_{entry.stage}")
        finally:
            dispatching.reset(token)

    def phase(self, name: str, subject: object) -> AbstractContextManager[None]:
        self.refresh()
        return phase(name, subject, self._callbacks)

    def note(self, note: str) -> None:
        for fetcher in self._fetchers:
            fetcher._session.note(note)

    def fail(self, reason: str) -> None:
        """Warn once of a fault in datafetch, and stop recording."""
        if self._failed:
            return
        self._failed = True
        message = f"datafetch stopped recording after a fault of its own, and the run goes on: {reason}"
        self.note(message)
        warn(message)


@contextmanager
def phase(name: str, subject: object, callbacks: Iterable[Any]) -> Iterator[None]:
    """Emit `on_<name>_start` and `on_<name>_end` around the outermost of any nested calls."""
    outer = _under_way.get()
    if any(name == running for running, _ in outer) or get_worker_info() is not None:
        yield
        return
    callbacks, inside = without_repeats(flattened(callbacks)), [0.0]
    emit(callbacks, Event(f"on_{name}_start", subject=subject))
    token, began = _under_way.set((*outer, (name, inside))), perf_counter()
    try:
        yield
    finally:
        seconds = perf_counter() - began
        _under_way.reset(token)
        if outer:
            outer[-1][1][0] += seconds
        for callback in callbacks:
            if isinstance(callback, Fetcher) and callback.enabled:
                callback._session.store.run.time(name, seconds - inside[0])
        emit(callbacks, Event(f"on_{name}_end", subject=subject, seconds=seconds))


def _has_own_hook(callback: Any, name: str) -> bool:
    """Whether a user wrote this hook, so that it needs copies of the values."""
    hooks = hook_of(callback, name), isinstance(callback, Fanout) and callback.run_for_all_callbacks
    return any(hook and not is_ours(hook) for hook in hooks)


def _outputs(log: BatchLog, stages: frozenset[str]) -> list[Entry]:
    """The outputs of these stages in the order of their hooks: stage by stage, and not sample by sample."""
    ranks: dict[str, float] = {stage: rank for rank, stage in enumerate(STAGES)}
    if log.follows:
        ranks[COLLATE] = ranks[PER_SAMPLE_ON_DEVICE] + 0.5
    outputs = [entry for entry in log.entries if entry.op is None and not entry.error and entry.stage in stages]
    return sorted(outputs, key=lambda entry: ranks[entry.stage])
