"""What the checks share: how they are fed, and how they count and word what they find."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Step
from datafetch.analysis.trips import Journey, Trip
from datafetch.records.identity import Ledger
from datafetch.records.log import LIGHT
from datafetch.records.run import Run
from datafetch.values.walk import Path, name_of

Key = tuple[str, int | None]  # a split and a loader
NOWHERE = Step("load_sample", None)  # the step of a finding that no op is to blame for
NEEDS_STATS = "statistics"
NEEDS_VALUES = "values"
NEEDS_SCAN = "scan()"
NEEDS_EPOCHS = "two training epochs"
NEEDS_SPLITS = "train and val or test"


@dataclass
class Study:
    """What is known of the capture as a whole."""

    run: Run
    ledger: Ledger
    sizes: Counter[Key] = field(default_factory=Counter)  # the samples of each loader's fullest epoch

    def fact(self, key: Key, name: str, default: Any = None) -> Any:
        return self.run.facts.get(key, {}).get(name, default)


class Check:
    """Sees the batches one at a time, and then concludes."""

    codes: ClassVar[tuple[str, ...]]
    depth: ClassVar[int] = LIGHT  # how closely a batch must have been looked at
    needs: ClassVar[str] = "records"
    # A fault that every sample shares shows within the first ones of the first epoch; `None` sees all.
    most_samples: ClassVar[int | None] = 2000

    def __init__(self, study: Study) -> None:
        self.study = study
        self.ran = False
        self._tallies = Tallies(study)

    def see(self, trip: Trip) -> None:
        raise NotImplementedError

    def conclude(self) -> Iterable[Finding]:
        raise NotImplementedError


@dataclass
class Tally:
    """The samples in which one step went wrong."""

    key: Key
    step: Step
    evidence: Any = None  # from the first of them
    is_stream: bool = False  # then an index is one worker's, and names no sample by itself
    hits: int = 0
    samples: dict[Any, tuple[Any, str | None]] = field(default_factory=dict)

    def add(self, journeys: Iterable[Journey]) -> None:
        self.hits += 1
        for journey in journeys:
            self.name(journey.index, journey.source, (journey.trip.origin.rank, journey.trip.worker))

    def name(self, index: Any, source: str | None, stream: object = None) -> None:
        if index is not None:
            self.samples.setdefault((repr(index), source or (stream if self.is_stream else None)), (index, source))

    def which(self, total: int | None = None) -> str:
        """`2 of 96 samples: #5 cats/5.jpg, #9 cats/9.jpg`."""
        named = self._sorted()
        if not named:
            return f"{self.hits:,} batch{'es' * (self.hits > 1)}"
        shown = ", ".join(f"#{index} {short(source)}".strip() for index, source in named[:3])
        count = f"{len(named):,} of {max(total, len(named)):,}" if total else f"{len(named):,}"
        return (
            f"{count} sample{'s' * (max(total or 0, len(named)) > 1)}: "
            f"{shown}{f' and {len(named) - 3:,} more' * (len(named) > 3)}"
        )

    def _sorted(self) -> list[tuple[Any, str | None]]:
        named = list(self.samples.values())
        return sorted(named, key=lambda pair: pair[0]) if all(type(index) is int for index, _ in named) else named

    def finding(self, code: str, severity: str, message: str) -> Finding:
        named = self._sorted()
        sources = list(dict.fromkeys(source for _, source in named if source))
        message = f"Loader {self.key[1]}: {message}" if self.key[1] else message
        return Finding(code, severity, self.key[0], self.step.label, [index for index, _ in named], sources, message)


class Tallies:
    """By loader, step and kind of fault, with a count of how often each step was judged."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._tallies: dict[object, Tally] = {}
        self._judged: Counter[object] = Counter()
        self._samples: Counter[object] = Counter()

    def of(self, key: Key, step: Step, kind: object = None, evidence: Any = None) -> Tally:
        if (key, step.key, kind) not in self._tallies:
            is_stream = bool(self._study.fact(key, "stream"))
            self._tallies[key, step.key, kind] = Tally(key, step, evidence, is_stream=is_stream)
        return self._tallies[key, step.key, kind]

    def hit(self, journey: Journey, step: Step, evidence: Any = None, kind: object = None) -> None:
        self.of(journey.trip.key, step, kind, evidence).add(journey.concerns)

    def judged(self, journey: Journey, step: Step | None = None) -> None:
        self._judged[journey.trip.key, step and step.key] += 1
        self._samples[journey.trip.key, step and step.key] += len(journey.concerns)

    def share(self, tally: Tally) -> float:
        return tally.hits / (self._judged[tally.key, tally.step.key] or self._judged[tally.key, None] or 1)

    def which(self, tally: Tally) -> str:
        judged = self._samples[tally.key, tally.step.key] or self._samples[tally.key, None]
        size = self._study.sizes[tally.key]
        return tally.which(min(judged, size) if judged else size)

    def __iter__(self) -> Iterator[Tally]:
        return iter(self._tallies.values())

    def first_of_each(self, least_share: float = 0.0, least_hits: int = 1) -> list[Tally]:
        """For each loader, the earliest step with enough evidence: later ones only pass the damage on."""
        first: dict[Key, Tally] = {}
        for tally in self:
            if tally.hits >= least_hits and self.share(tally) >= least_share:
                first.setdefault(tally.key, tally)
        return list(first.values())


def short(source: str | None) -> str:
    return "/".join(re.split(r"[/\\]", source or "")[-2:])


def called(path: Path, otherwise: str = "the sample") -> str:
    return f"the field {name_of(path)}" if path else otherwise


def between(low: float | None, high: float | None) -> str:
    return f"{low or 0:.3g}..{high or 0:.3g}"


def times(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
