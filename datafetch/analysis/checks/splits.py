"""Splits that are prepared differently, share samples, or number their classes differently."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from datafetch.analysis.checks.base import NEEDS_SPLITS, NOWHERE, Check, Key, Study, Tally, between, times
from datafetch.analysis.checks.classes import label_of
from datafetch.analysis.checks.relations import channel_axis, is_picture
from datafetch.analysis.checks.scalings import Scaling, Scalings
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item, Step
from datafetch.analysis.trips import Trip, model_input
from datafetch.records.identity import UNKNOWN
from datafetch.records.log import STATS
from datafetch.records.totals import FieldTotal


def _pairs(keys: Any) -> Iterator[tuple[Key, Key]]:
    return product([key for key in keys if key[0] == "train"][:1], [key for key in keys if key[0] in ("val", "test")])


@dataclass
class _Input:
    first: Item
    total: FieldTotal = field(default_factory=FieldTotal)
    shapes: set[tuple[int, ...]] = field(default_factory=set)


class SplitMismatch(Check):
    codes = ("split-mismatch",)
    depth, needs, most_samples = STATS, f"{NEEDS_SPLITS}, with statistics", 512

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._scalings = Scalings()
        self._inputs: dict[Key, _Input] = {}

    def see(self, trip: Trip) -> None:
        for journey in trip.journeys:
            self._scalings.see(journey)
        for end in trip.ends:
            if found := model_input(end.final):
                known = self._inputs.setdefault(trip.key, _Input(found[1]))
                known.total.add(found[1].field)
                known.shapes.add(found[1].shape[found[1].is_batch :])

    def conclude(self) -> Iterator[Finding]:
        for train, other in _pairs(self._inputs):
            self.ran = True
            ours, theirs = self._inputs[train], self._inputs[other]
            steps = [self._scalings.along(key, one.first) for key, one in ((train, ours), (other, theirs))]
            # Several views or crops of a sample are an axis of their own.
            rank = min(len(one.first.shape) - one.first.is_batch for one in (ours, theirs))
            shapes = [one.first.shape[-rank:] for one in (ours, theirs)]
            if _layouts_differ(ours, theirs, *shapes):
                what = f"{times(shapes[0])} in train, but {times(shapes[1])} in {other[0]}"
                candidates = [
                    [
                        one
                        for one in some
                        if one.before.shapes != one.after.shapes and one.before.finite == one.after.finite
                    ]
                    for some in steps
                ]
            elif _scales_differ(ours, theirs, *steps):
                what = f"{_scale(ours)} in train, but {_scale(theirs)} in {other[0]}"
                candidates = [[one for one in some if _rescales(one)] for some in steps]
            elif len({sum(map(_reverses, some)) % 2 for some in steps}) > 1:
                what = f"in one order of channels in train, and in the reverse in {other[0]}"
                candidates = [list(filter(_reverses, some)) for some in steps]
            else:
                continue
            step, why = _unshared(candidates, (train[0], other[0]))
            message = f"The model's input is {what}. {why}Give both splits the same fixed steps."
            yield Tally(other, step).finding("split-mismatch", "error", message)


def _scale(one: _Input) -> str:
    total = one.total
    return f"{one.first.field.dtype} {between(total.min, total.max)} (mean {total.mean:.3g}, std {total.std:.3g})"


def _layouts_differ(ours: _Input, theirs: _Input, one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Sizes may differ, as a crop's does; the order of the axes and the number of channels may not."""
    if len(one) >= 3:
        axes = [channel_axis(shape) for shape in (one, other)]
        if None not in axes and (axes[0] != axes[1] or one[axes[0] or 0] != other[axes[1] or 0]):
            return True
    ranks = [len(side.first.shape) - side.first.is_batch for side in (ours, theirs)]
    if ranks[0] != ranks[1] and min(ranks) < 3 and is_picture(ours.first) | is_picture(theirs.first):
        return True
    fixed = [
        {
            (axis, size)
            for axis, size in enumerate(shape)
            if all(seen[-len(shape) :][axis] == size for seen in side.shapes if len(seen) >= len(shape))
        }
        for shape, side in ((one, ours), (other, theirs))
    ]
    return len(one) == 2 and not fixed[0] & fixed[1] and bool({(1 - axis, size) for axis, size in fixed[0]} & fixed[1])


