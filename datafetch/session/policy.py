"""A policy decides what is recorded of each batch, and what becomes of the records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from datafetch.recording.request import RecordRequest
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import STATS, BatchLog, Origin
from datafetch.records.run import LoaderState, Spike
from datafetch.session.archive import Archive

# Gives a fingerprint of a model's weights or a loader's state. That takes time, so it is called only if needed.
Weights = Callable[[], str | None]


class Policy:
    """Records every op of every batch, and keeps no journal. As it stands, it is level `values`.

    The other levels, `peek`, `scan` and `replay` each have a policy of their own.
    """

    def __init__(self, archive: Archive, depth: int = STATS, *, keeps_values: bool = True) -> None:
        self.archive, self._depth, self._keeps_values = archive, depth, keeps_values
        # Reading a model's tensors may wait for its device.
        self.may_read_weights = depth >= STATS

    def request(self, batch: int) -> RecordRequest:
        """What to record of the batch with this number."""
        store, settings = self.archive.store, self.archive.settings
        store.set_budget(settings.budget)
        return RecordRequest(self._depth, store.room_for_values * self._keeps_values, lines=bool(settings.lines))

    def receive(self, log: BatchLog) -> None:
        """Take the records of a batch, or of one of its transfer hooks."""
        self.archive.add(log, with_values=self._keeps_values)

    # The rest concerns the journal. Only a policy whose requests ask for one has anything to do here.

    def detail_for(self, origin: Origin, batch: int, workers: int, *, is_first: bool) -> RecordRequest | None:
        """What else to record of a batch of the journal, if anything. `is_first` marks the first of an iteration."""
        return None

    def add_entry(self, entry: JournalEntry, batch: Any, dataset: Any) -> None:
        """Take a batch's entry, before its records. The dataset may list the files of its samples."""

    def add_states(self, origin: Origin, states: dict[str, bytes]) -> None:
        """Take the states of the generators that a transfer hook drew from."""

    def not_finite(self, origin: Origin, batch: Any, stage: str = "") -> None:
        """A batch holds NaN or inf: as its loader made it, or else after a transfer hook's `stage`."""

    def finite_after(self, origin: Origin, batch: Any, stage: str) -> None:
        """A transfer hook's `stage` has given a finite batch. It may have filled in missing values."""

    def await_loss(self, origin: Origin, batch: Any) -> None:
        """A training batch is on its way to a step whose loss will be seen."""

    def add_loss(self, origins: Sequence[Origin], loss: float, usual: float | None, *, is_spike: bool) -> list[Spike]:
        """Take the loss of a step's batches. If it `is_spike`, return a spike for each."""
        return [Spike(origin, loss, usual) for origin in origins if is_spike]

    def set_step(self, origins: Sequence[Origin], step: int) -> None:
        """These batches went to this step."""

    def step_of(self, origin: Origin) -> int | None:
        """The step that got a recent batch, if that is known."""
        return None

    def restart_steps(self) -> None:
        """A plain loop's optimizer has taken its first step, so all batches so far were of step 0."""

    def begin_training(self, *, is_resumed: bool) -> None:
        """A trainer begins, and will say the numbers of its steps. It calls `begin_at` before the first."""

    def begin_at(self, step: int, weights: Weights) -> None:
        """Take a trainer's first step, and its weights then. They tell which journal it goes on with, if any."""

    def add_checkpoint(self, step: int, weights: Weights) -> None:
        """A later run may begin at this step, with these weights."""

    def state_taken(self, fingerprint: Weights, origin: Origin) -> None:
        """The program has taken a training loader's state, which goes on in the epoch of `origin`."""

    def resume_from(self, fingerprint: Weights, rank: int) -> LoaderState | None:
        """A loader starts from a state. If the run knows that one, it resumes at the step at which it was taken."""
        return None

    def wait_share(self, split: str) -> float | None:
        """The share of its time that the loop has waited for a split's latest batches, if the journal tells."""
        return None

    def pause(self) -> None:
        """A block of recording has ended. Let go of the user's batches and datasets."""
