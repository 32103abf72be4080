"""What is known of a run besides its records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datafetch.records.log import BatchLog, Origin

_MOST_SPIKES, _MOST_PASSES = 1000, 10_000


class Spike(NamedTuple):
    origin: Origin
    loss: float
    usual: float | None


@dataclass
class Run:
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    facts: dict[tuple[str, int | None], dict[str, Any]] = field(default_factory=dict)  # by split and loader
    # By split, loader, epoch and rank: how many batches came, and whether the loader then ran out.
    lengths: dict[tuple[str, int | None, int, int], tuple[int, bool]] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)  # the seconds of each step of starting up
    losses: int = 0
    spikes: list[Spike] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)  # a FabricConfig's summary
    versions: dict[str, str] = field(default_factory=dict)  # of a file; a live run has this process's
    interrupted: bool = False

    def count(self, log: BatchLog) -> None:
        if not log.follows:
            self._note_length(log.origin, log.origin.batch + 1, ended=False)

    def end(self, origin: Origin) -> None:
        self._note_length(origin, origin.batch, ended=True)

    def _note_length(self, origin: Origin, batches: int, *, ended: bool) -> None:
        if not origin.sanity and len(self.lengths) < _MOST_PASSES:
            self.lengths[origin.split, origin.loader, origin.epoch, origin.rank] = batches, ended

    def time(self, phase: str, seconds: float) -> None:
        """Only what comes before the first batch is start-up."""
        if "first_batch" not in self.phases:
            self.phases[phase] = self.phases.get(phase, 0.0) + seconds

    def add_spike(self, spike: Spike) -> None:
        if len(self.spikes) < _MOST_SPIKES:
            self.spikes.append(spike)

    def absorb(self, other: Run) -> None:
        """Take in another rank's."""
        self.notes |= other.notes
        self.facts, self.phases = other.facts | self.facts, other.phases | self.phases
        self.lengths |= other.lengths
        self.losses, self.spikes = self.losses + other.losses, self.spikes + other.spikes
        self.setup, self.versions = self.setup or other.setup, self.versions or other.versions
        self.interrupted |= other.interrupted
