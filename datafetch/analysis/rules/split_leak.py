"""Training shares samples with validation or test.

Why it matters: The model is scored on what it has memorised, so the scores are too good and overfitting goes unseen.

How it is detected: Samples are compared by their content as it was loaded, without labels and ids, and by their files.
Pictures, continuous numbers and long texts are never equal by chance, so one match is enough, unless it is a
placeholder that training repeats often. Short or discrete rows must match well beyond the repeats within training. A
scan also compares hashes of runs of 16 tokens, for text that is packed differently in each split. Rows must share runs
that are rare in train, and 4 times as often as training rows do with each other.

When it can be wrong: The data has few distinct rows. Near-duplicates are missed.

Fix: Remove duplicates first, and split once, with a fixed seed.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from datafetch.analysis.checks.context import HELD_OUT, train_and_held_out
from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import NEEDS_SPLITS, Rule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.signals.similarity.twins import shared_runs
from datafetch.analysis.signals.text.sequences import Task
from datafetch.records.identity import UNKNOWN, identifying_fields, is_file, is_plain
from datafetch.records.log import PROBE
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.summary import Field

# Up to 512 training samples are surveyed. If 90% are detailed, two samples cannot be equal by chance.
_MOST_SURVEYED, _NEARLY_ALL = 512, 0.9
# No two texts of this length are equal by chance, nor two arrays with so many distinct numbers.
_LONG_TEXT, _MANY_NUMBERS = 40, 24
# Content that training holds over twice as often as its usual sample is a placeholder, such as a blank image.
_PLACEHOLDER = 2
# Discrete rows repeat by chance, so the matches must exceed 4 times what the repeats in training predict, plus 2.
_TIMES_CHANCE, _MARGIN = 4, 2
# One constant sample in both splits is only a blank, but 4 different ones are shared data.
_FEWEST_CONSTANTS = 4
# Shared runs of tokens are `info` in 10% of the held-out rows, and a warning in 25%. They must show in 4 rows.
_SOME_ROWS, _MANY_ROWS, _FEWEST_RUNS = 0.1, 0.25, 4


@dataclass
class _Variety:
    """Signs of whether two samples of a loader can be equal by chance."""

    contents: set[object] = dataclasses.field(default_factory=set)
    rich: int = 0
    # Rows of categories share their lowest and highest numbers, even when scaled. Continuous rows hardly ever do.
    lows: set[object] = dataclasses.field(default_factory=set)
    highs: set[object] = dataclasses.field(default_factory=set)

    def add(self, fields: list[Field]) -> None:
        content = tuple(field.fingerprint for field in fields)
        if content and content not in self.contents:
            self.contents.add(content)
            self.rich += any(map(_is_rich, fields))
            self.lows.add(tuple(field.min for field in fields))
            self.highs.add(tuple(field.max for field in fields))

    @property
    def rules_out_chance(self) -> bool:
        least = _NEARLY_ALL * len(self.contents)
        return bool(self.contents) and (self.rich >= least or min(len(self.lows), len(self.highs)) >= least)


def _is_rich(field: Field) -> bool:
    if field.text is not None:
        return len(field.text) >= _LONG_TEXT
    return (field.size if field.distinct is None else field.distinct) >= _MANY_NUMBERS


class SplitLeak(Rule):
    code, topic, applies_to = "split-leak", Topic.SPLITS, (Has.TRAIN, Has.HELD_OUT)
    remedy = None
    needs, compares_ranks, spans_splits = NEEDS_SPLITS, True, False
    explains = ("group-leak",)

    def begin(self) -> None:
        self._varieties: dict[LoaderKey, _Variety] = defaultdict(_Variety)
        self._texts: dict[LoaderKey, bool] = {}  # the loaders of running text, and whether a tokenizer vouches for it

    def see(self, batch: BatchTrace) -> None:
        variety = self._varieties[batch.loader]
        if batch.split in HELD_OUT and batch.origin.batch == 0:
            for one in self.context.sequences_of(batch):
                is_alone = one.task is Task.NONE and all(len(part.shape) == 2 for part in one.trace.final.values())
                if one.vocabulary.name or one.task is Task.CAUSAL or is_alone:
                    self._texts[batch.loader] = bool(one.vocabulary.name)
        if batch.split == "train" and batch.depth >= PROBE and len(variety.contents) < _MOST_SURVEYED:
            for sample in batch.samples:
                variety.add(identifying_fields(entry for entry in sample.entries if entry.op is None))

    def conclude(self) -> Iterator[Verdict]:
        readers = self._samples_by_reader() if any(key[0] in HELD_OUT for key in self.context.ledger) else {}
        for train, other in train_and_held_out(readers, every_train=True):
            self.ran = True
            ours, theirs = (np.unique(np.concatenate(readers[loader]), axis=0) for loader in (train, other))
            is_leaked = self._has_same_content(train, readers[train], theirs[:, 1])
            if not (self.context.fact(train, "stream") or self.context.fact(other, "stream")):
                is_leaked |= np.isin(theirs[:, 2], np.intersect1d(_own_files(ours), _own_files(theirs)))
            if is_leaked.any():
                indices = theirs[is_leaked, 0].view(np.int64).tolist()
                evidence = Evidence.naming(other, self.context.with_sources(other, indices))
                message = (
                    f"The {other[0]} split shares samples with train, in {SAMPLES}. "
                    "Its scores will be too good. Split once, with a fixed seed, and remove duplicates first."
                )
                yield self.verdict(evidence, "error", message)
            elif other in self._texts:
                yield from self._shared_text(train, other)

    def _shared_text(self, train: LoaderKey, other: LoaderKey) -> Iterator[Verdict]:
        ours, theirs = (self.context.sketches.of(loader, "window") for loader in (train, other))
        if not (len(ours) and len(theirs)):
            return
        found, by_nature = shared_runs(ours, theirs, may_be_histories=not self._texts[other])
        if found.sum() >= _FEWEST_RUNS and found.mean() > max(_SOME_ROWS, _TIMES_CHANCE * by_nature):
            evidence = Evidence.naming(other, self.context.with_sources(other, theirs["index"][found].tolist()))
            message = (
                f"The {other[0]} split shares long runs of tokens with train, in {SAMPLES}, although no whole row is "
                "the same. Its scores will be too good. Split by document, and remove duplicates before packing."
            )
            yield self.verdict(evidence, "warning" if found.mean() > _MANY_ROWS else "info", message, len(theirs))

    def _samples_by_reader(self) -> dict[LoaderKey, list[np.ndarray]]:
        """The first epoch's rows of index, content and name. Readers that repeat each other are another fault."""
        rows: dict[LoaderKey, dict[object, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        first_epoch: dict[LoaderKey, int] = {}
        for (split, number, epoch, rank, worker), columns in self.context.ledger.items():
            loader = (split, number)
            if first_epoch.setdefault(loader, epoch) == epoch:
                reader = (rank, worker if self.context.fact(loader, "stream") else None)
                rows[loader][reader].append(np.stack([np.array(one).view(np.uint64) for one in columns], axis=1))
        return {
            loader: [np.unique(np.concatenate(parts), axis=0) for parts in readers.values()]
            for loader, readers in rows.items()
        }

    def _has_same_content(self, train: LoaderKey, readers: list[np.ndarray], theirs: np.ndarray) -> np.ndarray:
        """For each held-out sample, whether training has its content and chance does not explain that."""
        counted = [np.unique(rows[rows[:, 1] != UNKNOWN, 1], return_counts=True) for rows in readers]
        contents, counts = (np.concatenate(column) for column in zip(*counted, strict=True))
        matches = np.isin(theirs, contents)
        if len(np.unique(theirs[matches & is_plain(theirs)])) < _FEWEST_CONSTANTS:
            matches &= ~is_plain(theirs)
        if not matches.any():
            return matches
        repeated = 1 - len(counts) / counts.sum()
        if matches.sum() > _TIMES_CHANCE * repeated * len(theirs) + (_MARGIN if repeated else 0):
            return matches
        placeholders = contents[counts > _PLACEHOLDER * np.median(counts)]
        return np.asarray(matches & ~np.isin(theirs, placeholders) & self._varieties[train].rules_out_chance)


def _own_files(rows: np.ndarray) -> np.ndarray:
    """The files that one sample each was read from. They tell even where the dataset itself augments."""
    names, counts = np.unique(np.unique(rows[:, [0, 2]], axis=0)[:, 1], return_counts=True)
    return np.asarray(names[(counts == 1) & is_file(names)])
