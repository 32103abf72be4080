"""The splits number their classes differently.

Why it matters: The model's right answers are scored as wrong, so validation stays near chance while training improves.

How it is detected: By the number that each folder or class name really gets in each split. Where samples do not name
their class, by what the datasets declare: `class_to_idx`, a `LabelEncoder` and their like.

When it can be wrong: Labels are remapped later, in a way that the declared map does not show.

Fix: Build the map once, from the training split, and use it for all.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import product

from datafetch.analysis.checks.context import train_and_held_out
from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import NEEDS_SPLITS, Rule, Topic
from datafetch.analysis.lineage.kinds import read_fields
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.signals.class_ids import label_of
from datafetch.records.log import STATS
from datafetch.records.screen import Screen
from datafetch.records.verdicts import Verdict

# More names than this are those of samples, not of classes.
_MOST_CLASSES = 50_000


class ClassMap(Rule):
    code, topic, applies_to = "class-map", Topic.SPLITS, (Has.TRAIN, Has.HELD_OUT, Has.CLASS_NAMES)
    remedy = None
    needs = f"{NEEDS_SPLITS}, with class names"

    def begin(self) -> None:
        self._numbers: dict[LoaderKey, dict[str, int]] = {}
        self._unrelated: set[LoaderKey] = set()  # there one name has several numbers, so the names are no classes
        self._named: set[LoaderKey] = set()  # there the labels are loaded as text, and folders do not count

    def see(self, batch: BatchTrace) -> None:
        numbers = self._numbers.setdefault(batch.loader, {})
        if batch.depth < STATS or batch.loader in self._unrelated or len(numbers) >= _MOST_CLASSES:
            return
        for sample in batch.finished:
            label = label_of(sample.final, sample.reading)
            if label and isinstance(label.value, int):
                if (name := _loaded_name(sample)) is not None:
                    self._named.add(batch.loader)
                if name is not None or sample.source:
                    self._add(batch.loader, name or os.path.basename(os.path.dirname(sample.source or "")), label.value)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        sources, numbers = batch.logs[0].sources, self._numbers.get(batch.loader)
        if numbers and batch.loader not in self._unrelated | self._named and len(numbers) < _MOST_CLASSES:
            labels = self.context.labels_in(batch, screen).items()
            for folder, label in {(os.path.dirname(file), label) for row, label in labels if (file := sources[row])}:
                self._add(batch.loader, os.path.basename(folder), label)

    def _add(self, loader: LoaderKey, name: str, label: object) -> None:
        if isinstance(label, int) and self._numbers[loader].setdefault(name, label) != label:
            self._unrelated.add(loader)

    def _maps(self, loader: LoaderKey) -> list[dict[str, int]]:
        """What the labels really were, where samples or folders name the classes; or else what the dataset declares."""
        if len(self._numbers[loader]) > 1 and loader not in self._unrelated:
            return [self._numbers[loader]]
        declared: list[dict[str, int]] = self.context.fact(loader, "class_maps", [])
        return declared

    def conclude(self) -> Iterator[Verdict]:
        for train, other in train_and_held_out(self._numbers):
            for ours, theirs in product(self._maps(train), self._maps(other)):
                self.ran = True
                if moved := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
                    lacking = [repr(name) for name in ours.keys() ^ theirs.keys()]
                    why = f"Only one of the splits has {min(lacking)}. " if lacking else ""
                    message = (
                        f"{len(moved):,} of {len(theirs):,} classes have other numbers in {other[0]}: {moved[0]!r} is "
                        f"{ours[moved[0]]} in train, but {theirs[moved[0]]} here. {why}Use train's class map for both."
                    )
                    yield self.verdict(Evidence(other), "error", message)
                    break


def _loaded_name(sample: SampleTrace) -> str | None:
    """The label as it was loaded, if that is a text."""
    loaded = sample.at("load_sample")
    if any(version.field.type == "str" for version in loaded.values()):
        label = label_of(loaded, read_fields(loaded))
        if label and isinstance(label.value, str):
            return label.value
    return None
