"""What the observers ask of a batch, and how they receive it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from datafetch.records.log import OFF, BatchLog, Origin

# True while a loader pickles things for its workers, which observers must stay out of.
starting_workers: ContextVar[bool] = ContextVar("starting_workers", default=False)


class RecordRequest(NamedTuple):
    """Sent with a batch's indices, so that running workers follow `enable()` exactly."""

    depth: int = OFF
    room: int = 0  # bytes of values to copy
    hooks: frozenset[str] = frozenset()  # stages whose values a user's hook needs, whatever the room
    tolerant: bool = False  # leave out samples that raise
    restore: dict[str, bytes] | None = None  # generator states to start from, for a replay
    hook_follows: bool = False  # a transfer hook will be this batch's per_batch_transform

    @property
    def is_empty(self) -> bool:
        return not (self.depth or self.hooks)


class Sink(Protocol):
    @property
    def _fetcher(self) -> Any:
        """What a wrapped source shows as its `data_fetcher`."""

    def _with(self, other: Any) -> Sink:
        """A sink for the observers of both."""

    def _begin(self) -> None:
        """A loader is about to be iterated."""

    def _request(self, batch: int) -> RecordRequest | None:
        """`None` while nobody watches; an empty order for a batch that `every=` passes over.

        A negative `batch` asks about one that was already chosen.
        """

    def _deliver(self, log: BatchLog) -> None: ...

    def _learn(self, origin: Origin, facts: dict[str, Any]) -> None:
        """Facts of a loader and its dataset."""

    def _phase(self, name: str, subject: object) -> AbstractContextManager[None]:
        """Brackets a step of starting up, such as "setup"."""

    def _arrived(self, origin: Origin, ahead: int) -> None:
        """The loop got a batch, and its loader fetches so many `ahead`."""

    def _ended(self, origin: Origin) -> None:
        """A loader ran out after `origin.batch` batches."""

    def _note(self, note: str) -> None:
        """Something that cannot be seen at all."""

    def _fail(self, reason: str) -> None:
        """Our own code went wrong: warn once, and stop recording."""


def reason_for(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:2000]
    except Exception:
        return type(error).__name__
