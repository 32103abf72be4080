"""Labels or mask ids start at 1, go below 0, stray from the rest, or exceed the model's outputs.

Why it matters: Cross-entropy takes ids from 0 to one less than the number of classes. Any other ends the run with a
device-side assert that names no sample, or is skipped without a word.

How it is detected: The whole numbers in class labels, detection labels and masks are counted as the model gets them.
They are set against the model's outputs and the dataset's list of classes, where those are known. Otherwise the finding
is classes from 1 up, a -1 that is as common as a class or that a subtraction made, a rare id far beyond the rest, or a
mask of 0 and 255. -100 is an ignore index, and so are -1 and 255 in a mask. Detection labels may start at 1. Floats and
token labels are not judged.

When it can be wrong: The whole numbers are a quantity to regress, such as a rating, or the training step shifts them.

Fix: Map the classes to 0, 1, 2 and so on, and all that is to be skipped to the loss's `ignore_index`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from datafetch.analysis.checks.evidence import Evidence
from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.class_ids import BOX_LABELS, LABELS, MASK_IDS, class_ids, id_fields
from datafetch.analysis.signals.images.masks import VOID
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.tokens import IGNORED
from datafetch.values.walk import Path

# Limits on memory: the distinct ids in a field of classes, the samples named for each id, and the fields followed.
_MOST_IDS, _MOST_NAMED, _MOST_FIELDS = 32_768, 16, 32
# An id is common if 3 samples have it, and rare if at most 5% do. Telling them apart takes at least 24 samples.
_COMMON, _RARE, _FEWEST_SAMPLES = 3, 0.05, 24
# Up to 3 ids count as strays if the gap below them is at least 4, and at least as large as the highest other id.
_LEAST_GAP, _MOST_STRAYS = 4, 3
# A -1 is a class if its count is within this factor of the median class's.
_LIKE_A_CLASS = 1.25
_IDS_IN_A_MESSAGE = 6


@dataclass
class _Ids:
    """The ids in one field of one loader."""

    sort: str
    name: str
    dtype: str
    step: Maker
    samples: int = 0
    counts: Counter[int] = field(default_factory=Counter)  # in how many samples each is
    examples: dict[int, list[tuple[object, str | None]]] = field(default_factory=dict)
    extremes: Counter[tuple[int, int]] = field(default_factory=Counter)  # samples, by their lowest and highest id
    shift: Maker | None = None  # a step that took 1 from every label

    def add(self, ids: list[int], sample: SampleTrace, version: FieldVersion) -> None:
        self.samples += 1
        counted = [one for one in ids if one not in (IGNORED, -1, VOID)] or ids
        if counted and len(self.extremes) <= _MOST_IDS:
            self.extremes[min(counted), max(counted)] += 1
        for one in ids if len(self.counts) <= _MOST_IDS else ():
            self.counts[one] += 1
            if self.counts[one] <= _MOST_NAMED:
                source = version.files[0] if version.files else sample.shown_source
                self.examples.setdefault(one, []).append((sample.index, source))

    def samples_with(self, ids: list[int]) -> int:
        """How many samples hold any of these ids, which are the lowest or the highest. A mask may hold several."""
        wanted = set(ids)
        at_the_ends = sum(count for ends, count in self.extremes.items() if not wanted.isdisjoint(ends))
        return max([at_the_ends, *(self.counts[one] for one in ids)])


class LabelRange(StatisticsRule):
    code, topic = "label-range", Topic.TARGETS

    def begin(self) -> None:
        self._fields: dict[tuple[LoaderKey, str], _Ids] = {}
        self._labels: dict[
            tuple[LoaderKey, Path | None], _Ids
        ] = {}  # those that reach the batch as the samples have them

    def see(self, batch: BatchTrace) -> None:
        by_name: dict[tuple[str, str], list[tuple[SampleTrace, FieldVersion]]] = {}
        for sample in batch.finished if batch.split != "predict" else ():
            for sort, version, name in id_fields(sample):
                by_name.setdefault((sort, name), []).append((sample, version))
        for (sort, name), pairs in by_name.items():
            for sample, version, ids in class_ids(batch, pairs):
                key = (batch.loader, name)
                if key not in self._fields and len(self._fields) < _MOST_FIELDS:
                    self._fields[key] = _Ids(sort, name, version.field.dtype or version.field.type, version.step)
                if known := self._fields.get(key):
                    known.add(ids, sample, version)
                    if sort == LABELS and not version.is_batch:
                        self._labels[batch.loader, sample.reading.class_label] = known
                    if -1 in ids and known.counts[-1] == 1:
                        known.shift = _shift_in(version)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        """Count every class label. The ids of masks and boxes are seen in detail where their range stands out."""
        log, reading = batch.logs[0], self.context.readings.get(batch.loader)
        known = self._labels.get((batch.loader, reading.class_label if reading else None))
        for column in screen.of(reading.class_label) if known and reading and len(known.counts) <= _MOST_IDS else ():
            if known and column.lows and not column.is_float and math.prod(column.shape) == 1:
                known.samples += len(column.rows)
                for label, count in Counter(map(int, column.lows)).items():
                    if len(examples := known.examples.setdefault(label, [])) < _MOST_NAMED:
                        rows = (row for row, one in zip(column.rows, column.lows, strict=True) if one == label)
                        examples += [(log.indices[row], log.source_of(row)) for row in rows][:_MOST_NAMED]
                    known.counts[label] += count
                    known.extremes[label, label] += count

    def conclude(self) -> Iterator[Verdict]:
        for (loader, name), known in self._fields.items():
            everywhere = sum((one.counts for key, one in self._fields.items() if key[1] == name), Counter[int]())
            if len(everywhere) <= _MOST_IDS and (found := next(self._faults(loader, known, everywhere), None)):
                severity, ids, message = found
                examples = (example for one in ids for example in known.examples.get(one, ()))
                evidence = Evidence.naming(loader, examples, known.shift or known.step)
                evidence.unnamed = max(0, known.samples_with(ids) - len(evidence.samples))
                yield self.verdict(evidence, severity, message, known.samples)

    def _faults(self, loader: LoaderKey, known: _Ids, everywhere: Counter[int]) -> Iterator[tuple[str, list[int], str]]:
        """The severity, the ids at fault and the message of each fault, the surest first."""
        ignored = {IGNORED, -1, VOID} if known.sort != LABELS else {IGNORED}
        what = f"The {known.sort}{f' in {known.name}' if known.name[:1].isalpha() else ''}"
        if known.sort == MASK_IDS and set(everywhere) == {0, VOID} and known.counts[VOID]:
            message = f"{what} are 0 and 255, where a loss takes 0 and 1. Divide the mask by 255, or compare it with 0"
            is_final = known.dtype != "uint8"
            yield "warning" if is_final else "info", [], message + ("." if is_final else ", unless the model does.")
        if "float" in known.dtype:
            return
        ids = sorted(set(everywhere) - ignored)
        if VOID in ids and VOID - 1 not in ids:
            ids.remove(VOID)
        own = [one for one in ids if known.counts[one]]
        model = self.context.run.model
        if not own or (model and model.outputs == 1):
            return
        outputs = model.outputs if model and known.sort != BOX_LABELS and not model.objective else None
        if model and outputs and (beyond := [one for one in own if one >= outputs]):
            message = (
                f"{what} reach {own[-1]}, but {model.name} has {outputs:,} outputs, for 0 to {outputs - 1:,}. That is "
                f"so in {SAMPLES}. {'Subtract 1 from them' if ids[0] == 1 and ids[-1] == outputs else 'Renumber them'}"
            )
            sure = model.outputs_are_sure
            yield (
                "error" if sure else "info",
                beyond,
                message + ("." if sure else ", if that layer is the last to run."),
            )
        maps = self.context.fact(loader, "class_maps", [])
        declared = set(maps[0].values()) if len(maps) == 1 else set()
        if known.sort == LABELS and ids[0] < 0 and known.counts[ids[0]] and len(own) > 1:
            yield _below_zero(what, known, ids, len(declared))
        fits = bool(model and outputs and model.outputs_are_sure)
        if strays := [one for one in _strays(known, ids, everywhere, declared) if not (fits and one >= 0)]:
            rest = [one for one in ids if one not in strays]
            listed = " or ".join(map(str, strays[:_IDS_IN_A_MESSAGE]))
            message = (
                f"{what} run from {rest[0]} to {rest[-1]}, but {listed} turns up in {SAMPLES}. Correct it, or "
                "map it to the loss's ignore_index."
            )
            yield "warning", strays, message
        is_whole = ids == list(range(1, len(ids) + 1)) and len(ids) > 1 and _is_complete(everywhere, ids)
        has_room = fits or (0 in declared and len(declared) > len(ids))
        if (
            is_whole
            and known.sort != BOX_LABELS
            and not has_room
            and not (known.sort == MASK_IDS and everywhere.keys() & ignored)
        ):
            message = (
                f"{what} run from 1 to {ids[-1]}, and none is 0. A loss over {ids[-1]} classes takes 0 to {ids[-1] - 1}"
                f", and fails on {SAMPLES}. Subtract 1, unless they are a quantity to regress."
            )
            yield "warning", [ids[-1]], message


def _is_complete(counts: Counter[int], ids: list[int]) -> bool:
    """Whether all ids are so common that 0 is not missing by chance, as it is from counts or from a few batches."""
    sizes = [counts[one] for one in ids]
    return min(sizes) >= _COMMON and median(sizes) >= 2 * _COMMON


def _below_zero(what: str, known: _Ids, ids: list[int], classes: int) -> tuple[str, list[int], str]:
    negative = [one for one in ids if one < 0]
    start = f"{what} go below 0, to {ids[0]}, in {SAMPLES}. "
    if ids == [-1, 1]:
        return "info", negative, f"{start}-1 and +1 suit a margin loss, but cross-entropy and BCE take 0 and 1."
    usual = median(known.counts[one] for one in ids)
    is_dense = ids == list(range(-1, len(ids) - 1))
    is_as_common = usual >= _COMMON and 1 / _LIKE_A_CLASS <= known.counts[-1] / usual <= _LIKE_A_CLASS
    if is_dense and (known.shift or classes == len(ids) or (is_as_common and classes != len(ids) - 1)):
        return "warning", negative, f"{start}-1 seems to be one of {len(ids)} classes. Number them from 0."
    if (
        negative == [-1]
        and known.samples >= _FEWEST_SAMPLES
        and known.counts[-1] <= min(_RARE * known.samples, usual / 2)
    ):
        return "warning", negative, f"{start}A failed lookup gives that. Correct it, or set the loss's ignore_index."
    return "info", negative, f"{start}That is sound if it is the loss's ignore_index, or a quantity to regress."


def _strays(known: _Ids, ids: list[int], counts: Counter[int], declared: set[int]) -> list[int]:
    """The few rare ids that lie outside a set of common ones."""
    rare = [one for one in ids if counts[one] <= max(1, _RARE * known.samples)]
    rest = ids
    for size in range(1, min(_MOST_STRAYS, len(ids) - 1) + 1):
        # A mask's list of classes may leave out the background, and so may a detector's.
        is_undeclared = declared and ids[-size - 1] <= max(declared) + (known.sort != LABELS) < ids[-size]
        is_far = ids[-size] - ids[-size - 1] >= max(_LEAST_GAP, ids[-size - 1])
        if (is_far or is_undeclared) and set(ids[-size:]) <= set(rare):
            rest = ids[:-size]
    if known.sort != LABELS:
        rest = [one for one in rest if one >= 0 or one not in rare]
    are_classes = len(rest) > 1 and min(counts[one] for one in rest) >= _COMMON and known.samples >= _FEWEST_SAMPLES
    return [one for one in ids if one not in rest and known.counts[one]] if are_classes else []


def _shift_in(final: FieldVersion) -> Maker | None:
    """The step that made a -1 by taking 1 from all labels."""
    for version in final.history():
        before, after = (version.parent or version).field, version.field
        if (before.min, after.min) == (0, -1) and before.size == after.size > 1 and before.max == (after.max or 0) + 1:
            return version.step
    return None
