"""An image is moved without its mask, boxes or keypoints.

Why it matters: The targets no longer lie on their objects, so the model learns from wrong labels.

How it is detected: Each op's flip, turn, crop or resize is found in the pixels, and compared with what happened to
the targets. That search is slow, so it takes the first 24 samples, then samples at growing intervals to the end of the
data, and 24 more after each one that looks wrong. The findings say how many it took.

When it can be wrong: A mask is unrelated to its image. Elastic warps show only with masks that follow the image's
tones.

Fix: Draw the op's parameters once and apply them to both, or wrap the targets in types that the op knows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.images.boxes import ORDERS, BoxFormat
from datafetch.analysis.signals.images.masks import mask_histories, without_void
from datafetch.analysis.signals.images.registration import (
    FLIPS,
    IDENTITY,
    Plane,
    association,
    correlation,
    displacement,
    find_warp,
    likeness,
)
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind

# The first 24 samples are all compared, and so are the 24 after each misaligned one, until 48 are misaligned.
_IN_A_ROW, _ENOUGH_HITS = 24, 48
# In between, the gap is 1/64 of the samples so far and at least 4, so each tenth of the data gets six comparisons.
_INTERVAL, _LEAST_INTERVAL = 1 / 64, 4
# A transfer hook treats all batches alike, so some rows of the first ones are enough.
_BATCHES, _ROWS_OF_A_BATCH = 2, 8
# A warp is now and then misjudged, so a finding needs 2 misaligned samples, and 12% of those that were compared.
_FEWEST_HITS, _LEAST_SHARE = 2, 0.12
# 8 misaligned samples close together are enough too, if they make up a third of their stretch.
_STRETCH, _LEAST_PEAK_SHARE = 8, 1 / 3
# Corners further apart than this share of the picture have parted. Warps are found to about half of it.
_APART = 0.06
# A mask that explains less of its image's variance than this says nothing about their alignment.
_TELLING = 0.25
# A mask is still aligned if it keeps 80% of that explained variance over all steps, or 70% over one step.
_STILL_ALIGNED, _KEPT_BY_A_STEP = 0.8, 0.7
# It has parted from its image if it keeps under 25% over all steps, or under 15% over one step.
_LOST, _LOST_IN_A_STEP = 0.25, 0.15
# A mask belongs to the mirrored image if it explains 60% of that, and 3 times as much as of the image itself.
_MIRROR_FIT, _MIRROR_GAIN = 0.6, 3
# Correlations: a mask followed the image's warp; two planes match; one warp fits better than another by this much.
_FOLLOWS, _MATCHES, _CLEARLY_BETTER = 0.8, 0.85, 0.15
# Coordinates up to this are shares of the picture, a little outside it, and not pixels.
_MOST_RELATIVE = 1.5


class _State(NamedTuple):
    version: FieldVersion
    plane: Plane


@dataclass
class _Schedule:
    """Chooses which samples of a loader are compared."""

    seen: int = 0
    compared: int = 0
    hits: int = 0
    in_a_row: int = _IN_A_ROW
    next_at: int = 0

    def takes_next(self) -> bool:
        self.seen += 1
        if not self.in_a_row and self.seen < self.next_at:
            return False
        self.compared, self.in_a_row = self.compared + 1, max(0, self.in_a_row - 1)
        # The interval is odd, so that it does not stay in one of two sources that alternate.
        self.next_at = self.seen + (max(_LEAST_INTERVAL, int(self.seen * _INTERVAL)) | 1)
        return True

    def hit(self) -> None:
        self.hits += 1
        self.in_a_row = _IN_A_ROW if self.hits < _ENOUGH_HITS else 0


class UnpairedTransform(ValuesRule):
    code, topic, applies_to = "unpaired-transform", Topic.TARGETS, (Has.MASK | Has.BOXES,)
    explains = ("bad-boxes",)
    stretch = _STRETCH

    def begin(self) -> None:
        self._schedules: dict[LoaderKey, _Schedule] = defaultdict(_Schedule)
        self._batches: Counter[LoaderKey] = Counter()

    def see(self, batch: BatchTrace) -> None:
        if not batch.has_values:
            return
        schedule = self._schedules[batch.loader]
        if batch.logs[0].passed_over:
            schedule.in_a_row = max(schedule.in_a_row, _STRETCH)  # it stood out, and may be of another source
        for sample in batch.samples:
            if _has_targets(sample) and schedule.takes_next() and self._judge(sample, sample, None):
                schedule.hit()
        self._batches[batch.loader] += 1
        if batch.collated and self._batches[batch.loader] <= _BATCHES and _has_targets(batch.collated):
            for row, sample in enumerate(batch.samples[:_ROWS_OF_A_BATCH]):
                self._judge(batch.collated, sample, row)

    def _judge(self, trace: SampleTrace, sample: SampleTrace, row: int | None) -> bool:
        """Compare a sample, or its `row` of the batch, and say whether its targets have parted from the image."""
        image = trace.model_input
        if image is None or image.numbers is None:
            return False
        if row is None:
            self.evidence.judged(sample)
        mask = next(iter(mask_histories(trace).values()), [])
        points = next(iter(trace.of_kind(Kind.BOXES, Kind.KEYPOINTS).values()), None)
        found = _parting(image, mask, points, row)
        # What an op does to both in one call shows best in that call as a whole.
        if found is None and any(one.step.is_statement for one in (*image.history(), *mask)):
            seen = [one.whole for one in mask if one.whole]
            found = _parting(image.by_op, seen, points and points.by_op, row)
        if found:
            self.evidence.hit(sample, *found, about=mask[0] if found[1] == "mask" else None)
        return bool(found)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence.worst_of_each_loader():
            is_common = evidence.hits >= _FEWEST_HITS and self.evidence.share(evidence) >= _LEAST_SHARE
            if is_common or (evidence.hits >= _STRETCH and self.evidence.peak_share(evidence) >= _LEAST_PEAK_SHARE):
                message = (
                    f"{evidence.step.name} moves the image and its {evidence.detail} apart in {SAMPLES}. "
                    "Draw the parameters once, and apply them to both."
                )
                yield self.verdict(evidence, "error", message)

    def limit(self, loader: LoaderKey) -> str | None:
        schedule = self._schedules[loader]
        if schedule.compared == schedule.seen:
            return None
        return f"{self.code} compared the pixels of {schedule.compared:,} samples, spread over all {schedule.seen:,}."


def _parting(
    image: FieldVersion, mask: list[FieldVersion], points: FieldVersion | None, row: int | None
) -> tuple[Maker, str] | None:
    """The step at which a target parted from the image, and what that target is."""
    images = _states(image.history(), row)
    if not images or (row is not None and len(images) == 1):
        return None
    if (masks := _states(mask, row, is_mask=True)) and (step := _step_that_parts_mask(images, masks)):
        return step, "mask"
    if points and (step := _step_that_parts_points(images, points, row)):
        return step, "keypoints" if points.shape[-1] < 4 else "boxes"
    return None


def _has_targets(trace: SampleTrace) -> bool:
    targets = trace.of_kind(Kind.MASK, Kind.BOXES, Kind.KEYPOINTS)
    return bool(
        targets and trace.model_input and trace.model_input.is_picture and trace.reading.model_input not in targets
    )


def _chained(warps: Iterable[np.ndarray | None]) -> np.ndarray:
    whole = IDENTITY
    for warp in warps:
        whole = whole if warp is None else whole @ warp
    return whole


def _states(history: list[FieldVersion], row: int | None, *, is_mask: bool = False) -> list[_State]:
    """The versions that are pictures, with their planes. `row` picks one sample of a batch."""
    pictures = [version for version in history if version.is_picture]
    if any(version.numbers is None or (row is not None and row >= len(version.numbers)) for version in pictures):
        return []
    arrays = [one.numbers if row is None else one.numbers[row] for one in pictures if one.numbers is not None]
    return list(map(_State, pictures, map(Plane, without_void(arrays) if is_mask else arrays)))


def _alignment(image: Plane, mask: Plane) -> float:
    """The share of the image's variance that the mask explains."""
    return association(image.small, mask.small)