def _rescales(scaling: Scaling) -> bool:
    line = scaling.affine
    if line is not None:
        return bool(np.abs(line.slope - 1).max() > 0.05 or np.abs(line.shift).max() > 0.05 * (scaling.after.std or 1))
    return not 0.5 < (scaling.after.std or 1) / (scaling.before.std or 1) < 2


def _reverses(scaling: Scaling) -> bool:
    return scaling.reversals >= max(2, 0.8 * len(scaling.fits))


def _line(steps: list[Scaling]) -> tuple[float, float]:
    slope, shift = 1.0, 0.0
    for line in filter(None, (step.affine for step in steps)):
        slope, shift = slope * float(line.slope.mean()), shift * float(line.slope.mean()) + float(line.shift.mean())
    return slope, shift


def _scales_differ(ours: _Input, theirs: _Input, our_steps: list[Scaling], their_steps: list[Scaling]) -> bool:
    one, other = ours.total, theirs.total
    are_ids = not (ours.first.is_float or theirs.first.is_float or is_picture(ours.first))
    if are_ids or not (one.finite and other.finite and one.std and other.std):
        return False
    ratio, gap = max(one.std / other.std, other.std / one.std), abs(one.mean - other.mean) / max(one.std, other.std)
    (slope, shift), (their_slope, their_shift) = _line(our_steps), _line(their_steps)
    # Where the steps are known to differ, a small difference in the data confirms it.
    steps_differ = not 0.8 < slope / their_slope < 1.25 or abs(shift - their_shift) > 0.3 * max(one.std, other.std)
    roots = [list(side.first.lineage())[-1] for side in (ours, theirs)]
    are_traced = {(root.step.stage, root.field.dtype) for root in roots} == {("load_sample", roots[0].field.dtype)}
    if steps_differ and are_traced and (ratio > 1.25 or gap > 0.3):
        return True
    spans = [(total.max or 0) - (total.min or 0) for total in (one, other)]
    signed = [(total.min or 0) < -0.25 * span for total, span in zip((one, other), spans, strict=True)]
    unsigned = [(total.min or 0) >= 0 for total in (one, other)]
    is_recentred = gap > 0.5 and ((signed[0] and unsigned[1]) or (signed[1] and unsigned[0]))
    return is_recentred or gap > 4 or (ratio > 4 and max(spans) > 3 * min(spans))


def _unshared(candidates: list[list[Scaling]], splits: tuple[str, str]) -> tuple[Step, str]:
    def form(scaling: Scaling) -> object:
        return scaling.step.op and (scaling.step.op.name, repr(scaling.step.op.settings))

    for side in (0, 1):
        theirs = Counter(map(form, candidates[1 - side]))
        for scaling in candidates[side]:
            theirs[form(scaling)] -= 1
            if theirs[form(scaling)] < 0:
                has_twin = any(one.step.op and one.step.name == scaling.step.name for one in candidates[1 - side])
                how = "differs between them" if has_twin else f"does this in {splits[side]} only"
                return scaling.step, f"{scaling.step.name} {how}. "
    return NOWHERE, ""


def _known(parts: list[np.ndarray]) -> np.ndarray:
    rows = np.unique(np.concatenate(parts), axis=0)
    return np.asarray(rows[rows[:, 1] != UNKNOWN])


