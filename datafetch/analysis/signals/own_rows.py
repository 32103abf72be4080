"""Tell whether sample i is made of row i of a container that its dataset holds."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.values.fields.marks import marks_of

# This share of the marked samples must be made of their own row alone.
_NEARLY_ALL = 0.8
# Single numbers, such as labels, match by chance. So they must all but always match, in so many samples.
_OF_NUMBERS, _FEWEST_NUMBERS = 0.95, 8


class OwnRows:
    """Sets the samples against the marks in the part `held` of the fact "extent"."""

    def __init__(self) -> None:
        self._is_own: dict[LoaderKey, dict[int, bool]] = defaultdict(dict)

    def see(self, batch: BatchTrace, held: dict[str, Any]) -> None:
        marked = held.get("marks", {})
        for sample in batch.finished if marked else ():
            if type(sample.index) is int and marked.get(sample.index, [None])[0]:
                fields = (field for entry in (*sample.entries, *sample.statements) for field in entry.fields)
                marks, (own, later) = marks_of(fields, sample.files, numbers="beside" in held), marked[sample.index]
                self._is_own[batch.loader][sample.index] = not marks.isdisjoint(own) and marks.isdisjoint(later)

    def are_read(self, loader: LoaderKey, held: dict[str, Any]) -> bool:
        matches = list(self._is_own[loader].values())
        fewest, share = (_FEWEST_NUMBERS, _OF_NUMBERS) if "beside" in held else (min(2, held["length"]), _NEARLY_ALL)
        return len(matches) >= fewest and sum(matches) >= share * len(matches)
