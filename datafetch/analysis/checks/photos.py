"""Images whose scale is wrong on its face, though the step that made it so was not seen on its own.

An image processor, or a dataset's own code, may resize, scale and normalise in one go.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from datafetch.analysis.checks.base import NOWHERE, Key, Tally, between
from datafetch.analysis.checks.relations import channel_axis, is_picture
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.trips import Journey, model_input
from datafetch.records.totals import FieldTotal

_MOST_READ = 32


@dataclass
class _State:
    """The model's input behind one step, over many samples."""

    tally: Tally
    is_colour: bool
    total: FieldTotal = field(default_factory=FieldTotal)
    spans: list[float] = field(default_factory=list)  # of each image, the range of its widest channel

    def add(self, item: Item) -> None:
        self.total.add(item.field)
        if len(self.spans) < _MOST_READ and item.numbers is not None:
            axis = channel_axis(item.shape)
            others = None if axis is None else tuple(set(range(len(item.shape))) - {axis})
            self.spans.append(float(np.max(np.ptp(item.numbers, axis=others))))

    def verdict(self) -> tuple[str, str] | None:
        low, high = self.total.min, self.total.max
        if low is None or high is None:
            return None
        is_photo = self.is_colour or self.tally.step == NOWHERE
        if is_photo and low >= 0 and 0.7 < high * 255 < 1.001:
            return "double-scaling", "as if divided by 255 twice. Divide once."
        # The usual constants take 0 to between -1 and -3, and stretch 0..1 two to five times.
        if not -3 < low < -0.9:
            return None
        if self.spans and 1 < max(self.spans) * 255 < 6:
            return "double-scaling", "nearly flat, as if divided by 255 twice and then normalised. Divide once."
        if self.is_colour and 400 < high < 1400:
            return "value-range", "as if 0..255 was normalised with constants for 0..1. Divide by 255 first."
        return None


class Photos(dict[tuple[Key, object], _State]):
    def see(self, journey: Journey) -> None:
        found = model_input(journey.final)
        for item in list(found[1].lineage())[::-1] if found else ():
            if item.is_float and is_picture(item) and item.is_batch == (journey.sample is None):
                state = self._state(journey.trip.key, item)
                state.add(item)
                state.tally.add(journey.concerns)

    def _state(self, key: Key, item: Item) -> _State:
        if (key, item.step.key) not in self:
            axis = channel_axis(item.shape)
            self[key, item.step.key] = _State(Tally(key, item.step), axis is not None and item.shape[axis] == 3)
        return self[key, item.step.key]

    def findings(self) -> Iterator[tuple[Key, Finding]]:
        """Earliest step first."""
        for state in self.values():
            if verdict := state.verdict():
                tally, span = state.tally, between(state.total.min, state.total.max)
                message = f"{tally.step.name} gives images in {span} in {tally.which()}, {verdict[1]}"
                yield tally.key, tally.finding(verdict[0], "error", message)
