"""The interface through which an instrumented loader or datamodule reports to its fetchers and callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from datafetch.recording.arrivals import Arrival
from datafetch.recording.request import RecordRequest
from datafetch.records.log import BatchLog, Origin
from datafetch.records.pages import JournalEntry
from datafetch.records.vocabulary import Vocabulary

# Stands for the number of a batch whose loading was already recorded, when its transfer hooks ask for a request.
FOLLOW_UP = -1


class Sink(Protocol):
    """All of these run in the consuming process. `hooks.observers.Observers` is the one implementation."""

    @property
    def fetcher(self) -> Any:
        """What a wrapped source shows as its `data_fetcher`."""

    @property
    def sessions(self) -> list[Any]:
        """The `Session` of each fetcher that is enabled."""

    def merged(self, other: Any) -> Sink:
        """A sink that reports to the fetchers and callbacks of both."""

    def refresh(self) -> None:
        """Look again at who is listening, as a loader is about to be iterated."""

    def request(self, batch: int, workers: int = 0) -> RecordRequest | None:
        """What to record for a batch: `None` while nobody listens, an empty request if `every=` passes it over."""

    def deliver(self, log: BatchLog) -> None:
        """Store a batch's records, and call the stage hooks."""

    def wants_detail(self, origin: Origin, batch: int, workers: int, *, is_first: bool) -> bool:
        """Whether a batch of the journal is to have records too. `is_first` marks the first of an iteration."""

    def journal(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        """Add a batch to the journal, before its records are delivered. The dataset may list its samples' files."""

    def keep(self, origin: Origin, batch: Any, stage: str = "") -> None:
        """Keep the values of a batch in the journal that is not finite: the loader's, or else those of `stage`."""

    def add_states(self, origin: Origin, states: dict[str, bytes]) -> None:
        """Add the states of the generators that a transfer hook drew from to a batch's entry."""

    def learn_vocabularies(self, origin: Origin, vocabularies: Sequence[Vocabulary]) -> None:
        """Take the vocabularies of the tokenizers that a loader holds."""

    def learn(self, origin: Origin, facts: dict[str, Any]) -> None:
        """Keep the facts of a loader and its dataset."""

    def phase(self, name: str, subject: object) -> AbstractContextManager[None]:
        """A block around one step of starting up, such as "setup"."""

    @property
    def is_followed(self) -> bool:
        """Whether anyone follows a plain loop, and so needs to be told of each batch."""

    def arrived(self, arrival: Arrival) -> None:
        """A loader has handed over a batch. This may run in a prefetching thread."""

    def ended(self, origin: Origin, *, is_ahead: bool) -> None:
        """A loader ran out after `origin.batch` batches. If it `is_ahead`, the last one's step is still to come."""

    def note(self, note: str) -> None:
        """Say in the capture what cannot be seen."""

    def fail(self, reason: str) -> None:
        """Warn once of a fault in datafetch, and stop recording."""
