"""The model's input is prepared differently in training and in validation or test.

Why it matters: The model is scored on data unlike any that it saw, so good training goes with poor scores.

How it is detected: The splits are compared in the input's layout, channel order and scale, and in the fixed scalings
before it. A series may drift to another level, so there the size of its steps must differ too. If the columns of a
table or series span exactly 0..1 in both splits, or are exactly standardised in both, each had its own scaler. An op
that applies by chance is an augmentation, and is never blamed. It is also a warning if all samples of one split have an
exact property that none of the other has at any step: a mean of 0, a spread, length, sum or peak of 1, a special token,
or the same first words.

When it can be wrong: The data itself differs several-fold in scale.

Fix: Give both splits the same fixed steps, and fit any scaler on the training split alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from datafetch.analysis.checks.context import train_and_held_out
from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import NEEDS_SPLITS, Rule, Topic
from datafetch.analysis.checks.wording import shape_text, span
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import CHANCES, FieldVersion, Maker
from datafetch.analysis.signals.images.channel_orders import ChannelOrders
from datafetch.analysis.signals.images.relations import channel_axis
from datafetch.analysis.signals.images.scalings import NEGLIGIBLE, Scaling, Scalings
from datafetch.analysis.signals.own_scalers import Columns, scaled_apart
from datafetch.analysis.signals.properties import Properties, one_sided, unshared_line
from datafetch.records.log import STATS
from datafetch.records.totals import FieldTotal
from datafetch.records.verdicts import Verdict
from datafetch.values.fields.roles import Kind

# The fixed steps of two splits differ if their slopes differ by a factor of 1.25, or their shifts by 0.3 standard
# deviations. The data must confirm it, by the same factor in its spreads or the same gap in its means.
_SMALL_RATIO, _SMALL_GAP = 1.25, 0.3
# With no step to blame, the means must be 4 deviations apart, or the spreads differ 4-fold and the ranges 3-fold.
_LARGE_GAP, _LARGE_RATIO, _LARGE_RANGE_RATIO = 4, 4, 3
# Data is centred if a quarter of its range is negative. If only one split is, means 0.5 deviations apart are enough.
_CENTRED, _RECENTRED_GAP = 0.25, 0.5
# A step without a line rescales if it changes the spread by this ratio.
_RESCALING_RATIO = 2
# A series moves by less than this share of its overall spread from one position to the next. Its steps differ
# between splits of one scale by less than this ratio.
_SMOOTH, _SAME_STEPS = 0.5, 2.5
# The steps of so many samples are measured, along an axis of at least this length.
_MOST_MEASURED, _SHORTEST_SERIES = 256, 4
# So many shapes show which axes have a fixed size.
_MOST_SHAPES = 256


@dataclass
class _ModelInput:
    """The model's input in one loader."""

    first: FieldVersion
    total: FieldTotal = dataclasses.field(default_factory=FieldTotal)
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    steps: list[float] = dataclasses.field(default_factory=list)  # of samples that may be series
    columns: Columns = dataclasses.field(default_factory=Columns)

    def __str__(self) -> str:
        total = self.total
        return f"{self.first.field.dtype} {span(total.min, total.max)} (mean {total.mean:.3g}, std {total.std:.3g})"