def _step_that_parts_mask(images: list[_State], masks: list[_State]) -> Maker | None:
    """The step at which an image and its mask were moved apart, if they were."""
    first, last = (_alignment(images[at].plane, masks[at].plane) for at in (0, -1))
    if last >= max(_TELLING, _STILL_ALIGNED * first):
        return None
    if len(images) == len(masks) == 1:
        # No op was seen, but a mask that fits the mirrored image speaks for itself.
        mirrored = max(
            association(np.nan_to_num(images[0].plane.warped(flip)), masks[0].plane.small) for flip in FLIPS[1:]
        )
        return images[0].version.step if mirrored > max(_MIRROR_FIT, _MIRROR_GAIN * last) else None
    # A mask that first shows after the image's ops may have been moved by code that we did not see.
    if (
        masks[0].version.turn > images[0].version.turn
        and len(masks) == 1
        and first < max(_TELLING, last / _STILL_ALIGNED)
    ):
        return None
    # So may one that was loaded at another size, as when only a region of the image is read.
    is_inline = images[0].version.step.is_statement and masks[0].version.step.is_statement
    if is_inline and first < _TELLING and images[0].plane.size != masks[0].plane.size:
        return None
    mask_moves = {after.version.turn: (before.plane, after.plane) for before, after in pairwise(masks)}
    alone: list[tuple[Maker, np.ndarray]] = []
    for before, after in pairwise(images):
        mask = mask_moves.pop(after.version.turn, None)
        least = max(_TELLING, _KEPT_BY_A_STEP * _alignment(before.plane, mask[0])) if mask else 0.0
        if mask and _alignment(after.plane, mask[1]) >= least:
            continue
        warp = find_warp(before.plane, after.plane)
        if mask is not None:
            if _differ(before.plane, after.plane, warp, *mask):
                return after.version.step
        elif warp is None:
            if len(masks) == 1 and first >= _TELLING and _alignment(after.plane, masks[0].plane) < _LOST * first:
                return after.version.step
            return None
        elif warp is not IDENTITY:
            alone.append((after.version.step, warp))
    own = [find_warp(*planes) for planes in mask_moves.values()]
    if any(warp is None for warp in own):
        return alone[0][0] if alone and first >= _TELLING and last < _LOST * first else None
    of_image, of_mask = (_chained(warps) for warps in ([warp for _, warp in alone], own))
    shown = masks[0].plane
    if (
        displacement(of_image, of_mask) < _APART
        or correlation(shown.warped(of_image), shown.warped(of_mask)) > _MATCHES
    ):
        return None
    if not np.ptp(shown.small):
        return None
    # Two statements may apply one warp, which a mask's few shapes then only seem to fit in another way.
    if own and is_inline and first < _TELLING and not _are_other_warps(images, masks, of_image, of_mask):
        return None
    return alone[0][0] if alone else masks[-1].version.step


