"""Which samples arrive, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from datafetch.analysis.checks.base import NEEDS_EPOCHS, NOWHERE, Check, Key, Study, Tally
from datafetch.analysis.findings import Finding
from datafetch.analysis.trips import Journey, Trip
from datafetch.records.identity import UNKNOWN, content_of
from datafetch.records.log import STATS

# Ten samples fall into the same order by chance once in millions of times.
_FEWEST_COMPARED, _MOST_COMPARED = 10, 512


class FixedOrder(Check):
    codes = ("fixed-order",)
    needs, most_samples = NEEDS_EPOCHS, None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._orders: dict[tuple[Key, int], dict[int, dict[int, list[Any]]]] = defaultdict(lambda: defaultdict(dict))

    def see(self, trip: Trip) -> None:
        if trip.split == "train" and trip.samples and not self.study.fact(trip.key, "bare"):
            batches = self._orders[trip.key, trip.origin.rank][trip.origin.epoch]
            if len(batches) * len(trip.samples) < _MOST_COMPARED:
                is_stream = self.study.fact(trip.key, "stream")
                batches[trip.origin.batch] = [_identity(one) if is_stream else repr(one.index) for one in trip.samples]

    def conclude(self) -> Iterator[Finding]:
        found = {}
        for (key, _), epochs in self._orders.items():
            first, *later = epochs.values()
            pairs = [(first[at], batch) for epoch in later for at, batch in epoch.items() if at in first]
            distinct = {sample for batch, _ in pairs for sample in batch}
            self.ran |= bool(pairs)
            # With one batch an epoch, the order changes nothing.
            if len(distinct) >= _FEWEST_COMPARED and len(first) > 1 and all(one == other for one, other in pairs):
                count = sum(len(batch) for batch, _ in pairs)
                message = (
                    f"Training sees the same order in each epoch: all {count:,} samples compared came in the same "
                    "place. Shuffle, and call the sampler's set_epoch. If this is no training data, pass split='val'."
                )
                found[key] = Tally(key, NOWHERE).finding("fixed-order", "warning", message)
        yield from found.values()


def _identity(journey: Journey) -> object:
    fingerprints = journey.trip.logs[0].fingerprints
    content = (
        content_of(entry for entry in journey.entries if entry.op is None) if journey.trip.depth >= STATS else UNKNOWN
    )
    return content or fingerprints[journey.sample or 0]


class DuplicatedSamples(Check):
    codes = ("duplicated-samples",)
    needs, most_samples = "two workers or ranks", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._names: dict[Any, list[str]] = defaultdict(list)

    def see(self, trip: Trip) -> None:
        """The ledger has the samples. Names tell them apart even where the stream itself augments them."""
        part = (*trip.key, trip.origin.epoch, trip.origin.rank, trip.worker)
        if self.study.fact(trip.key, "stream") and len(self._names[part]) < 10_000 and not trip.origin.sanity:
            self._names[part] += [journey.source for journey in trip.samples if journey.source]

    def conclude(self) -> Iterator[Finding]:
        epochs: dict[Any, dict[Any, Any]] = defaultdict(dict)
        for (split, loader, epoch, rank, worker), columns in self.study.ledger.items():
            epochs[(split, loader), epoch][rank, worker] = columns
        found: dict[Key, Finding] = {}
        for (key, epoch), parts in epochs.items():
            self.ran |= len(parts) > 1
            if len(parts) > 1 and key not in found:
                indices = {part: np.array(columns[0]) for part, columns in parts.items()}
                if self.study.fact(key, "stream"):
                    ways = [{part: np.array(columns[1]) for part, columns in parts.items()}]
                    names = {part: self._names[(*key, epoch, *part)] for part in parts}
                    if all(names.values()):
                        ways.append({part: np.array([hash(one) for one in some]) for part, some in names.items()})
                else:
                    ranks = {rank for rank, _ in parts}
                    indices = {
                        (rank, None): np.concatenate([one for part, one in indices.items() if part[0] == rank])
                        for rank in ranks
                    }
                    ways = [{part: one + 1 for part, one in indices.items()}]
                if finding := next(filter(None, (self._compare(key, way, indices) for way in ways)), None):
                    found[key] = finding
        yield from found.values()

    def _compare(self, key: Key, parts: dict[Any, np.ndarray], indices: dict[Any, np.ndarray]) -> Finding | None:
        (first, mine), *others = sorted(parts.items(), key=lambda pair: (pair[0][0], pair[0][1] or 0))
        distinct = np.unique(mine[mine != UNKNOWN])
        ranks = len({rank for rank, _ in parts})
        for other, theirs in others:
            shared = np.intersect1d(distinct, theirs)
            length = min(len(mine), len(theirs), 64)
            in_step = len(set(mine[:length].tolist())) >= 4 and np.array_equal(mine[:length], theirs[:length])
            # Sampling with replacement, or data with few distinct rows, repeats within one worker as well.
            by_chance = 1 - len(distinct) / max(1, (mine != UNKNOWN).sum())
            # A distributed sampler fills its last batches with fewer samples than there are ranks.
            if in_step or (len(shared) >= max(ranks, 4) and len(shared) / len(distinct) > 0.2 + 4 * by_chance):
                kind = "ranks" if first[0] != other[0] else "workers"
                tally = Tally(key, NOWHERE)
                for index in indices[first][: len(mine)][np.isin(mine, shared)[: len(indices[first])]][
                    :10_000
                ].tolist():
                    tally.name(index, None)
                how = "get_worker_info() and the rank" if self.study.fact(key, "stream") else "a DistributedSampler"
                at = 0 if kind == "ranks" else 1
                message = (
                    f"{kind.capitalize()} {first[at]} and {other[at]} deliver the same samples: {len(shared):,} of "
                    f"{len(distinct):,}. An epoch holds them several times. Share the data out by {how}."
                )
                return tally.finding("duplicated-samples", "error", message)
        return None
