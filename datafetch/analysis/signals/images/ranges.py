"""The range of the model's input images behind each op and stage.

An image processor, or a dataset's own code, may resize, scale and normalise in one go. No single scaling is seen
then, but a wrong one still leaves a range that no healthy image has.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.relations import channel_axis, channel_count
from datafetch.analysis.signals.images.scalings import FEWEST_OF_A_SOURCE, has_tones
from datafetch.records.totals import FieldTotal

# The widest channel of so many images shows whether they are all flat.
_MOST_READ = 32
# The usual constants take black to between these.
_NORMALISED_BLACK = (-3, -0.9)
# What 1 becomes when it is divided by 255, with room for rounding.
ONE_LEVEL = 1.001 / 255
# What 255 becomes at least under the usual constants, which stretch 0..1 two to five times.
NORMALISED_BYTES = 400
# A picture below `ONE_LEVEL` that has tones and this much spread is a shrunken photo, and not a black one.
_SHRUNKEN_SPREAD = 0.1 / 255


@dataclass
class ImageRange:
    """The figures of some images behind one step."""

    evidence: Evidence
    is_colour: bool
    total: FieldTotal = field(default_factory=FieldTotal)
    widths: list[float] = field(default_factory=list)  # of the first images, the range of the widest channel

    def add(self, trace: SampleTrace, version: FieldVersion) -> None:
        self.total.add_numbers(version.field)
        self.evidence.add(trace.samples)
        if len(self.widths) < _MOST_READ and (version.field.min or 0) < 0 and version.numbers is not None:
            axis = channel_axis(version.shape)
            others = None if axis is None else tuple(set(range(len(version.shape))) - {axis})
            self.widths.append(float(np.max(np.ptp(version.numbers, axis=others))))

    @property
    def is_normalised(self) -> bool:
        """Whether its lowest number is what the usual constants make of black."""
        return self.total.min is not None and _NORMALISED_BLACK[0] < self.total.min < _NORMALISED_BLACK[1]


class ImageRanges:
    """For each step, earliest first: the range of all images, and that of any group with an extreme range."""

    def __init__(self) -> None:
        self._ranges: dict[tuple[object, str], ImageRange] = {}
        self._latest: BatchTrace | None = None

    def see(self, batch: BatchTrace) -> None:
        if batch is self._latest:
            return
        self._latest = batch
        for trace in batch.traces:
            for version in trace.picture.by_op.history() if trace.picture else ():
                if version.is_float and version.is_picture:
                    for group in ("all", *_extremes(version)):
                        self._range(batch, version, group).add(trace, version)

    def _range(self, batch: BatchTrace, version: FieldVersion, group: str) -> ImageRange:
        key = ((batch.loader, version.step.key), group)
        if key not in self._ranges:
            self._ranges[key] = ImageRange(Evidence(batch.loader, version.step), channel_count(version.shape) == 3)
        return self._ranges[key]

    def __iter__(self) -> Iterator[ImageRange]:
        for (step, group), one in self._ranges.items():
            hits = one.evidence.hits
            if group == "all" or (
                one.is_colour and FEWEST_OF_A_SOURCE <= hits < self._ranges[step, "all"].evidence.hits
            ):
                yield one


def _extremes(version: FieldVersion) -> Iterator[str]:
    one = version.field
    if has_tones(one) and (one.min or 0) >= 0 and (one.max or 0) < ONE_LEVEL and (one.std or 0) > _SHRUNKEN_SPREAD:
        yield "shrunken"
    if (one.max or 0) > NORMALISED_BYTES:
        yield "stretched"
