"""What only the training loop shows: losses that jump, and ranks that would wait for each other."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from datafetch.analysis.checks.base import NOWHERE, Check, Key, Study, Tally, short
from datafetch.analysis.findings import Finding
from datafetch.analysis.trips import Trip


class LossSpike(Check):
    codes = ("loss-spike",)
    needs, most_samples = "DataMonitor or watch()", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self.ran = study.run.losses > 0
        self._spikes = {spike.origin: spike for spike in study.run.spikes}
        self._keys: set[Key] = set()
        self._suspects = Counter[Any]()

    def see(self, trip: Trip) -> None:
        self._keys.add(trip.key)
        if spike := self._spikes.pop(trip.origin, None):
            self._tallies.of(trip.key, NOWHERE, math.isfinite(spike.loss), spike).add(trip.samples)
            self._suspects.update({(trip.key, repr(one.index), one.source) for one in trip.samples})

    def conclude(self) -> Iterator[Finding]:
        for origin, spike in self._spikes.items():
            # Its batch went unrecorded, as under every=n.
            if origin[:2] in self._keys:
                self._tallies.of(origin[:2], NOWHERE, math.isfinite(spike.loss), spike).add([])
        for tally in self._tallies:
            origin, loss, usual = tally.evidence
            before = "" if usual is None else f", from about {usual:.3g},"
            message = f"The loss went to {loss:.3g}{before} at epoch {origin.epoch}, batch {origin.batch}"
            message += f", and jumped {tally.hits - 1:,} more times" if tally.hits > 1 else ""
            always = [
                f"#{index} {short(source)}".strip()
                for (key, index, source), count in self._suspects.items()
                if key == tally.key and count == tally.hits
            ]
            hint = f" Every one of those batches held {', '.join(always[:3])}." if tally.hits > 1 and always else ""
            message += f", in {tally.which()}.{hint} Look at them with replay()."
            yield tally.finding("loss-spike", "warning" if math.isfinite(loss) else "error", message)


class UnevenRanks(Check):
    codes = ("uneven-ranks",)
    needs, most_samples = "several ranks", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._keys: set[Key] = set()

    def see(self, trip: Trip) -> None:
        self._keys.add(trip.key)

    def conclude(self) -> Iterator[Finding]:
        epochs: dict[tuple[Key, int], dict[int, tuple[int, bool]]] = defaultdict(dict)
        for (split, loader, epoch, rank), length in self.study.run.lengths.items():
            epochs[(split, loader), epoch][rank] = length
        found: dict[Key, Finding] = {}
        for (key, _), ranks in epochs.items():
            self.ran |= len(ranks) > 1
            # A rank that was stopped early says nothing; one whose loader ran out does.
            shortest = min(((count, rank) for rank, (count, ended) in ranks.items() if ended), default=None)
            longest = max((count, rank) for rank, (count, _) in ranks.items())
            if key in self._keys and shortest and shortest[0] < longest[0]:
                effect = (
                    "DDP hangs when a rank runs out first." if key[0] == "train" else "A step that syncs would hang."
                )
                message = (
                    f"Rank {shortest[1]} gets {shortest[0]:,} batches, but rank {longest[1]} gets {longest[0]:,}. "
                    f"{effect} Give each rank equally many, by dropping or padding the rest."
                )
                found.setdefault(
                    key, Tally(key, NOWHERE).finding("uneven-ranks", "error" if key[0] == "train" else "info", message)
                )
        yield from found.values()
