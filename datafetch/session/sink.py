"""The interface through which an instrumented loader or datamodule reports to its fetchers and callbacks."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from datafetch.recording.request import RecordRequest
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import BatchLog, Origin
from datafetch.session.session import Session


class Delivery(NamedTuple):
    """What was seen of one batch, or of one of its transfer hooks. Any part may be missing."""

    origin: Origin
    log: BatchLog | None = None
    facts: dict[str, Any] | None = None  # of its loader
    entry: JournalEntry | None = None
    batch: Any = None  # these two go with the entry
    dataset: Any = None


class Sink(Protocol):
    """All of these run in the consuming process. `hooks.observers.Observers` implements them."""

    @property
    def fetcher(self) -> Any:
        """What a wrapped source shows as its `data_fetcher`."""

    @property
    def sessions(self) -> list[Session]:
        """That of each fetcher which is enabled."""

    def merged(self, other: Any) -> Sink:
        """A sink that reports to the fetchers and callbacks of both."""

    def refresh(self) -> None:
        """Look again at who is listening, as a loader is about to be iterated."""

    def request(self, batch: int, workers: int = 0) -> RecordRequest | None:
        """What to record for a batch: `None` while nobody listens, an empty request if `every=` passes it over."""

    def deliver(self, delivery: Delivery) -> None:
        """Hand it to each session, and call the stage hooks."""

    def phase(self, name: str, subject: object) -> AbstractContextManager[None]:
        """A block around one step of starting up, such as "setup"."""

    def note(self, note: str) -> None:
        """Say in the capture what cannot be seen."""

    def fail(self, reason: str) -> None:
        """Warn once of a fault in datafetch, and stop recording."""
