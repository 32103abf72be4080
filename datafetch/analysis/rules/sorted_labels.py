"""Training batches hold few of the classes.

Why it matters: Each step pulls the model towards the classes of the moment, and batch norm learns their statistics, so
it forgets the others.

How it is detected: Beyond its first class, a batch holds under 35% of the classes that chance would give it. Labels may
be whole numbers, names or one-hot rows.

When it can be wrong: Batches are grouped on purpose. Even groups, as a sampler for metric learning makes them, are only
`info`.

Fix: Shuffle the data, or use a larger shuffle buffer.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.class_ids import label_of
from datafetch.records.log import STATS
from datafetch.records.screen import Screen
from datafetch.records.verdicts import Verdict

# Fewer batches than this may be alike by chance.
_FEWEST_BATCHES = 4
# Sorting shows only if a shuffled batch would hold 1.4 classes, and all batches 4 in total beyond their first.
_LEAST_CLASSES, _LEAST_EXTRA_CLASSES = 1.4, 4
# The share of those extra classes below which batches count as sorted.
_SORTED = 0.35
# If 90% of the labels may be quantities, they are no classes. If 90% of the batches are even, a sampler made them.
_NEARLY_ALL = 0.9
# More distinct labels than this are ids or quantities, and counting them would grow without end.
_MOST_CLASSES = 100_000


@dataclass
class _ClassCounts:
    """Counts over the batches of one loader."""

    classes: Counter[Any] = dataclasses.field(default_factory=Counter)
    sizes: Counter[int] = dataclasses.field(default_factory=Counter)
    classes_held: int = 0  # summed over the batches
    even: int = 0  # batches with equally many samples of several classes
    labels: int = 0
    doubtful: float = 0  # of those. Screened ones are taken to be so as often as the others

    def add(self, labels: list[Any], doubtful: float) -> None:
        if len(labels) > 1:
            counts = Counter(labels)
            self.classes.update(counts)
            self.sizes[len(labels)] += 1
            self.classes_held += len(counts)
            self.even += len(counts) > 1 and len(set(counts.values())) == 1
            self.labels, self.doubtful = self.labels + len(labels), self.doubtful + doubtful


class SortedLabels(Rule):
    code, topic, applies_to = "sorted-labels", Topic.ORDER, (Has.LABEL, Has.FEW_BATCHES)
    depth, needs = STATS, "four batches of class labels"
    explains = ("fixed-order",)

    def begin(self) -> None:
        self._loaders: dict[LoaderKey, _ClassCounts] = defaultdict(_ClassCounts)

    def see(self, batch: BatchTrace) -> None:
        if self._is_wanted(batch):
            labels = [label for one in batch.finished if (label := label_of(one.final, one.reading))]
            self._loaders[batch.loader].add([one.value for one in labels], sum(one.is_doubtful for one in labels))

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        if self._is_wanted(batch) and (seen := self._loaders[batch.loader]).classes:
            labels = list(self.context.labels_in(batch, screen).values())
            seen.add(labels, len(labels) * seen.doubtful / seen.labels)

    def _is_wanted(self, batch: BatchTrace) -> bool:
        return self.context.should_shuffle(batch.loader) and len(self._loaders[batch.loader].classes) <= _MOST_CLASSES

    def conclude(self) -> Iterator[Verdict]:
        for loader, seen in self._loaders.items():
            batches, counts = seen.sizes.total(), np.array(list(seen.classes.values()))
            if batches < _FEWEST_BATCHES or seen.doubtful > _NEARLY_ALL * counts.sum():
                continue
            self.ran = True
            absent = 1 - counts / counts.sum()
            chance = sum(times * (1 - absent**size).sum() for size, times in seen.sizes.items()) / batches
            held = seen.classes_held / batches
            can_show = chance >= _LEAST_CLASSES and (chance - 1) * batches >= _LEAST_EXTRA_CLASSES
            if can_show and held - 1 < _SORTED * (chance - 1):
                message = (
                    f"Training batches hold {held:.1f} of the {len(counts):,} classes on average, where chance gives "
                    f"{chance:.1f}, over {batches:,} batches. Shuffle the data, or use a larger shuffle buffer."
                )
                yield self.verdict(
                    Evidence(loader), "info" if seen.even > _NEARLY_ALL * batches else "warning", message
                )
