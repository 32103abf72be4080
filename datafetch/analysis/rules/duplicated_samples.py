"""Several workers or ranks deliver the same samples.

Why it matters: An epoch holds each sample several times, often in the same step, so it takes longer and the effective
batch is smaller than it seems.

How it is detected: The workers of a stream are compared by their samples' contents and names, and ranks also by their
indices. The overlap must go well beyond the repeats within one worker.

When it can be wrong: A stream without names augments its samples inline, and the fault is missed.

Fix: In a stream, share the data out by `get_worker_info()` and the rank. Otherwise use a `DistributedSampler`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.evidence import Evidence
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.rule import Rule, Topic
from datafetch.records.identity import UNKNOWN
from datafetch.records.verdicts import Verdict

# Two readers that begin with so many equal samples, of which so many differ from each other, run in step.
_MOST_IN_STEP, _FEWEST_DISTINCT = 64, 4
# Otherwise this share of the samples must be shared, plus so many times the share that repeats within one reader.
_LEAST_SHARE, _TIMES_CHANCE = 0.2, 4

_Reader = tuple[int, int | None]  # a rank and a worker


class DuplicatedSamples(Rule):
    code, topic = "duplicated-samples", Topic.ORDER
    needs, compares_ranks = "two workers or ranks", True

    def see(self, batch: BatchTrace) -> None:
        """The ledger has all that this rule needs."""

    def conclude(self) -> Iterator[Verdict]:
        epochs: dict[tuple[LoaderKey, int], dict[_Reader, list[np.ndarray]]] = defaultdict(dict)
        for (split, number, epoch, rank, worker), columns in self.context.ledger.items():
            epochs[(split, number), epoch][rank, worker] = [np.array(column) for column in columns]
        found: dict[LoaderKey, Verdict] = {}
        for (loader, _), readers in epochs.items():
            self.ran |= len(readers) > 1
            if len(readers) > 1 and loader not in found and (verdict := self._judge(loader, readers)):
                found[loader] = verdict
        yield from found.values()

    def _judge(self, loader: LoaderKey, readers: dict[_Reader, list[np.ndarray]]) -> Verdict | None:
        indices, contents, names = ({reader: one[column] for reader, one in readers.items()} for column in range(3))
        if self.context.fact(loader, "stream"):
            # Names tell samples apart even where the stream itself augments them.
            return self._compare(loader, contents, indices) or self._compare(loader, names, indices)
        by_rank: dict[_Reader, np.ndarray] = {
            (rank, None): np.concatenate([some for reader, some in indices.items() if reader[0] == rank])
            for rank in {rank for rank, _ in readers}
        }
        # The ledger has -1 for an index that is no number, which this makes `UNKNOWN`.
        return self._compare(loader, {rank: some + 1 for rank, some in by_rank.items()}, by_rank)

    def _compare(
        self, loader: LoaderKey, samples: dict[_Reader, np.ndarray], indices: dict[_Reader, np.ndarray]
    ) -> Verdict | None:
        (first, mine), *others = sorted(samples.items(), key=lambda pair: (pair[0][0], pair[0][1] or 0))
        distinct = np.unique(mine[mine != UNKNOWN])
        # Sampling with replacement, or data with few distinct rows, repeats within one worker as well.
        by_chance = 1 - len(distinct) / max(1, (mine != UNKNOWN).sum())
        # A distributed sampler fills its last batches with fewer samples than there are ranks.
        fewest = max(len({rank for rank, _ in samples}), _FEWEST_DISTINCT)
        for other, theirs in others:
            shared = np.intersect1d(distinct, theirs)
            start = mine[: min(len(theirs), _MOST_IN_STEP)]
            in_step = len(np.unique(start)) >= _FEWEST_DISTINCT and np.array_equal(start, theirs[: len(start)])
            if in_step or (
                len(shared) >= fewest and len(shared) / len(distinct) > _LEAST_SHARE + _TIMES_CHANCE * by_chance
            ):
                evidence = Evidence(loader)
                for index in indices[first][np.isin(mine, shared)].tolist():
                    evidence.name(index, None)
                who = (
                    f"Ranks {first[0]} and {other[0]}" if first[0] != other[0] else f"Workers {first[1]} and {other[1]}"
                )
                how = (
                    "get_worker_info() and the rank" if self.context.fact(loader, "stream") else "a DistributedSampler"
                )
                message = (
                    f"{who} deliver the same samples: {len(shared):,} of {len(distinct):,}. An epoch holds them "
                    f"several times. Share the data out by {how}."
                )
                return self.verdict(evidence, "error", message)
        return None
