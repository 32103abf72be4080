"""The ranks get unequal numbers of batches.

Why it matters: DDP waits for every rank in each step, so the job hangs when one runs out first.

How it is detected: One rank's loader runs out before another's. A rank that was only stopped early does not count.

When it can be wrong: The loop uses `Join`. Outside training it is only `info`, since most such steps do not sync.

Fix: Give each rank equally many batches, by dropping or padding the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.records.verdicts import Verdict


class UnevenRanks(Rule):
    code, topic, applies_to = "uneven-ranks", Topic.LOOP, (Has.RANKS,)
    remedy = "load the files of all ranks together"
    needs, compares_ranks = "several ranks", True

    def begin(self) -> None:
        self._loaders: set[LoaderKey] = set()

    def see(self, batch: BatchTrace) -> None:
        self._loaders.add(batch.loader)

    def conclude(self) -> Iterator[Verdict]:
        epochs: dict[tuple[LoaderKey, int], dict[int, tuple[int, bool]]] = defaultdict(dict)
        for (split, number, epoch, rank), length in self.context.run.lengths.items():
            if not self.context.is_outside_a_group((split, number)):
                epochs[(split, number), epoch][rank] = length
        found: dict[LoaderKey, Verdict] = {}
        for (loader, _), ranks in epochs.items():
            self.ran |= len(ranks) > 1
            if loader in self._loaders and (words := uneven(loader, ranks)):
                found.setdefault(loader, self.verdict(Evidence(loader), *words))
        yield from found.values()


def uneven(loader: LoaderKey, ranks: dict[int, tuple[int, bool]]) -> tuple[str, str] | None:
    """The severity and the message, given each rank's count of batches in one epoch and whether it ran out."""
    shortest = min(((count, rank) for rank, (count, ran_out) in ranks.items() if ran_out), default=None)
    longest = max(((count, rank) for rank, (count, _) in ranks.items()), default=(0, 0))
    if not shortest or shortest[0] >= longest[0]:
        return None
    is_training = loader[0] == "train"
    effect = "DDP hangs when a rank runs out first." if is_training else "A step that syncs would hang."
    message = (
        f"Rank {shortest[1]} gets {shortest[0]:,} batches, but rank {longest[1]} gets {longest[0]:,}. "
        f"{effect} Give each rank equally many, by dropping or padding the rest."
    )
    return "error" if is_training else "info", message
