"""A reshape that stands where a transpose belongs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_STATS, Check, times
from datafetch.analysis.checks.relations import fit
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.trips import Trip
from datafetch.records.log import STATS


class ScrambledLayout(Check):
    codes = ("scrambled-layout",)
    depth, needs, most_samples = STATS, NEEDS_STATS, 64

    def see(self, trip: Trip) -> None:
        self.ran = True
        for journey in trip.journeys:
            # Only what reaches the end: a later reshape may undo an earlier one.
            for item in {one: None for end in journey.final.values() for one in _since_last_whole(end)}:
                if item in journey.made and item.field.size > 1 and item.field.std:
                    reshaped, given = _is_reshape(item), item.parent
                    # Plain collation and cropping keep a scrambled image scrambled, but are not its cause.
                    is_plain = given and (
                        given.shape == item.shape or (given.members and sorted(given.shape) != sorted(item.shape))
                    )
                    if not is_plain:
                        self._tallies.judged(journey, item.step)
                        if (reshaped and not (given and _looks_scrambled(given))) or (
                            not reshaped and _looks_scrambled(item)
                        ):
                            self._tallies.hit(journey, item.step, (given.shape if given else None, item.shape))

    def conclude(self) -> Iterator[Finding]:
        for tally in sorted(self._tallies.first_of_each(0.6), key=lambda tally: tally.step.op is None):
            before, after = tally.evidence
            what = f"turns {times(before)} into {times(after)}" if before else f"gives {times(after)}"
            message = (
                f"{tally.step.name} {what} without moving the numbers, in {self._tallies.which(tally)}. "
                "That mixes the axes up. Use permute or transpose, not reshape or view."
            )
            yield tally.finding("scrambled-layout", "error", message)


def _since_last_whole(end: Item) -> list[Item]:
    """An item's history, earliest first, without any round trip that ends in the numbers that it began with."""
    history = list(end.lineage())[::-1]
    for at, item in enumerate(history):
        if _is_reshape(item) and item.parent:
            undone = next(
                (later for later in history[at + 1 :] if _is_reshape(later) and later.shape == item.parent.shape), None
            )
            if undone:
                return [one for one in history if one not in (item, undone)]
    return history


def _is_reshape(item: Item) -> bool:
    """The axes are in another order, and the numbers are not."""
    given = item.parent
    if given is None:
        return False
    before, after = ([size for size in one.shape if size > 1] for one in (given, item))
    if before == after or sorted(before) != sorted(after):
        return False
    if given.field.fingerprint == item.field.fingerprint:
        return True
    if given.numbers is None or item.numbers is None:
        return False
    step = given.field.size // 4096 | 1
    return fit(*(one.reshape(1, -1)[:, ::step].astype(np.float64) for one in (given.numbers, item.numbers))) is not None


def _looks_scrambled(item: Item) -> bool:
    """A colour image that is far smoother when its memory is read with the channels at the other end."""
    shape = item.shape[-3:]
    if len(shape) < 3 or (shape[0] == 3) == (shape[2] == 3) or sorted(shape)[1] < 16 or item.numbers is None:
        return False
    image = np.nan_to_num(item.numbers.reshape(-1, *shape)[0].astype(np.float32))
    if shape[0] == 3:
        own, other = image, np.moveaxis(image.reshape(*shape[1:], 3), 2, 0)
    else:
        own, other = np.moveaxis(image, 2, 0), image.reshape(3, *shape[:2])
    return _roughness(other) < 0.6 * _roughness(own)


def _roughness(planes: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.abs(np.diff(planes, axis=1)).mean() + np.abs(np.diff(planes, axis=2)).mean())
