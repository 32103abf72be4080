"""Integer arithmetic and casts that wrap around."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_VALUES, Check, between
from datafetch.analysis.checks.relations import side_by_side
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.trips import Trip
from datafetch.records.log import STATS

_NARROW = ("uint8", "int8", "uint16", "int16", "int32")
# With fewer levels than this, as in a mask, a jump from 255 to 0 is a relabelling.
_FEWEST_LEVELS = 12


class Wraparound(Check):
    codes = ("wraparound",)
    depth, needs = STATS, NEEDS_VALUES

    def see(self, trip: Trip) -> None:
        self.ran |= any(log.values for log in trip.logs)
        for journey in trip.journeys:
            for before, after in journey.changes:
                dtype = next((one.field.dtype for one in (after, before) if one.field.dtype in _NARROW), None)
                if dtype and (pair := _whole_numbers(before, after)):
                    self._tallies.judged(journey, after.step)
                    if _wraps(*pair, np.iinfo(dtype), is_cast=before.field.dtype != dtype):
                        self._tallies.hit(journey, after.step, (before.field, dtype))

    def conclude(self) -> Iterator[Finding]:
        for tally in self._tallies.first_of_each():
            given, dtype = tally.evidence
            limits = np.iinfo(dtype)
            message = (
                f"{tally.step.name} overflows {dtype} in {self._tallies.which(tally)}. From "
                f"{between(given.min, given.max)}, "
                f"what should pass {limits.min}..{limits.max} comes out at the other end. Compute in a wider "
                "type, and clip."
            )
            yield tally.finding("wraparound", "error", message)


def _whole_numbers(before: Item, after: Item) -> tuple[np.ndarray, np.ndarray] | None:
    if before.field.size == after.field.size == 1 and before.field.min is not None and after.field.min is not None:
        return np.array([[before.field.min]], float), np.array([[after.field.min]], float)
    pair = side_by_side(before, after)
    if pair is None or not after.is_float:
        return pair
    # The op may have gone on to convert what it had wrapped.
    made = pair[1] * 255 if pair[1].max() <= 1 else pair[1]
    return (
        (pair[0], made.round())
        if np.abs(made - made.round()).max() < 1e-3
        and 0 <= made.min() <= made.max() <= 255
        and before.field.dtype == "uint8"
        else None
    )


def _wraps(before: np.ndarray, after: np.ndarray, limits: np.iinfo, *, is_cast: bool) -> bool:
    period = float(limits.max - limits.min + 1)
    outside = (before <= limits.min - 1) | (before >= limits.max + 1)
    if is_cast and outside.any():
        miss = np.abs((before - after + period / 2) % period - period / 2)
        # Clipping a number that is barely outside lands on the near end; wrapping never does.
        if (miss <= 1).mean() > 0.98 and (np.abs(before - after)[outside] > period / 2).mean() > 0.5:
            return True
    if len(np.unique(before[:, :2048])) < _FEWEST_LEVELS or all(map(_never_falls, before, after)):
        return False
    return (
        _is_wrapped_offset(before.ravel(), after.ravel(), period)
        or (not outside.any() and _is_wrapped_product(before.ravel(), after.ravel(), limits))
        or any(_is_sawtooth(one, other, period) for one, other in zip(before, after, strict=True))
        or (limits.min == 0 and _is_wrapped_difference(after, period) and not _is_wrapped_difference(before, period))
    )


def _never_falls(before: np.ndarray, after: np.ndarray) -> bool:
    """A tone curve, however steep."""
    order = np.lexsort((after, before))
    return bool((np.diff(after[order]) >= 0).all())


def _is_wrapped_product(before: np.ndarray, after: np.ndarray, limits: np.iinfo) -> bool:
    """A square, or a whole multiple, which wraps too often for a sawtooth to show."""
    period, given, made = limits.max - limits.min + 1, before.astype(np.int64), after.astype(np.int64)
    odd = np.flatnonzero(given % 2)
    if not odd.size or (given != before).any():
        return False
    factor = (int(made[odd[0]]) * pow(int(given[odd[0]]), -1, period) - limits.min) % period + limits.min
    # Negating the lowest number of a signed type wraps, but one number is no pattern.
    return any(
        not ((exact - made) % period).any() and len(np.unique(given[exact != made])) > 1
        for exact in (given * given, given * factor)
    )


def _is_wrapped_difference(numbers: np.ndarray, period: float) -> bool:
    """One unsigned array less another like it: a heap around 0, whose negative half lies at the top of the range."""
    signed = (numbers + period / 2) % period - period / 2
    if (np.abs(signed) < period / 4).mean() < 0.8:
        return False
    # Clipping and thresholds pile numbers up on the top level instead.
    above, below = (np.array([(signed == sign * step).mean() for step in (1, 2, 3)]) for sign in (1, -1))
    is_even = below.min() > 0.005 and below[0] < 3 * below[1] and 0.5 < below.sum() / max(above.sum(), 1e-9) < 2
    return bool(is_even and (np.abs(np.diff(numbers)) > 0.75 * period).mean() > 0.05)


def _is_wrapped_offset(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """A shift or noise: most numbers move alike, some by a whole period more, and next to none in between."""
    moved = after - before
    turn = np.exp(2j * np.pi * moved / period).mean()
    if abs(turn) < 0.6 or (moved != 0).mean() < 0.5 or not moved.sum():
        return False
    distance = np.abs(moved - np.angle(turn) * period / (2 * np.pi)) / period
    near, middle, far = (
        (distance < 0.3).mean(),
        ((distance >= 0.35) & (distance <= 0.65)).mean(),
        (distance > 0.7).mean(),
    )
    rest = (moved - np.angle(turn) * period / (2 * np.pi) + period / 2) % period - period / 2
    # What was added must not depend on what it was added to, as it does in an inversion or a blur.
    is_a_table = len(np.unique(before + 1j * after)) <= 3 * len(np.unique(before))
    is_blind = rest.std() < 1 or (not is_a_table and abs(np.corrcoef(rest, before)[0, 1]) < 0.1)
    return bool(near > 0.02 and far * moved.size >= 3 and middle < 0.1 * far and is_blind)


def _is_sawtooth(before: np.ndarray, after: np.ndarray, period: float) -> bool:
    """A gain: the output climbs with the input along one line, but for drops of a whole period."""
    order = np.argsort(before, kind="stable")
    before, after = before[order], after[order]
    drops = np.abs(np.diff(after)) > period / 2
    if not drops.any() or drops.sum() > 64:
        return False
    straight = np.unwrap(after, period=period)
    beyond = straight != after
    if (
        min(len(np.unique(before[beyond])), len(np.unique(before[~beyond]))) < 2
        or len(np.unique(before)) < _FEWEST_LEVELS
    ):
        return False
    slope, shift = np.polyfit(before - before.mean(), straight, 1)
    return bool(np.abs(straight - slope * (before - before.mean()) - shift).max() <= 1.5)
