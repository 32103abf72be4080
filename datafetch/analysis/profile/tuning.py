"""What `tune` returns."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.result import Result
from datafetch.values.plain import jsonable


@dataclass
class TrialResult:
    """What one choice of a loader's settings gave.

    Attributes:
        settings: `num_workers`, `persistent_workers`, `prefetch_factor` and `pin_memory`.
        rates: The batches a second in each run, with an epoch's start shared out over its batches.
        gains: Each run's rate over that of the loader as it is, just before and after. Empty for that loader itself.
        memory: The most bytes that its processes took beyond the caller's, where the system tells.
        ruled_out: Why it cannot be used, or `None`.
    """

    settings: dict[str, Any]
    rates: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    memory: int = 0
    ruled_out: str | None = None

    @property
    def gain(self) -> float:
        """The median of `gains`, or 1.0 if there are none."""
        return statistics.median(self.gains or [1.0])


@dataclass(frozen=True)
class Tuning(Result):
    """The settings that made a loader faster, and why it is slow. `tune` returns one.

    Attributes:
        settings: Keyword arguments for `DataLoader`. Empty where nothing was better.
        gain: How many times as fast the loader was with them, as measured. It is 1.0 with empty settings.
        trials: A `TrialResult` for each choice that was tried. The first is the loader as it is.
        findings: The causes that were seen, as in `Profile.findings`.
        notes: What else the settings change, and what could not be tried.
    """

    settings: dict[str, Any]
    gain: float
    trials: list[TrialResult]
    findings: list[Finding]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The attributes, as strict JSON types."""
        found: dict[str, Any] = jsonable(asdict(self))
        return found
