"""Boxes are inverted, empty, outside their image, or in another format than they are said to be.

Why it matters: A detector raises on the first such box, perhaps hours into a run, or learns to look in the wrong place.

How it is detected: Each sample's boxes are read as corners, as a corner and a size, and as a centre and a size, in
pixels and relative to the image. Their format is the one that `BoundingBoxes`, the key or albumentations' `bbox_params`
states. Pixels under `boxes` beside `labels` must be corners, as torchvision's detectors take them. Otherwise it is the
one that fits most samples. Rows of padding are left out. Corners that a step takes for sizes are found even if the
result is clipped to the image.

When it can be wrong: Boxes pass the edge on purpose, or a model of your own takes another format under `boxes`. Boxes
that are sound in two formats are not told apart.

Fix: Convert once, to the format that the next step takes. After a crop, clip the boxes and drop the empty ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, KeptValue, Maker
from datafetch.analysis.signals.images import boxes as formats
from datafetch.analysis.signals.images.boxes import (
    CORNER_AND_SIZE,
    CORNERS,
    BoxFormat,
    FormatVotes,
    Size,
    box_rows,
    is_filler,
)
from datafetch.analysis.signals.images.detections import Boxes, boxes_of, image_of, may_hold_boxes, size_of
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind

# A format that fits this share of the samples is the one that the boxes are really in.
_NEARLY_ALL = 0.95
# A stated format is wrong if another one fits more samples: at least 10% of all, and at least 3.
_CLEARLY_BETTER, _FEWEST_MISFITS = 0.1, 3
# An array whose name does not say "boxes" is judged only if one format fits 80% of at least 8 samples.
_MOSTLY, _FEWEST_UNNAMED = 0.8, 8
_MOST_FIELDS = 32
_WHAT = {
    formats.INVERTED: "ends before it begins",
    formats.EMPTY: "is empty or smaller than a pixel",
    formats.OUTSIDE: "lies outside its image",
}
_REMEDY = {
    formats.INVERTED: "Keep the smaller coordinate first, also after a flip.",
    formats.EMPTY: "Drop such boxes with their labels, and give an image without objects an array of 0×4.",
    formats.OUTSIDE: "Scale boxes by the size of the image as it is decoded, and clip them to it.",
}


@dataclass
class _BoxField:
    """One field of boxes in one loader."""

    loader: LoaderKey
    name: str
    is_named: bool
    stated: tuple[str, str] | None  # an order, and who says so
    is_for_torchvision: bool
    assembled_by: Maker  # the step that put the numbers in their order
    votes: FormatVotes = field(default_factory=FormatVotes)
    loaded: FormatVotes = field(default_factory=FormatVotes)  # of the boxes before the first op
    flaws: dict[tuple[BoxFormat, str], Evidence] = field(default_factory=dict)
    fillers: Evidence | None = None
    lengths: set[int] = field(default_factory=set)  # two are enough to show that it is not padded
    is_for_scoring: bool = False  # whether it may be meant for the image as it was loaded
    is_converted_later: bool = False


class BadBoxes(ValuesRule):
    code, topic = "bad-boxes", Topic.TARGETS

    def begin(self) -> None:
        self._fields: dict[tuple[LoaderKey, str], _BoxField] = {}
        self._added_up: dict[object, tuple[Evidence, FormatVotes]] = {}  # steps that add a corner to a size
        self._canvases: dict[LoaderKey, Evidence] = {}

    def see(self, batch: BatchTrace) -> None:
        for sample in batch.samples if batch.has_values else ():
            image = image_of(sample) if any(may_hold_boxes(one.shape) for one in sample.fields) else None
            size = image and size_of(image)
            for boxes in boxes_of(sample) if size else ():
                if image and size and (known := self._field(sample, boxes)):
                    self._see_boxes(known, sample, boxes, image, size)

    def _field(self, sample: SampleTrace, boxes: Boxes) -> _BoxField | None:
        key = (sample.batch.loader, boxes.name)
        if key not in self._fields and len(self._fields) < _MOST_FIELDS:
            by_type, by_key = formats.stated_order(boxes.version.leaf), formats.named_order(boxes.name)
            stated = (by_type, "its BoundingBoxes") if by_type else (by_key, "its key") if by_key else None
            keys = {path[-1] for path in sample.final if path}
            is_for_torchvision = boxes.name.split(".")[-1] == "boxes" and "labels" in keys and boxes.rows.shape[1] == 4
            step = _assembling_step(sample, boxes.version)
            self._fields[key] = _BoxField(*key, boxes.is_named, stated, is_for_torchvision, step)
        return self._fields.get(key)

    def _see_boxes(self, known: _BoxField, sample: SampleTrace, boxes: Boxes, image: FieldVersion, size: Size) -> None:
        loader, filler = sample.batch.loader, is_filler(boxes.rows)
        if len(known.lengths) < 2:
            known.lengths.add(len(boxes.rows))
        if filler.any():
            known.fillers = known.fillers or Evidence(loader, _assembling_step(sample, boxes.version))
            known.fillers.add([sample])
        rows = boxes.rows[~filler]
        if not len(rows):
            return
        for form, flaw in known.votes.add(rows, size).items():
            if flaw and (form, flaw[0]) not in known.flaws:
                step = _first_flawed(boxes.version, form, flaw[0], size)
                known.flaws[form, flaw[0]] = Evidence(loader, step, (_row_text(rows[flaw[1]]), size))
            if flaw:
                known.flaws[form, flaw[0]].add([sample])
        canvas = getattr(boxes.version.leaf, "canvas_size", None)
        if (
            canvas is not None
            and tuple(canvas) != size[::-1]
            and (canvas := _final_canvas(sample, boxes))
            and canvas != size[::-1]
        ):
            evidence = Evidence(loader, boxes.version.step, (canvas, size[::-1]))
            self._canvases.setdefault(loader, evidence).add([sample])
        self._see_history(known, sample, boxes, image, size)

    def _see_history(
        self, known: _BoxField, sample: SampleTrace, boxes: Boxes, image: FieldVersion, size: Size
    ) -> None:
        """Look at what the boxes were before the ops, and at what collation makes of them."""
        sizes = [one for version in image.history() if version.is_picture and (one := size_of(version))] or [size]
        if sizes[0] != size and (sample.batch.split != "train" or sample.of_kind(Kind.DETAIL)):
            known.is_for_scoring = True
        if known.votes.samples <= _FEWEST_MISFITS:
            known.is_converted_later |= not _is_handed_on(sample, boxes.version)
        earlier = [
            (one, box_rows(one.numbers)) for one in sample.made if _has_plain_boxes(one) and one.numbers is not None
        ]
        loaded = [rows for one, rows in earlier if one in sample.at("load_sample").values() and len(rows)]
        if len(loaded) == 1:
            known.loaded.add(loaded[0], sizes[0])
        for at, (version, after) in enumerate(earlier):
            before = next((rows for _, rows in earlier[:at] if _adds_up_to(rows, after, sizes[0])), None)
            if before is not None:
                key = (sample.batch.loader, version.step.key)
                evidence, votes = self._added_up.setdefault(key, (Evidence(key[0], version.step), FormatVotes()))
                evidence.add([sample])
                votes.add(before, sizes[0])
                break

    def conclude(self) -> Iterator[Verdict]:
        explained = set()
        for evidence, votes in self._added_up.values():
            if _fits_better(votes, CORNERS, CORNER_AND_SIZE) and votes.share(CORNERS) >= _NEARLY_ALL:
                explained.add(evidence.loader)
                message = (
                    f"{evidence.step.name} takes boxes for x, y, width, height and converts them to corners, but they "
                    f"are corners already, in {SAMPLES}. They come out too large. Leave this conversion out."
                )
                yield self.verdict(evidence, "error", message, 0)
        for (loader, _), known in self._fields.items():
            if loader not in explained and known.votes.samples:
                verdicts = list(self._judge(known))
                explained |= {loader} if verdicts else set()
                yield from verdicts
        for loader, evidence in self._canvases.items():
            if loader not in explained:
                message = (
                    f"The boxes' canvas_size is {evidence.detail[0]}, but their image is {evidence.detail[1]}, in "
                    f"{SAMPLES}. Ops flip, scale and clip boxes by it. Give the image's height, then its width."
                )
                yield self.verdict(evidence, "error", message)

    def _judge(self, known: _BoxField) -> Iterator[Verdict]:
        votes, best = known.votes, known.votes.best()
        if known.stated and known.stated[0] not in {form.order for form in votes.fits}:
            return  # rotated boxes
        if not known.is_named and (votes.share(best) < _MOSTLY or votes.samples < _FEWEST_UNNAMED):
            return
        declared = [formats.NAMED_FORMATS.get(name) for name in self.context.fact(known.loader, "box_formats", ())]
        form, sayer = best, ""
        if known.stated:
            form, sayer = votes.of_order(known.stated[0]), known.stated[1]
            form = form._replace(is_relative=False) if sayer != "its key" else form
        elif len(declared) == 1 and declared[0] and known.loaded.samples and _is_other(known.loaded, declared[0]):
            yield self._other_format(known, known.loaded, declared[0], "bbox_params")
            return
        elif known.is_for_torchvision and not best.is_relative and not known.is_converted_later:
            form, sayer = CORNERS, "torchvision's boxes and labels"
        if sayer and _is_other(votes, form):
            is_intended = not known.stated and best in declared
            yield self._other_format(known, votes, form, sayer, "info" if is_intended else "error")
            return
        is_padded = len(known.lengths) == 1 and known.lengths != {1}
        if known.fillers and sayer and not is_padded:
            message = f"A box in {known.name} is all 0 or -1 in {SAMPLES}. {_REMEDY[formats.EMPTY]}"
            yield self.verdict(known.fillers, "warning", message)
        flaws = [(flaw, evidence) for (one, flaw), evidence in known.flaws.items() if one == form]
        if flaws:
            yield self._flawed(known, form, flaws, is_sure=bool(sayer))

    def _flawed(
        self, known: _BoxField, form: BoxFormat, flaws: list[tuple[str, Evidence]], *, is_sure: bool
    ) -> Verdict:
        flaw, commonest = max(flaws, key=lambda pair: pair[1].hits)
        evidence = Evidence.joined([commonest, *(one for _, one in flaws if one is not commonest)])
        row, (width, height) = commonest.detail
        message = (
            f"A box in {known.name}, read as {form}, {' or '.join(_WHAT[one] for one, _ in flaws)} in {SAMPLES}. "
            f"One is {row}, in an image {width} wide and {height} high. {_REMEDY[flaw]}"
        )
        if known.is_for_scoring and flaw == formats.OUTSIDE:
            message += " That is right if they are only for scoring, at the size that the image was loaded in."
            return self.verdict(evidence, "info", message)
        return self.verdict(evidence, "error" if is_sure and flaw != formats.OUTSIDE else "warning", message)

    def _other_format(
        self, known: _BoxField, votes: FormatVotes, form: BoxFormat, sayer: str, severity: str = "error"
    ) -> Verdict:
        best = votes.best()
        message = (
            f"The boxes in {known.name} are {best}, but by {sayer} they should be {form}. Read that way, "
            f"{votes.samples - votes.fits[form]:,} of {votes.samples:,} samples have a box that is inverted, empty or "
            f"outside its image. Convert them to {form}"
        )
        message += f", unless the model takes {best}." if severity == "info" else "."
        return self.verdict(Evidence(known.loader, known.assembled_by), severity, message, 0)


def _fits_better(votes: FormatVotes, one: BoxFormat, other: BoxFormat) -> bool:
    lead = votes.fits[one] - votes.fits[other]
    return lead >= max(_FEWEST_MISFITS, _CLEARLY_BETTER * votes.samples)


def _is_other(votes: FormatVotes, form: BoxFormat) -> bool:
    """Whether the boxes are clearly in another format than this."""
    best = votes.best()
    return form in votes.fits and votes.share(best) >= _NEARLY_ALL and _fits_better(votes, best, form)


def _is_handed_on(sample: SampleTrace, boxes: FieldVersion) -> bool:
    """Whether the batch has a sample's boxes as they were: in a list, or joined with the other samples'."""
    batch, own = sample.batch.collated, boxes.field
    if batch is None or any(one.fingerprint == own.fingerprint for one in batch.fields):
        return True
    joined = (one.numbers for one in batch.final.values() if one.shape[-1:] == boxes.shape[-1:])
    first = box_rows(boxes.numbers)[:1] if boxes.numbers is not None else ()
    return any((box_rows(rows) == row).all(axis=1).any() for rows in joined if rows is not None for row in first)


def _has_plain_boxes(version: FieldVersion) -> bool:
    return may_hold_boxes(version.shape) and version.shape[-1] == 4


def _adds_up_to(before: np.ndarray, after: np.ndarray, size: Size) -> bool:
    """Whether `after` is `before` with its first two columns added to its last two, and perhaps clipped."""
    if before.shape != after.shape or not len(before) or np.abs(before[:, :2] - after[:, :2]).max() > 1:
        return False
    ends = before[:, :2].astype(np.float64) + before[:, 2:]
    gaps = np.minimum(np.abs(ends - after[:, 2:]), np.abs(np.minimum(ends, size) - after[:, 2:]))
    return bool(gaps.max() <= 1 < np.abs(before[:, 2:].astype(np.float64) - after[:, 2:]).max())


def _first_flawed(final: FieldVersion, form: BoxFormat, flaw: str, size: Size) -> Maker:
    """The step since which the boxes have had a flaw."""
    step = final.step
    for version in final.history()[-2::-1]:
        if version.numbers is None or version.shape[-1:] != final.shape[-1:]:
            break
        rows = box_rows(version.numbers)
        if not len(rows) or (form.flaw(rows, size) or (None,))[0] != flaw:
            break
        step = version.step
    return step


def _assembling_step(sample: SampleTrace, final: FieldVersion) -> Maker:
    """The last statement before the `return` that gave the boxes' numbers, or else the step that made them."""
    own = final.field
    for entry in reversed(sample.statements):
        if entry.summary and entry.statement and not entry.statement.result:
            fields = entry.summary.fields
            if len(fields) == 1 and (fields[0].size, fields[0].min, fields[0].max) == (own.size, own.min, own.max):
                return Maker.of(entry)
    return final.step


def _row_text(row: np.ndarray) -> str:
    return f"({', '.join(f'{number:.4g}' for number in row.tolist())})"


def _final_canvas(sample: SampleTrace, boxes: Boxes) -> tuple[int, ...]:
    """A crop from the top left corner changes the canvas and no number, so the boxes' version may have the old one."""
    log, output = sample.logged[-1]
    value = KeptValue(log.values[output.slot]) if output.slot in log.values else None
    leaves = (value.leaf(path) for path, version in sample.final.items() if value and version is boxes.version)
    return tuple(getattr(next(leaves, None), "canvas_size", ()))
