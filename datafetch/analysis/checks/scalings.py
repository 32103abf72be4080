"""What each step does to the scale of each field, over many samples."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from datafetch.analysis.checks.base import Key, Tally
from datafetch.analysis.checks.relations import Affine, fit, is_picture, side_by_side
from datafetch.analysis.items import Item, Step
from datafetch.analysis.norms import norm_of
from datafetch.analysis.trips import Journey
from datafetch.records.totals import FieldTotal
from datafetch.values.summary import Field

_MOST_FITS, _MOST_ROWS = 24, 64


@dataclass
class Scaling:
    """One step's effect on one field."""

    tally: Tally
    is_picture: bool
    from_float: bool
    before: FieldTotal = field(default_factory=FieldTotal)
    after: FieldTotal = field(default_factory=FieldTotal)
    earlier: list[Scaling] = field(default_factory=list)  # those of the same field's earlier steps
    fits: list[Affine | None] = field(default_factory=list)
    rows: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # of a table, one a sample
    reversals: int = 0  # how often it reversed the channels

    @property
    def step(self) -> Step:
        return self.tally.step

    def add(self, before: Item, after: Item) -> None:
        self.before.add(before.field)
        self.after.add(after.field)
        is_row = len(after.shape) == 1 + after.is_batch and before.shape == after.shape and after.shape[-1] <= 512
        if is_row and len(self.rows) < _MOST_ROWS and before.numbers is not None and after.numbers is not None:
            self.rows += zip(np.atleast_2d(before.numbers), np.atleast_2d(after.numbers), strict=True)
        if len(self.fits) < _MOST_FITS and before.field.std:
            pair = side_by_side(before, after)
            self.fits.append(fit(*pair) if pair else _from_figures(before.field, after.field))
            self.reversals += bool(pair and len(pair[0]) == 3 and not self.fits[-1] and fit(pair[0][::-1], pair[1]))

    @cached_property
    def affine(self) -> Affine | None:
        """The line that this step applies to every sample alike. An augmentation has none."""
        if (norm := norm_of(self.step.op)) and len(norm.mean) == len(norm.std):
            return Affine(1 / (norm.std * norm.top), -norm.mean / norm.std)
        found = [one for one in self.fits if one]
        if (
            found
            and len(found) >= 0.8 * len(self.fits)
            and sum(one.is_like(found[0]) for one in found) >= 0.8 * len(found)
        ):
            return found[0]
        rows = [pair for pair in self.rows if pair[0].shape == self.rows[0][0].shape]
        if len(rows) < 4:
            return None
        before, after = (np.nan_to_num(np.array(side, np.float64).T) for side in zip(*rows, strict=True))
        return fit(before, after)

    @property
    def standardises(self) -> bool:
        """It both shifts and scales."""
        line = self.affine
        return line is not None and np.abs(line.slope - 1).max() > 0.05 and np.abs(line.shift).max() > 0.05


def _from_figures(before: Field, after: Field) -> Affine | None:
    """Without values: a line that takes the minimum, the mean and the maximum where they went."""
    if not (before.std and after.std) or before.finite != after.finite:
        return None
    slope = after.std / before.std
    shifts = [(late or 0) - slope * (early or 0) for early, late in zip(before[6:9], after[6:9], strict=True)]
    return Affine(np.array([slope]), np.array([shifts[2]])) if max(shifts) - min(shifts) <= 0.01 * after.std else None


class Scalings(dict[object, Scaling]):
    def see(self, journey: Journey) -> None:
        for before, after in journey.changes:
            if after.field.size > 1 and before.field.finite and after.field.finite:
                key = _key(journey.trip.key, after)
                if key not in self:
                    earlier = self.along(journey.trip.key, before)
                    self[key] = Scaling(
                        Tally(journey.trip.key, after.step), is_picture(after), before.is_float, earlier=earlier
                    )
                self[key].add(before, after)
                self[key].tally.add(journey.concerns)

    def along(self, key: Key, item: Item) -> list[Scaling]:
        """The steps that made an item, earliest first."""
        return [self[_key(key, one)] for one in item.lineage() if _key(key, one) in self][::-1]


def _key(key: Key, item: Item) -> object:
    # One op may be called twice in a row on the same field.
    repeats = sum(one.step.key == item.step.key for one in item.lineage())
    return key, item.step.key, item.field.path, repeats
