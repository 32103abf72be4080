"""Masks whose values are no longer their class ids."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_VALUES, Check, Key, Study, Tallies
from datafetch.analysis.checks.relations import is_picture
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item
from datafetch.analysis.trips import Journey, Trip, model_input, name
from datafetch.records.log import STATS
from datafetch.values.statistics import FEW, tally

_MASK = re.compile(r"mask|seg|label|annot|^gt$", re.IGNORECASE)
_NO_MASK = re.compile(r"attention|attn|ids|depth|heat|weight|dist|flow|view|im(age|g)", re.IGNORECASE)
# An unnamed field with more levels than this could as well be a second image.
_MOST_UNNAMED_CLASSES = 12


def levels(item: Item) -> set[float] | None:
    """The distinct numbers of a field, if they are few."""
    distinct, counts = item.field.distinct, item.field.counts
    if counts is None and item.numbers is not None:
        distinct, counts = tally(item.numbers)
    return {value for value, _ in counts} if counts and distinct and distinct <= FEW else None


def _are_ids(values: set[float] | None) -> bool:
    return values is not None and all(float(value).is_integer() for value in values)


def _are_ids_over_255(values: set[float] | None) -> bool:
    """As `to_tensor` leaves a few small class ids, and 255 for void."""
    ids = [value * 255 for value in values or () if value not in (0, 1)]
    return 0 < len(ids) <= _MOST_UNNAMED_CLASSES and all(abs(one - round(one)) < 1e-3 and 0 < one < 64 for one in ids)


def masks_of(journey: Journey) -> list[list[Item]]:
    """The history of each mask in a sample or batch, earliest first."""
    main, found = model_input(journey.final), []
    for path, item in journey.final.items() if main else ():
        history = [one for one in item.lineage() if one.is_batch == item.is_batch][::-1]
        history = history[next((at for at, one in enumerate(history) if is_picture(one)), len(history)) :]
        if not history or main is None or item is main[1] or _NO_MASK.search(name(path)) or not is_picture(main[1]):
            continue
        first, ids = history[0], levels(history[0])
        is_named = bool(_MASK.search(name(path))) or first.field.type in ("Mask", "PIL P")
        is_a_view = first in main[1].lineage()
        if (
            ids
            and (_are_ids(ids) or _are_ids_over_255(ids))
            and (is_named or (len(ids) <= _MOST_UNNAMED_CLASSES and not is_a_view))
        ):
            found.append(history)
    return found


class MaskValues(Check):
    codes = ("mask-values",)
    depth, needs = STATS, NEEDS_VALUES

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._relabelled = Tallies(study)
        self._ids: dict[Key, tuple[set[float], set[float]]] = defaultdict(lambda: (set(), set()))

    def see(self, trip: Trip) -> None:
        self.ran |= trip.depth > STATS or any(log.values for log in trip.logs)
        for journey in trip.journeys:
            for history in masks_of(journey):
                if journey.sample is not None or len(history) > 1:
                    self._judge(journey, history)

    def _judge(self, journey: Journey, history: list[Item]) -> None:
        ids = levels(history[0]) or set()
        if len(ids) < 2 or not (
            history[-1].field.counts or history[-1].numbers is not None or journey.trip.depth > STATS
        ):
            return
        self._tallies.judged(journey)
        states = [(item, levels(item)) for item in history[1:]]
        last = states[-1][1] if states else ids
        if not _are_ids(ids):
            # The dataset's own code scaled it, unseen.
            if not _are_ids(last):
                self._tallies.hit(journey, history[0].step, ({round(one * 255) for one in ids}, ids))
            return
        bad = [(item, values) for item, values in states if _is_damaged(ids, values)]
        # Scaling to 0..1 and back is healthy, but not if the way back truncated every id to 0.
        is_lost = bool(bad) and last is not None and len(last) == 1 and (bad[-1][1] is None or len(bad[-1][1]) > 1)
        if bad and _is_another_target(history[0], bad[0][0]):
            return
        if bad and (_is_damaged(ids, last) or is_lost):
            self._tallies.hit(journey, bad[0][0].step, (ids, bad[0][1]))
        elif last is not None and (
            changed := next((item for item, values in states if not (values or set()) <= ids), None)
        ):
            self._ids[journey.trip.key][0].update(ids)
            self._ids[journey.trip.key][1].update(last)
            self._relabelled.hit(journey, changed.step, (ids, last))

    def conclude(self) -> Iterator[Finding]:
        found = {tally.key: (tally, self._tallies) for tally in self._tallies.first_of_each(0.05)}
        for one in self._relabelled:
            before, after = self._ids[one.key]
            # A relabelling is the same for every sample; a colour op that hit the mask is not.
            if len(after) > 2 * len(before) + 2:
                found.setdefault(one.key, (one, self._relabelled))
        for one, tallies in found.values():
            ids, values = one.evidence
            is_rescaled = values is not None and len(values) <= len(ids)
            advice = "Do not scale or recolour masks." if is_rescaled else "Resample masks with nearest-neighbour."
            message = (
                f"{one.step.name} turns a mask's class ids {_listed(ids)} into {_listed(values)} "
                f"in {tallies.which(one)}. {advice}"
            )
            yield one.finding("mask-values", "error", message)


def _is_another_target(mask: Item, made: Item) -> bool:
    """Such as a distance map: it has a name of its own, and none of the flat regions that resampling leaves."""
    if name(mask.field.path) in ("", name(made.field.path)) or mask.numbers is None or made.numbers is None:
        return False
    return _second_commonest_share(made.numbers) < _second_commonest_share(mask.numbers) / 2


def _second_commonest_share(numbers: np.ndarray) -> float:
    """The commonest level is the background."""
    return float(np.sort(np.unique(numbers, return_counts=True)[1])[-2:][0] / numbers.size)


def _is_damaged(ids: set[float], values: set[float] | None) -> bool:
    if values is None or not _are_ids(values):
        return True
    # A fill value lies outside the ids' range, and a relabelling adds no level.
    blends = [value for value in values - ids if min(ids) < value < max(ids)]
    return len(values) > len(ids) and len(blends) > (len(values & ids) < len(ids)) * len(ids)


def _listed(values: set[float] | None) -> str:
    if values is None:
        return f"more than {FEW} levels"
    return ", ".join(f"{value:.3g}" for value in np.sort(list(values))[:6]) + (", ..." if len(values) > 6 else "")