class SplitLeak(Check):
    codes = ("split-leak",)
    needs, most_samples = NEEDS_SPLITS, None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._sources: dict[Key, dict[Any, str]] = defaultdict(dict)

    def see(self, trip: Trip) -> None:
        if not self.study.fact(trip.key, "stream"):
            self._sources[trip.key].update(
                (one.index, one.source) for one in trip.samples if one.source and type(one.index) is int
            )

    def conclude(self) -> Iterator[Finding]:
        columns: dict[Key, dict[object, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        first_epoch: dict[Key, int] = {}
        for (split, loader, epoch, rank, worker), (indices, contents) in self.study.ledger.items():
            if first_epoch.setdefault((split, loader), epoch) == epoch:
                reader = rank, worker if self.study.fact((split, loader), "stream") else None
                columns[split, loader][reader].append(
                    np.stack([np.array(indices).view(np.uint64), np.array(contents)], axis=1)
                )
        # Each reader's own samples: workers and ranks that repeat each other are another fault.
        own = {key: [_known(rows) for rows in parts.values()] for key, parts in columns.items()}
        samples = {key: np.unique(np.concatenate(parts), axis=0) for key, parts in own.items()}
        for train, other in product(
            [key for key in samples if key[0] == "train"], [key for key in samples if key[0] in ("val", "test")]
        ):
            self.ran = True
            ours, theirs = samples[train], samples[other]
            leaked = theirs[np.isin(theirs[:, 1], ours[:, 1]), 0].view(np.int64).tolist()
            # Data with few distinct rows has twins across splits about as often as within one.
            by_chance = 1 - sum(len(np.unique(part[:, 1])) for part in own[train]) / max(1, sum(map(len, own[train])))
            if len(leaked) <= 4 * by_chance * len(theirs) + 2 * (by_chance > 0):
                leaked = []
            tally = Tally(other, NOWHERE)
            for index in {*leaked, *self._same_files(train, other)}:
                tally.name(index, self._sources[other].get(index))
            if tally.samples:
                message = (
                    f"The {other[0]} split shares samples with train, in {tally.which(self.study.sizes[other])}. "
                    "Its scores will be too good. Split once, with a fixed seed, and remove duplicates first."
                )
                yield tally.finding("split-leak", "error", message)

    def _same_files(self, train: Key, other: Key) -> list[int]:
        """Files tell even where the dataset itself augments. A file that many samples share is an archive."""
        ours, theirs = (Counter(self._sources[key].values()) for key in (train, other))
        return [
            index
            for index, file in self._sources[other].items()
            if os.path.isabs(file) and ours[file] == theirs[file] == 1
        ]


class ClassMap(Check):
    codes = ("class-map",)
    needs, most_samples = f"{NEEDS_SPLITS}, with class names", None

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._numbers: dict[Key, dict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))
        self._keys: dict[Key, None] = {}

    def see(self, trip: Trip) -> None:
        self._keys[trip.key] = None
        numbers = self._numbers[trip.key]
        for journey in trip.samples if len(numbers) < 50_000 else ():
            if (label := label_of(journey.output)) and isinstance(label.value, int):
                loaded = label_of(next((entry for entry in journey.entries if entry.op is None), None))
                if loaded and isinstance(loaded.value, str):
                    numbers[loaded.value].add(label.value)
                elif journey.source:
                    numbers[os.path.basename(os.path.dirname(journey.source))].add(label.value)

    def _maps(self, key: Key) -> list[dict[str, Any]]:
        """What the labels really were, where samples or folders name the classes; or else what the dataset declares."""
        numbers = self._numbers[key]
        if len(numbers) > 1 and all(len(labels) == 1 for labels in numbers.values()):
            return [{named: min(labels) for named, labels in numbers.items()}]
        declared: list[dict[str, Any]] = self.study.fact(key, "class_maps", [])
        return declared

    def conclude(self) -> Iterator[Finding]:
        for train, other in _pairs(self._keys):
            for ours, theirs in product(self._maps(train), self._maps(other)):
                self.ran = True
                moved = [label for label in ours if theirs.get(label, ours[label]) != ours[label]]
                if moved:
                    lacking = [repr(label) for label in ours.keys() ^ theirs.keys()]
                    message = (
                        f"{len(moved):,} of {len(theirs):,} classes have other numbers in {other[0]}: {moved[0]!r} is "
                        f"{ours[moved[0]]} in train, but {theirs[moved[0]]} here. "
                        f"{f'Only one of the splits has {min(lacking)}. ' if lacking else ''}Use train's class "
                        "map for both."
                    )
                    yield Tally(other, NOWHERE).finding("class-map", "error", message)
                    break
