"""An epoch holds the same samples several times.

Why it matters: The epoch takes longer, the effective batch is smaller than it seems, and the samples that the copies
stand for may never be seen.

How it is detected: The workers of a stream are compared by their samples' contents and names, and ranks also by their
indices. The overlap must go well beyond the repeats within one worker. Within a rank, the kept samples that come out
exactly alike are an alarm where they show a cause: nearly all indices give one sample, each worker gives the same ones,
the copies have other labels, two parts of a `ConcatDataset` are alike, or a stream gives everything twice. Other
repeats are `info` from half of the samples. Tensor- and pipeline-parallel ranks may share their samples. How many they
are is read from the number of replicas that the sampler or the dataset was given, or else from a `DeviceMesh` with an
axis such as `tp` or `pp`.

When it can be wrong: A stream without names augments its samples inline, and the fault is missed. Or each sample is
listed once for each annotator. Or the ranks hold parts of one model, and no sampler, dataset or mesh says so.

Fix: In a stream, share the data out by `get_worker_info()` and the rank. Otherwise use a `DistributedSampler`.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.similarity.repeats import Repeats, Served, served_by
from datafetch.records.identity import UNKNOWN, numbered
from datafetch.records.screen import Screen
from datafetch.records.sketches import MOST_SKETCHED
from datafetch.records.verdicts import SAMPLES, Verdict

# Two workers or ranks run in step if their first 64 samples are equal, and at least 4 of those are distinct.
_MOST_IN_STEP, _FEWEST_DISTINCT = 64, 4
# Otherwise they must share 20% of their samples, plus 4 times the share that repeats within one of them.
_LEAST_SHARE, _TIMES_CHANCE = 0.2, 4
# Within one rank, 16 samples and 10% of all must have a copy. If no cause is found, half of all must.
_FEWEST_REPEATED, _LEAST_REPEATED, _MANY_REPEATED = 16, 0.1, 0.5
_NEARLY_ALL = 0.9
_MAYBE_MEANT = "info", "That is no fault if the data is repeated on purpose."

_Reader = tuple[int, int | None]  # a rank and a worker


class DuplicatedSamples(Rule):
    code, topic, applies_to = "duplicated-samples", Topic.ORDER, (Has.WORKERS | Has.RANKS,)
    needs, compares_ranks, gathers = "two workers or ranks, or statistics", True, True

    def begin(self) -> None:
        self._repeats = Repeats()

    def see(self, batch: BatchTrace) -> None:
        if not self.context.is_streaming:
            self._repeats.see(batch)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        log, reading = batch.logs[0], self.context.readings.get(batch.loader)
        if reading and self.context.epoch_sizes[batch.loader, batch.origin.epoch] < MOST_SKETCHED:
            served = served_by(screen, len(log.indices), reading.class_label)
            worker = -1 if log.worker is None else log.worker
            self.context.sketches.add(
                batch.loader, batch.origin.rank, "served", index=numbered(log.indices), worker=worker, **served
            )

    def conclude(self) -> Iterator[Verdict]:
        if self.context.is_streaming:
            self.ran = True
            return
        self._repeats.add_screened(self.context.sketches)
        epochs: dict[tuple[LoaderKey, int], dict[_Reader, list[np.ndarray]]] = defaultdict(dict)
        for (split, number, epoch, rank, worker), columns in self.context.ledger.items():
            epochs[(split, number), epoch][rank, worker] = [np.array(column) for column in columns]
        found: dict[LoaderKey, Verdict] = {}
        for (loader, _), readers in epochs.items():
            self.ran |= len(readers) > 1
            if len(readers) > 1 and loader not in found and (verdict := self._judge(loader, readers)):
                found[loader] = verdict
        for (loader, _), groups in self._repeats.groups.items():
            self.ran |= len(groups) > 1
            if loader not in found and (verdict := self._judge_repeats(loader, list(groups.values()))):
                found[loader] = verdict
        yield from found.values()

    def _judge_repeats(self, loader: LoaderKey, groups: list[list[Served]]) -> Verdict | None:
        """Judge the samples that come out alike on one rank. A sampler may repeat an index on purpose."""
        is_stream = self.context.fact(loader, "stream")
        if not is_stream:
            groups = [list({repr(one.index): one for one in group}.values()) for group in groups]
        repeated, total = [group for group in groups if len(group) > 1], sum(map(len, groups))
        count = sum(map(len, repeated))
        if count < max(_FEWEST_REPEATED, _LEAST_REPEATED * total):
            return None
        severity, why = _stream_cause(groups) if is_stream else self._cause(loader, repeated, count, total)
        if severity == "info" and count < _MANY_REPEATED * total:
            return None
        evidence = Evidence(loader)
        for one in (one for group in repeated for one in group[1:]):
            evidence.name(one.index, one.source, one.worker if is_stream else None)
        message = f"An epoch repeats an earlier sample exactly in {SAMPLES}. {why}"
        return self.verdict(evidence, severity, message, judged=total)

    def _cause(self, loader: LoaderKey, repeated: list[list[Served]], count: int, total: int) -> tuple[str, str]:
        if max(map(len, repeated)) >= _NEARLY_ALL * total:
            return "warning", "Nearly every index gives the same one. Check that the dataset uses its index."
        if len(repeated) < _FEWEST_REPEATED // 2:
            return _MAYBE_MEANT
        if count >= _MANY_REPEATED * total and _mostly(len({one.label for one in group}) > 1 for group in repeated):
            return "warning", "The copies have other labels. Check that they are not one object, changed in place."
        if _are_one_for_each_worker(repeated, self.context.fact(loader, "workers", 0)) and count >= _NEARLY_ALL * total:
            return (
                "error",
                "Each worker gives the same ones. Load by the index, and not by a position of the dataset's own.",
            )
        if pair := _equal_parts(repeated, self.context.fact(loader, "parts", [])):
            return (
                "warning",
                f"Parts {pair[0]} and {pair[1]} of the ConcatDataset are alike. Check what tells them apart.",
            )
        return _MAYBE_MEANT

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
        alike = {first[0]}  # the ranks that deliver these samples
        for other, theirs in others:
            shared = np.intersect1d(distinct, theirs)
            start = mine[: min(len(theirs), _MOST_IN_STEP)]
            in_step = len(np.unique(start)) >= _FEWEST_DISTINCT and np.array_equal(start, theirs[: len(start)])
            if in_step or (
                len(shared) >= fewest and len(shared) / len(distinct) > _LEAST_SHARE + _TIMES_CHANCE * by_chance
            ):
                alike.add(other[0])
                if other[0] != first[0] and len(alike) <= self.context.ranks_of_a_replica(loader):
                    continue
                repeated = indices[first][np.isin(mine, shared)].tolist()
                evidence = Evidence.naming(loader, ((index, None) for index in repeated))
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


def _mostly(answers: Iterable[bool]) -> bool:
    return bool(np.mean(list(answers)) >= _NEARLY_ALL)


def _stream_cause(groups: list[list[Served]]) -> tuple[str, str]:
    """Sampling with replacement, and a cycle that is cut off, repeat some samples more often than others."""
    if _mostly(len(group) == 2 for group in groups):
        return "warning", "The stream gives everything twice. Check that it does not fall through to a second pass."
    return _MAYBE_MEANT


def _are_one_for_each_worker(repeated: list[list[Served]], workers: int) -> bool:
    """Whether each sample comes once from each worker, and at indices that no repetition of the data explains."""
    if workers < 2 or not _mostly(len({one.worker for one in group}) == len(group) == workers for group in repeated):
        return False
    indices = [sorted(one.index for one in group) for group in repeated if all(type(one.index) is int for one in group)]
    return not indices or not _mostly(some[1] - some[0] == len(repeated) for some in indices)


def _equal_parts(repeated: list[list[Served]], ends: list[int]) -> tuple[int, int] | None:
    """Two parts of one size whose samples are alike, position by position."""
    starts, alike = [0, *ends], Counter[tuple[int, int]]()
    for group in repeated if ends else ():
        indices = sorted(one.index for one in group if type(one.index) is int and 0 <= one.index < ends[-1])
        places = [(part := bisect_right(ends, index), index - starts[part]) for index in indices[:2]]
        if len(places) == 2 and places[0][1] == places[1][1]:
            alike[places[0][0], places[1][0]] += 1
    for pair, count in alike.most_common(1):
        return pair if count >= _NEARLY_ALL * max(ends[part] - starts[part] for part in pair) else None
    return None
