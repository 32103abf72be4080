"""How well the classes are mixed in training batches."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from datafetch.analysis.checks.base import NOWHERE, Check, Key, Study, Tally
from datafetch.analysis.findings import Finding
from datafetch.analysis.trips import Trip, name
from datafetch.records.entry import Entry
from datafetch.records.log import STATS
from datafetch.values.summary import Field

_LABEL = re.compile(r"(^|[._])(labels?|targets?|y|class|cls|category)(_?(id|idx|index))?$", re.IGNORECASE)


class Label(NamedTuple):
    value: Any
    is_doubtful: bool = False  # it may as well be a length, or a quantity


def label_of(output: Entry | None) -> Label | None:
    fields = output.summary.fields if output and output.summary else ()
    for field in fields:
        is_named = bool(_LABEL.search(name(field.path)))
        if not (is_named or _stands_as_label(field, fields)):
            continue
        if field.type == "str":
            return Label(field.text)
        if field.size == 1 and field.min is not None:
            # Beside a sequence, a number that equals its length is that length.
            lengths = [size for one in fields if not is_named and len(one.shape or ()) < 3 for size in one.shape or ()]
            return Label(field.min, field.min in lengths or not float(field.min).is_integer())
        if _is_one_hot(field):
            return Label((field.fingerprint,))
    return None


def _stands_as_label(field: Field, fields: tuple[Field, ...]) -> bool:
    """Second in a tuple, last behind arrays, or first before a text."""
    if field.path == (1,):
        return True
    is_last = field is fields[-1] and all(one.size > 1 for one in fields[:-1])
    is_first = field is fields[0] and len(fields) == 2 and fields[1].type == "str"
    return len(fields) > 1 and len(field.path) == 1 and isinstance(field.path[0], int) and (is_last or is_first)


def _is_one_hot(field: Field) -> bool:
    is_row = field.dtype is not None and len(field.shape or ()) == 1
    return is_row and (field.min, field.max) == (0, 1) and abs((field.mean or 0) * field.size - 1) < 1e-3


class SortedLabels(Check):
    codes = ("sorted-labels",)
    depth, needs, most_samples = STATS, "four batches of class labels", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._batches: dict[Key, list[tuple[int, int, bool]]] = defaultdict(list)  # size, classes, evenly
        self._classes: dict[Key, Counter[Any]] = defaultdict(Counter)
        self._doubtful: Counter[Key] = Counter()

    def see(self, trip: Trip) -> None:
        if trip.split != "train" or self.study.fact(trip.key, "bare"):
            return
        labels = [label for journey in trip.samples if (label := label_of(journey.output)) is not None]
        self._doubtful[trip.key] += sum(label.is_doubtful for label in labels)
        counts = Counter(label.value for label in labels)
        if len(labels) > 1:
            self._classes[trip.key] += counts
            self._batches[trip.key].append(
                (len(labels), len(counts), len(counts) > 1 and len(set(counts.values())) == 1)
            )

    def conclude(self) -> Iterator[Finding]:
        for key, batches in self._batches.items():
            counts = np.array(list(self._classes[key].values()))
            if len(batches) < 4 or self._doubtful[key] > 0.9 * counts.sum():
                continue
            self.ran = True
            sizes = Counter(size for size, _, _ in batches)
            chance = sum(
                times * (1 - (1 - counts / counts.sum()) ** size).sum() for size, times in sizes.items()
            ) / len(batches)
            seen = float(np.mean([classes for _, classes, _ in batches]))
            if (chance - 1) * len(batches) >= 4 and chance >= 1.4 and seen - 1 < 0.35 * (chance - 1):
                # So many classes, so many samples of each: a sampler for metric learning.
                is_by_design = np.mean([evenly for _, _, evenly in batches]) > 0.9
                message = (
                    f"Training batches hold {seen:.1f} of the {len(counts):,} classes on average, where chance gives "
                    f"{chance:.1f}, over {len(batches):,} batches. Shuffle the data, or use a larger shuffle buffer."
                )
                yield Tally(key, NOWHERE).finding("sorted-labels", "info" if is_by_design else "warning", message)
