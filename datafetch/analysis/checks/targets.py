"""Batches with nothing to learn from, or mostly padding, or turned inside out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.base import NEEDS_STATS, NEEDS_VALUES, Check, Key, Study, called
from datafetch.analysis.checks.relations import is_picture
from datafetch.analysis.findings import Finding
from datafetch.analysis.items import Item, Step
from datafetch.analysis.trips import METADATA, Journey, Trip, model_input, name
from datafetch.records.log import STATS
from datafetch.values.summary import Field
from datafetch.values.walk import MAX_ITEMS, Path

_LABELS = re.compile(r"label|target|^y$|seg|(?<!attention_)mask", re.IGNORECASE)
_SIZES = re.compile(r"size|shape|dim|hw|resolution|spacing|meta|offset|span|pad|coord", re.IGNORECASE)
# Masked language modelling leaves many short samples with no label, but not this many.
_NEARLY_ALL, _MANY = 0.8, 0.3
# Padding to the longest of a batch commonly wastes up to half.
_MOSTLY_PADDING = 0.6


def _ignore_index(path: Path, item: Item) -> float | None:
    """The index that a field is full of, if it is one that losses ignore."""
    field = item.field
    if field.min is None or field.min != field.max:
        return None
    is_label = bool(_LABELS.search(name(path))) or path == (1,)
    return (
        field.min
        if field.min == -100 or (is_label and (field.min == -1 or (field.min == 255 and is_picture(item))))
        else None
    )


class NoLabels(Check):
    codes = ("no-labels",)
    depth, needs = STATS, NEEDS_STATS

    def see(self, trip: Trip) -> None:
        self.ran = True
        if trip.split not in ("train", "val"):
            return
        for end in trip.ends:
            for sample in end.concerns:
                self._tallies.judged(sample)
            for path, item in end.final.items():
                if item.field.min in (-100, -1) or item.field.max == 255:
                    self._judge(end, path, item)

    def _judge(self, end: Journey, path: Path, item: Item) -> None:
        pool = next((one.parent for one in item.lineage() if one.parent and one.parent.members), None)
        for row, sample in enumerate(one for one in end.concerns if one.output):
            mine = item if end.sample is not None else pool.members[row] if pool and row < len(pool.members) else None
            index = _ignore_index(path, mine) if mine else None
            if mine and index is not None and (item.field.min == index or item.field.max == index):
                first = next(one for one in list(mine.lineage())[::-1] if one.field.min == one.field.max == index)
                self._tallies.hit(sample, first.step, (path, index, mine.field.size), path)
            elif end.sample is None and _row_is_ignored(item, row):
                first = next(one for one in list(item.lineage())[::-1] if one.is_batch and _row_is_ignored(one, row))
                self._tallies.hit(sample, first.step, (path, -100, item.field.size), path)

    def conclude(self) -> Iterator[Finding]:
        by_field = defaultdict(list)
        for tally in self._tallies:
            by_field[tally.key, tally.evidence[0]].append(tally)
        for tallies in by_field.values():
            tally, share = max(tallies, key=lambda one: one.hits), sum(map(self._tallies.share, tallies))
            path, index, size = tally.evidence
            # A lone -1 may be a class, or mark the unlabelled part of a semi-supervised set.
            is_grave = share >= (0.98 if index == -1 and size == 1 else _NEARLY_ALL)
            if is_grave or (share >= _MANY and index == -100):
                message = (
                    f"{tally.step.name} leaves {called(path)} with nothing but the ignore index {index:g} in "
                    f"{self._tallies.which(tally)}. The loss learns nothing from them. Check truncation and masking."
                )
                yield tally.finding("no-labels", "error" if is_grave else "info", message)


def _row_is_ignored(item: Item, row: int) -> bool:
    if item.field.min != -100 or item.field.max == -100:
        return item.field.min == -100
    return item.numbers is not None and row < len(item.numbers) and bool((item.numbers[row] == -100).all())


class Padding(Check):
    codes = ("padding",)
    depth, needs = STATS, NEEDS_VALUES

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._shares: dict[Key, list[float]] = defaultdict(list)

    def see(self, trip: Trip) -> None:
        self.ran |= trip.depth > STATS or any(log.values for log in trip.logs)
        main = model_input(trip.batch.final) if trip.batch and trip.batch.output else None
        if trip.batch is None or main is None:
            return
        attention = next(
            (
                item
                for path, item in trip.batch.final.items()
                if "attention" in name(path) and item.shape == main[1].shape[:2]
            ),
            None,
        )
        shares = [_masked_share(attention) if attention else None, _run_share(main[1]), _grown_share(main[1])]
        share = next((one for one in shares if one), None if shares == [None] * 3 else 0.0)
        if share is not None:
            self._shares[trip.key].append(share)
            widths = [one for one in main[1].lineage() if one.shape[one.is_batch :] == main[1].shape[1:]]
            # The longest sample of a batch already has its width, but was not padded to it.
            step = widths[0].step if (shares[2] or 0) > 0 else widths[-1].step
            self._tallies.hit(trip.batch, step, main[1].shape)

    def conclude(self) -> Iterator[Finding]:
        for key, shares in self._shares.items():
            if (share := float(np.median(shares))) >= _MOSTLY_PADDING:
                tally = max((one for one in self._tallies if one.key == key), key=lambda one: one.hits)
                message = (
                    f"{tally.step.name} pads batches of shape {tally.evidence} until {share:.0%} of them is padding, "
                    f"in {len(shares):,} batches looked at. Pad to the longest of each batch, and group similar "
                    "lengths."
                )
                yield tally.finding("padding", "warning", message)


def _masked_share(attention: Item) -> float | None:
    field = attention.field
    return 1 - field.mean if field.mean is not None and (field.min, field.max) in ((0, 1), (1, 1)) else None


def _grown_share(batch: Item) -> float | None:
    """What collation added to samples of unequal sizes."""
    first = [one for one in batch.lineage() if one.is_batch][-1]
    members = first.parent.members if first.parent else ()
    if not members or len(first.shape) != len(members[0].shape) + 1 or first.shape[0] != len(members):
        return None
    grew = all(one <= other for member in members for one, other in zip(member.shape, first.shape[1:], strict=False))
    return 1 - sum(member.field.size for member in members) / first.field.size if grew else None


def _run_share(batch: Item) -> float | None:
    """Runs of one value at the ends of sequences, where that value is rare inside them."""
    if batch.numbers is None or batch.numbers.ndim not in (2, 3):
        return None
    numbers, best = batch.numbers, 0.0
    for axis, direction in ((axis, direction) for axis in range(1, numbers.ndim) for direction in (-1, 1)):
        rows = np.moveaxis(numbers, axis, 1).reshape(len(numbers), numbers.shape[axis], -1)[:, ::direction]
        values, counts = np.unique(rows[:, 0, 0], return_counts=True)
        blank = (rows == values[counts.argmax()]).all(axis=2)
        run = np.logical_and.accumulate(blank, axis=1)
        body = ~run
        if rows.shape[1] >= 16 and body.sum() >= 3 * len(rows) and blank[body].mean() < 0.1:
            best = max(best, float(run.mean()))
    return best


class TransposedList(Check):
    codes = ("transposed-list",)
    most_samples = 256

    def see(self, trip: Trip) -> None:
        self.ran = True
        done = [journey.output.summary for journey in trip.samples if journey.output and journey.output.summary]
        end = trip.batch.output if trip.batch else None
        if not done or trip.batch is None or end is None or end.summary is None:
            return
        shapes = [
            set(field.shape)
            for entry in trip.samples[0].entries
            if entry.summary
            for field in entry.summary.fields
            if field.shape
        ]
        for field in done[0].fields:
            if field.type in ("list", "tuple") and field.dtype and field.shape and not _is_a_size(field, shapes):
                firsts = [one for summary in done for one in summary.fields if one.path == field.path]
                if _is_transposed(firsts, end.summary.fields):
                    self._tallies.hit(trip.batch, Step("collate", None), (field, len(done)), field.path)

    def conclude(self) -> Iterator[Finding]:
        tallies = list(self._tallies)
        for tally in {tally.key: tally for tally in reversed(tallies)}.values():
            field, size = tally.evidence
            others = sum(one.key == tally.key for one in tallies) - 1
            advice = (
                "Give a collate_fn that keeps it." if field.dtype == "str" else "Return a tensor or an array instead."
            )
            message = (
                f"Default collation turns {called(field.path)}, a list of {field.shape[0]}, inside out: the batch "
                "holds "
                f"{field.shape[0]} items of length {size}, not {size} of length {field.shape[0]}. "
                f"{f'So it does with {others} more. ' if others else ''}{advice}"
            )
            yield tally.finding("transposed-list", "warning", message)


def _is_a_size(field: Field, shapes: list[set[int]]) -> bool:
    """`[height, width]` comes out as a list of heights and one of widths, which is what people expect."""
    length = (field.shape or (0,))[0]
    if _SIZES.search(name(field.path)) or METADATA.search(name(field.path)):
        return True
    if field.dtype == "str" or len(field.shape or ()) > 1:
        return length < 2 or not field.path
    is_a_record = not field.path and length <= 4
    is_label = bool(_LABELS.search(name(field.path)))
    return (
        is_a_record
        or length <= 2 - is_label
        or (length == 3 and any({field.min, field.max} <= shape for shape in shapes))
    )


def _is_transposed(samples: list[Field], batch: tuple[Field, ...]) -> bool:
    path, length = samples[0].path, (samples[0].shape or (0,))[0]
    below = [field for field in batch if field.path[: len(path)] == path and len(field.path) > len(path)]
    items = {field.path[len(path)] for field in below if isinstance(field.path[len(path)], int)}
    if any(field.shape != samples[0].shape for field in samples) or not items:
        return False
    if len(items) != length and not (len(items) < length and any(field.type == "..." for field in batch)):
        return False
    if min(length, MAX_ITEMS) != min(len(samples), MAX_ITEMS):
        return True
    # As many items as samples: they may be the samples themselves, kept as a list.
    return below[0].type != samples[0].type and any(
        (mine.min, mine.max, mine.mean) != (theirs.min, theirs.max, theirs.mean)
        for mine, theirs in zip(samples, below, strict=False)
    )