class SplitMismatch(Rule):
    code, topic, applies_to = "split-mismatch", Topic.SPLITS, (Has.TRAIN, Has.HELD_OUT)
    depth, needs = STATS, f"{NEEDS_SPLITS}, with statistics"

    def begin(self) -> None:
        self._scalings = self.context.signal(Scalings)
        self._orders = self.context.signal(ChannelOrders)
        self._inputs: dict[LoaderKey, _ModelInput] = {}
        self._properties: dict[LoaderKey, Properties] = defaultdict(Properties)

    def see(self, batch: BatchTrace) -> None:
        self._scalings.see(batch)
        self._orders.see(batch, may_read_files=self.context.is_streaming)
        for sample in batch.finished:
            self._properties[batch.loader].add_numbers(sample)
        for sequences in self.context.sequences_of(batch):
            self._properties[batch.loader].add_tokens(sequences)
        for end in batch.ends:
            if (version := end.model_input) is None or end.reading.model_input is None:
                continue
            known = self._inputs.setdefault(batch.loader, _ModelInput(version))
            known.total.add_numbers(version.field)
            if len(known.shapes) < _MOST_SHAPES:
                known.shapes.add(version.sample_shape)
            if end.reading.kinds[end.reading.model_input] is Kind.OTHER:
                known.steps += _steps_of(version, end) if len(known.steps) < _MOST_MEASURED else []
                known.columns.add(version)

    def conclude(self) -> Iterator[Verdict]:
        for train, other in train_and_held_out(self._inputs):
            self.ran = True
            ours, theirs, split = self._inputs[train], self._inputs[other], other[0]
            steps = [self._fixed_steps(train, ours.first), self._fixed_steps(other, theirs.first)]
            by_op = [self._fixed_steps(train, ours.first.by_op), self._fixed_steps(other, theirs.first.by_op)]
            orders = [order for order in map(self._orders.final, (train, other)) if order]
            # Several views or crops of a sample are an axis of their own.
            rank = min(len(one.first.sample_shape) for one in (ours, theirs))
            shapes = [one.first.shape[-rank:] for one in (ours, theirs)]
            is_to_blame: Callable[[Scaling], bool]
            if _layouts_differ(ours, theirs, *shapes):
                what = f"{shape_text(shapes[0])} in train, but {shape_text(shapes[1])} in {split}"
                is_to_blame = _rearranges
            elif _scales_differ(ours, theirs, *by_op) or (
                _are_all_seen(ours, theirs, steps) and _scales_differ(ours, theirs, *steps)
            ):
                what, is_to_blame = f"{ours} in train, but {theirs} in {split}", _rescales
            elif len(orders) == 2 and orders[0][0] != orders[1][0]:
                bgr, rgb, step = ("train", split, orders[0][1]) if orders[0][0] else (split, "train", orders[1][1])
                message = (
                    f"The model's input is BGR in {bgr}, but RGB in {rgb}. {step.name} leaves it BGR. "
                    "Give both splits the same order of channels."
                )
                yield self.verdict(Evidence(other, step), "error", message)
                continue
            elif len(orders) < 2 and _one_reverses(steps if _are_loaded_alike(ours, theirs) else by_op):
                what, is_to_blame = f"in one order of channels in train, and in the reverse in {split}", _reverses
            elif scaling := scaled_apart(ours.columns, theirs.columns):
                message = (
                    f"The input's columns {scaling} in train, and again in {split}, so each split was scaled by its "
                    "own figures. One value then means different things in each. Fit the scaler on train alone."
                )
                yield self.verdict(Evidence(other), "error", message)
                continue
            else:
                yield from self._of_properties(train, other)
                continue
            step, why = _unshared([list(filter(is_to_blame, some)) for some in steps], ("train", split))
            if not why:
                step, why = _unshared([list(filter(is_to_blame, some)) for some in by_op], ("train", split))
            if not why and is_to_blame is _rescales and self._rescales_by_chance(train):
                continue
            message = f"The model's input is {what}. {why}Give both splits the same fixed steps."
            yield self.verdict(Evidence(other, step), "error", message)

    def _fixed_steps(self, loader: LoaderKey, version: FieldVersion) -> list[Scaling]:
        return [one for one in self._scalings.along(loader, version) if not one.step.is_by_chance]

    def _rescales_by_chance(self, loader: LoaderKey) -> bool:
        return any(one.loader == loader and one.step.is_by_chance and _rescales(one) for one in self._scalings)

    def _of_properties(self, train: LoaderKey, other: LoaderKey) -> Iterator[Verdict]:
        ours, theirs = self._properties[train], self._properties[other]
        found = [(one, "train", other[0]) for one in one_sided(ours, theirs)]
        found += [(one, other[0], "train") for one in one_sided(theirs, ours)]
        for about, has, lacks in sorted(found, key=lambda one: (one[0].sort == "opening", one[0].text))[:1]:
            # Each split may have a language's token or a task's prompt of its own.
            is_mutual = about.sort != "number" and any(
                one.sort == about.sort and side == lacks for one, side, _ in found
            )
            step = unshared_line(ours, theirs, about)
            subject = f"The field {about.field}" if about.field else "The input"
            why = "" if step is NO_STEP else f"{step.name} is where they differ. "
            message = (
                f"{subject} {about.text} in every sample of {has}, and in none of {lacks}. "
                f"{why}Prepare both splits in the same way."
            )
            yield self.verdict(Evidence(other, step), "info" if is_mutual else "warning", message)


