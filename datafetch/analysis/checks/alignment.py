"""An image that moves without its mask or boxes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from datafetch.analysis.checks.base import NEEDS_VALUES, Check, Key, Study
from datafetch.analysis.checks.masks import masks_of
from datafetch.analysis.checks.registration import (
    FLIPS,
    IDENTITY,
    Plane,
    association,
    correlation,
    displacement,
    find_warp,
    likeness,
)
from datafetch.analysis.checks.relations import is_picture
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item, Step
from datafetch.analysis.trips import Journey, Trip, model_input, name
from datafetch.records.log import STATS

_POINTS = re.compile(r"box|keypoint|landmark|points", re.IGNORECASE)
_MOST_JUDGED, _ROWS_OF_A_BATCH = 24, 8
# As shares of the picture: registration is good to about half of this.
_APART = 0.06
# A mask that explains less of its image than this says nothing about their alignment.
_TELLING = 0.25


class _State(NamedTuple):
    item: Item
    plane: Plane


class UnpairedTransform(Check):
    codes = ("unpaired-transform",)
    depth, needs, most_samples = STATS, NEEDS_VALUES, _MOST_JUDGED

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._taken = Counter[Key]()

    def see(self, trip: Trip) -> None:
        self.ran |= any(log.values for log in trip.logs)
        for journey in trip.samples[: _MOST_JUDGED - self._taken[trip.key]]:
            self._taken[trip.key] += 1
            self._judge(journey, journey, None)
        if trip.batch and trip.origin.batch < 2:
            for row, sample in enumerate(trip.samples[:_ROWS_OF_A_BATCH]):
                self._judge(trip.batch, sample, row)

    def _judge(self, journey: Journey, sample: Journey, row: int | None) -> None:
        main = model_input(journey.final)
        masks = masks_of(journey)
        points = [
            item for path, item in journey.final.items() if _POINTS.search(name(path)) or "Box" in item.field.type
        ]
        if main is None or not (masks or points):
            return
        images = _states([one for one in main[1].lineage() if one.is_batch == main[1].is_batch][::-1], row)
        if not images or (row is not None and len(images) == 1):
            return
        if row is None:
            self._tallies.judged(sample)
        for history in masks[:1]:
            if (states := _states(history, row)) and (step := _mask_parts_at(images, states)):
                self._tallies.hit(sample, step, "mask")
                return
        for item in points[:1]:
            if step := _points_part_at(images, item, row):
                self._tallies.hit(sample, step, "keypoints" if item.shape[-1] < 4 else "boxes")

    def conclude(self) -> Iterator[Finding]:
        tallies = sorted(self._tallies, key=lambda tally: -tally.hits)
        for tally in {tally.key: tally for tally in reversed(tallies)}.values():
            if tally.hits >= 2 and self._tallies.share(tally) >= 0.12:
                message = (
                    f"{tally.step.name} moves the image and its {tally.evidence} apart in "
                    f"{self._tallies.which(tally)}. "
                    "Draw the parameters once, and apply them to both."
                )
                yield tally.finding("unpaired-transform", "error", message)


def _chained(warps: Iterable[np.ndarray | None]) -> np.ndarray:
    whole = IDENTITY
    for warp in warps:
        whole = whole if warp is None else whole @ warp
    return whole


def _states(history: list[Item], row: int | None) -> list[_State]:
    pictures = [item for item in history if is_picture(item)]
    if any(item.numbers is None or (row is not None and row >= len(item.numbers)) for item in pictures):
        return []
    return [
        _State(item, Plane(item.numbers if row is None else item.numbers[row]))
        for item in pictures
        if item.numbers is not None
    ]


def _mask_parts_at(images: list[_State], masks: list[_State]) -> Step | None:
    first, last = (association(images[at].plane.small, masks[at].plane.small) for at in (0, -1))
    if last >= max(_TELLING, 0.8 * first):
        return None
    if len(images) == len(masks) == 1:
        # No op was seen, but a mask that fits the mirrored image speaks for itself.
        mirrored = max(
            association(np.nan_to_num(images[0].plane.warped(flip)), masks[0].plane.small) for flip in FLIPS[1:]
        )
        return images[0].item.step if mirrored > max(0.6, 3 * last) else None
    # A mask that first shows after the image's ops may have been moved by code that we did not see.
    if masks[0].item.turn > images[0].item.turn and len(masks) == 1 and first < max(_TELLING, 1.25 * last):
        return None
    mask_moves = {after.item.turn: (before.plane, after.plane) for before, after in pairwise(masks)}
    alone: list[tuple[Step, np.ndarray]] = []
    for before, after in pairwise(images):
        mask = mask_moves.pop(after.item.turn, None)
        if mask and association(after.plane.small, mask[1].small) >= max(
            _TELLING, 0.7 * association(before.plane.small, mask[0].small)
        ):
            continue
        warp = find_warp(before.plane, after.plane)
        if mask is not None:
            if _differ(before.plane, after.plane, warp, *mask):
                return after.item.step
        elif warp is None:
            if (
                len(masks) == 1
                and first >= _TELLING
                and association(after.plane.small, masks[0].plane.small) < 0.25 * first
            ):
                return after.item.step
            return None
        elif warp is not IDENTITY:
            alone.append((after.item.step, warp))
    own = [find_warp(*planes) for planes in mask_moves.values()]
    if any(warp is None for warp in own):
        return alone[0][0] if alone and first >= _TELLING and last < 0.25 * first else None
    of_image, of_mask = (_chained(warps) for warps in ([warp for _, warp in alone], own))
    shown = masks[0].plane
    if displacement(of_image, of_mask) < _APART or correlation(shown.warped(of_image), shown.warped(of_mask)) > 0.85:
        return None
    if not np.ptp(shown.small):
        return None
    return alone[0][0] if alone else masks[-1].item.step


def _differ(image: Plane, moved: Plane, warp: np.ndarray | None, mask: Plane, moved_mask: Plane) -> bool:
    """Whether one op did different things to an image and to its mask."""
    if warp is not None and abs(likeness(mask, moved_mask, warp)) > 0.8:
        return False
    own = find_warp(mask, moved_mask) if np.ptp(mask.small) and np.ptp(moved_mask.small) else None
    if warp is None or own is None:
        before = association(image.small, mask.small)
        # A crop may show one class only; a mask that still has several must still fit.
        varied = moved_mask.small.std() > 0.7 * mask.small.std()
        return bool(varied and before >= 2 * _TELLING and association(moved.small, moved_mask.small) < 0.15 * before)
    # A blob fits many warps, so each side's own must also be clearly wrong for the other.
    sure = likeness(mask, moved_mask, own) > 0.85 and likeness(image, moved, warp) > likeness(image, moved, own) + 0.15
    return sure and displacement(warp, own) > _APART


def _points_part_at(images: list[_State], item: Item, row: int | None) -> Step | None:
    history = [one for one in item.lineage() if one.is_batch == item.is_batch]
    first, last = history[-1], history[0]
    # Boxes that first show after the image's ops may have been moved by code that we did not see.
    if first.numbers is None or last.numbers is None or first.turn > images[0].item.turn or first.shape != last.shape:
        return None
    if row is not None and len(first.shape) < 3:
        return None
    given, made = (
        np.atleast_2d(one if row is None else one[row]).astype(float) for one in (first.numbers, last.numbers)
    )
    if given.ndim != 2 or given.shape[1] < 2:
        return None
    sizes = [(state.plane.width, state.plane.height) for state in (images[0], images[-1])]
    # Boxes that were neither left alone nor flipped may be in any encoding of the user's own.
    if not (np.array_equal(given, made) or any(_explains(given, made, flip, sizes) for flip in FLIPS)):
        return None
    warps = []
    for before, after in pairwise(images):
        warps.append((after.item.step, find_warp(before.plane, after.plane)))
        if warps[-1][1] is None:
            return None
    if not warps or _explains(given, made, _chained(warp for _, warp in warps), sizes):
        return None
    resized = (after.item.step for before, after in pairwise(images) if before.plane.full.size != after.plane.full.size)
    return next((step for step, warp in warps if warp is not IDENTITY), None) or next(resized, last.step)


def _explains(given: np.ndarray, made: np.ndarray, warp: np.ndarray, sizes: list[tuple[int, int]]) -> bool:
    """Whether the warp takes these boxes or points to those, in any of the usual formats."""
    for before, after in product(_readings(given, sizes[0]), _readings(made, sizes[1])):
        corners = np.concatenate([before, np.ones((*before.shape[:2], 1))], axis=2) @ np.linalg.inv(warp).T
        expected = np.clip([corners[..., :2].min(axis=1), corners[..., :2].max(axis=1)], 0, 1)
        if np.abs(expected - np.clip([after.min(axis=1), after.max(axis=1)], 0, 1)).max() < _APART:
            return True
    return False


def _readings(rows: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """The corners of each box, in 0..1."""
    scale = np.ones(2) if np.abs(rows[:, : 4 if rows.shape[1] >= 4 else 2]).max() <= 1.5 else np.array(size)
    if rows.shape[1] < 4:
        yield (rows[:, :2] / scale)[:, None]
        return
    one, two = rows[:, :2] / scale, rows[:, 2:4] / scale
    for low, high in ((one, two), (one, one + two), (one - two / 2, one + two / 2)):
        if (high >= low).all():
            yield np.stack([low, high, np.c_[low[:, 0], high[:, 1]], np.c_[high[:, 0], low[:, 1]]], axis=1)