def _are_other_warps(images: list[_State], masks: list[_State], of_image: np.ndarray, of_mask: np.ndarray) -> bool:
    """Whether each one's own warp fits it clearly better than the other's does."""
    return all(
        abs(likeness(states[0].plane, states[-1].plane, own))
        > abs(likeness(states[0].plane, states[-1].plane, other)) + _CLEARLY_BETTER
        for states, own, other in ((images, of_image, of_mask), (masks, of_mask, of_image))
    )


def _differ(image: Plane, moved: Plane, warp: np.ndarray | None, mask: Plane, moved_mask: Plane) -> bool:
    """Whether one op did different things to an image and to its mask."""
    if warp is not None and abs(likeness(mask, moved_mask, warp)) > _FOLLOWS:
        return False
    own = find_warp(mask, moved_mask) if np.ptp(mask.small) and np.ptp(moved_mask.small) else None
    if warp is None or own is None:
        before = _alignment(image, mask)
        # A crop may show one class only; a mask that still has several must still fit.
        varied = moved_mask.small.std() > _KEPT_BY_A_STEP * mask.small.std()
        return bool(varied and before >= 2 * _TELLING and _alignment(moved, moved_mask) < _LOST_IN_A_STEP * before)
    # A blob fits many warps, so each side's own must also be clearly wrong for the other.
    sure = (
        likeness(mask, moved_mask, own) > _MATCHES
        and likeness(image, moved, warp) > likeness(image, moved, own) + _CLEARLY_BETTER
    )
    return sure and displacement(warp, own) > _APART


def _step_that_parts_points(images: list[_State], version: FieldVersion, row: int | None) -> Maker | None:
    """The step at which boxes or keypoints were left behind, if they were."""
    first, last = version.history()[0], version
    # Boxes that first show after the image's ops may have been moved by code that we did not see.
    # A statement that reads them from the annotations alone has not moved them.
    is_late = first.turn > images[0].version.turn and not _is_as_stored(first, images[0].version)
    if (
        first.numbers is None
        or last.numbers is None
        or is_late
        or first.numbers.squeeze().shape != last.numbers.squeeze().shape
    ):
        return None
    stored = first.numbers.reshape(last.numbers.shape)
    if row is not None and stored.ndim < 3:
        return None
    given, made = (np.atleast_2d(one if row is None else one[row]).astype(float) for one in (stored, last.numbers))
    if given.ndim != 2 or given.shape[1] < 2:
        return None
    sizes = [(state.plane.width, state.plane.height) for state in (images[0], images[-1])]
    # Boxes that were neither left alone nor flipped may be in any encoding of the user's own.
    if not (np.array_equal(given, made) or any(_explains(given, made, flip, sizes) for flip in FLIPS)):
        return None
    warps = []
    for before, after in pairwise(images):
        if (found := find_warp(before.plane, after.plane)) is None:
            return None
        warps.append((after.version.step, found))
    if not warps or _explains(given, made, _chained(warp for _, warp in warps), sizes):
        return None
    resized = (after.version.step for before, after in pairwise(images) if before.plane.size != after.plane.size)
    return next((step for step, warp in warps if warp is not IDENTITY), None) or next(resized, last.step)


def _is_as_stored(points: FieldVersion, image: FieldVersion) -> bool:
    is_plain = not syntax_of(points.step.line).operators and all(one.turn < image.turn for one in points.inputs)
    return points.step.is_statement and is_plain and image.step.is_statement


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
    scale = np.ones(2) if np.abs(rows[:, : 4 if rows.shape[1] >= 4 else 2]).max() <= _MOST_RELATIVE else np.array(size)
    if rows.shape[1] < 4:
        yield (rows[:, :2] / scale)[:, None]
        return
    for order in ORDERS[:3]:
        low, high = np.hsplit(BoxFormat(order).corners(rows, size) / np.tile(scale, 2), 2)
        if (high >= low).all():
            yield np.stack([low, high, np.c_[low[:, 0], high[:, 1]], np.c_[high[:, 0], low[:, 1]]], axis=1)