def _one_reverses(steps: list[list[Scaling]]) -> bool:
    return len({sum(map(_reverses, some)) % 2 for some in steps}) > 1


def _are_loaded_alike(ours: _ModelInput, theirs: _ModelInput) -> bool:
    """Whether both splits start from arrays that the datasets hold, or from files that the same code reads."""
    one, other = (list(side.first.lineage())[-1] for side in (ours, theirs))
    texts = {root.step.line and root.step.line.text for root in (one, other)}
    return len(texts) == 1 or (one.field.type == other.field.type and not (one.files or other.files))


def _are_all_seen(ours: _ModelInput, theirs: _ModelInput, steps: list[list[Scaling]]) -> bool:
    """Whether each statement that rescales has a line, so that the lines of the two splits can be compared."""
    return _are_loaded_alike(ours, theirs) and all(one.affine or not _rescales(one) for some in steps for one in some)


def _steps_of(version: FieldVersion, end: SampleTrace) -> list[float]:
    """For each sample, the mean step along its smoothest axis. Without values, its spread stands in for that."""
    if version.numbers is None:
        inputs = (sample.model_input for sample in end.samples if sample.output)
        return [one.field.std for one in inputs if one and one.field.std and one.field.size >= _SHORTEST_SERIES]
    rows = (version.numbers if version.is_batch else version.numbers[None])[:_MOST_MEASURED].astype(np.float64)
    axes = [axis for axis in range(1, rows.ndim) if rows.shape[axis] >= _SHORTEST_SERIES]
    steps = [np.abs(np.diff(rows, axis=axis)).reshape(len(rows), -1).mean(axis=1) for axis in axes]
    return list(min(steps, key=np.mean)) if steps else []


def _layouts_differ(ours: _ModelInput, theirs: _ModelInput, one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Sizes may differ, as a crop's does; the order of the axes and the number of channels may not."""
    if len(one) >= 3:
        axes = [channel_axis(shape) for shape in (one, other)]
        if None not in axes and (axes[0] != axes[1] or one[axes[0] or 0] != other[axes[1] or 0]):
            return True
    ranks = [len(side.first.sample_shape) for side in (ours, theirs)]
    if ranks[0] != ranks[1] and min(ranks) < 3 and (ours.first.is_picture or theirs.first.is_picture):
        return True
    our_axes, their_axes = _fixed_axes(ours, one), _fixed_axes(theirs, other)
    is_swapped = bool({(1 - axis, size) for axis, size in our_axes} & their_axes)
    return len(one) == 2 and is_swapped and not our_axes & their_axes


def _fixed_axes(side: _ModelInput, shape: tuple[int, ...]) -> set[tuple[int, int]]:
    """The axes that have one size in all samples, each with that size."""
    shapes = [seen[-len(shape) :] for seen in side.shapes if len(seen) >= len(shape)]
    return {(axis, size) for axis, size in enumerate(shape) if all(seen[axis] == size for seen in shapes)}


def _rearranges(scaling: Scaling) -> bool:
    return scaling.changes_shape and scaling.whole.before.finite == scaling.whole.after.finite


def _rescales(scaling: Scaling) -> bool:
    line, before, after = scaling.affine, scaling.whole.before.std or 1, scaling.whole.after.std or 1
    if line is not None:
        return bool(np.abs(line.slope - 1).max() > NEGLIGIBLE or np.abs(line.shift).max() > NEGLIGIBLE * after)
    return _ratio(before, after) >= _RESCALING_RATIO


def _reverses(scaling: Scaling) -> bool:
    return scaling.reverses_channels


def _ratio(one: float, other: float) -> float:
    """The larger over the smaller, and infinite unless both have the same sign."""
    return max(one / other, other / one) if one * other > 0 else math.inf


def _chained_line(steps: list[Scaling]) -> tuple[float, float]:
    slope, shift = 1.0, 0.0
    for line in filter(None, (step.affine for step in steps)):
        slope, shift = slope * float(line.slope.mean()), shift * float(line.slope.mean()) + float(line.shift.mean())
    return slope, shift


def _scales_differ(
    ours: _ModelInput, theirs: _ModelInput, our_steps: list[Scaling], their_steps: list[Scaling]
) -> bool:
    one, other = ours.total, theirs.total
    are_whole = not (ours.first.is_float or theirs.first.is_float or ours.first.is_picture)
    if are_whole or not (one.finite and other.finite and one.std and other.std):
        return False
    spread = max(one.std, other.std)
    ratio, gap = _ratio(one.std, other.std), abs(one.mean - other.mean) / spread
    (slope, shift), (their_slope, their_shift) = _chained_line(our_steps), _chained_line(their_steps)
    steps_differ = _ratio(slope, their_slope) >= _SMALL_RATIO or abs(shift - their_shift) > _SMALL_GAP * spread
    roots = [list(side.first.by_op.lineage())[-1] for side in (ours, theirs)]
    are_traced = {(root.step.stage, root.field.dtype) for root in roots} == {("load_sample", roots[0].field.dtype)}
    if steps_differ and are_traced and (ratio > _SMALL_RATIO or gap > _SMALL_GAP):
        return True
    if _is_one_drifting_series(ours, theirs):
        return False
    lows = [total.min or 0 for total in (one, other)]
    ranges = [(total.max or 0) - (total.min or 0) for total in (one, other)]
    is_centred = any(low < -_CENTRED * width for low, width in zip(lows, ranges, strict=True))
    is_recentred = is_centred and max(lows) >= 0 and gap > _RECENTRED_GAP
    return is_recentred or gap > _LARGE_GAP or (ratio > _LARGE_RATIO and _ratio(*ranges) > _LARGE_RANGE_RATIO)


def _is_one_drifting_series(ours: _ModelInput, theirs: _ModelInput) -> bool:
    """Whether the samples are windows of a series whose level wanders, and whose steps are alike in both splits."""
    if not (ours.steps and theirs.steps):
        return False
    our_step, their_step = float(np.mean(ours.steps)), float(np.mean(theirs.steps))
    return our_step < _SMOOTH * ours.total.std and _ratio(our_step, their_step) < _SAME_STEPS


def _unshared(candidates: list[list[Scaling]], splits: tuple[str, str]) -> tuple[Maker, str]:
    """The first step that only one split has, and a sentence about it."""

    def form(scaling: Scaling) -> object:
        if scaling.step.is_statement:
            line = scaling.affine
            return tuple(f"{one + 0:.2g}" for one in np.ravel(line).round(4)) if line else scaling.step.line
        op = scaling.step.op
        return op and (op.name, repr({name: item for name, item in op.settings.items() if name not in CHANCES}))

    for side in (0, 1):
        theirs = Counter(map(form, candidates[1 - side]))
        for scaling in candidates[side]:
            theirs[form(scaling)] -= 1
            if theirs[form(scaling)] < 0:
                has_twin = any(one.step.op and one.step.name == scaling.step.name for one in candidates[1 - side])
                how = "differs between them" if has_twin else f"does this in {splits[side]} only"
                return scaling.step, f"{scaling.step.name} {how}. "
    return NO_STEP, ""
