"""Samples have nothing to learn from, because all their labels are the ignore index.

Why it matters: They cost time and teach nothing, and a batch of only such samples makes a mean loss NaN.

How it is detected: A field holds only -100, a label only -1, or a mask only 255. That is an error in 80% of the
training or validation samples. It is a warning in a stretch of 256 samples, such as one source among several, and with
-100 it is `info` from 30%. For the labels of a causal model, it is a warning from 5%, and `info` below. A loss mask of
only zeros is a warning from 5% if a statement gave an empty array for it, and else `info` from 30%.

When it can be wrong: The ignore index is another number, and the fault is missed. Or a part of the data is unlabelled
on purpose; a lone -1 counts only if 98% of the samples have it.

Fix: Check that truncation leaves the answer in, and that the masking or remapping of labels keeps some.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from datafetch.analysis.checks.evidence import EvidenceTable
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.checks.wording import field_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.text.sequences import Task
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import Kind, has_word, is_planar
from datafetch.values.fields.tokens import key_of
from datafetch.values.walk import Path

# Masked language modelling leaves many short samples with no label, but not nearly all.
_NEARLY_ALL, _MANY = 0.8, 0.3
# A causal model's sample has no label only if its answer is lost, which a few very long prompts may bring about.
_SOME_ANSWERS = 0.05
# A lone -1 may be a class, or mark the unlabelled part of a semi-supervised set, so practically all must have it.
_ALL = 0.98
# A warning needs 256 unlabelled samples almost in a row, as fewer can be chance.
_STRETCH = 256
_OF_THE_LOSS = ("loss", "target", "label", "y", "completion", "assistant", "response", "answer", "future")


class NoLabels(StatisticsRule):
    code, topic, applies_to = "no-labels", Topic.TARGETS, (Has.LABEL | Has.MASK,)
    stretch = _STRETCH
    explains = ("truncation", "masked-end")

    def begin(self) -> None:
        self._causal: set[tuple[LoaderKey, Path]] = set()  # the labels of rows that each hold one whole sample
        self._blank = EvidenceTable(self.context)  # loss masks that are all zeros

    def see(self, batch: BatchTrace) -> None:
        for one in self.context.sequences_of(batch):
            is_one_sample_a_row = one.task is Task.CAUSAL and not one.is_packed and not one.real.all()
            if is_one_sample_a_row and one.scored.sum() > 2 * len(one.ids):
                self._causal.add((batch.loader, one.target))
        for sample in batch.finished if batch.split in ("train", "val") else ():
            self._judge_loss_masks(sample)
        for end in batch.ends if batch.split in ("train", "val") else ():
            suspects = [field.path for field in end.fields if field.min in (-100, -1) or field.max == 255]
            for row, sample in enumerate(sample for sample in end.samples if sample.output):
                self.evidence.judged(sample)
                for path in suspects:
                    self._judge(end, path, sample, row)

    def _judge_loss_masks(self, sample: SampleTrace) -> None:
        for field in sample.fields:
            is_blank = field.min == field.max == 0 and field.size > 1 and not is_planar(field.shape or ())
            if is_blank and has_word(key := key_of(field.path), ("mask", "weight")) and has_word(key, _OF_THE_LOSS):
                # An array of no numbers shows that the mask was left blank by a slip, and not for want of a label.
                empty = next(
                    (one for one in sample.statements if any(part.dtype and not part.size for part in one.fields)), None
                )
                step = Maker.of(empty) if empty else sample.final[field.path].step
                self._blank.hit(sample, step, (field.path, bool(empty)), field.path)

    def _judge(self, end: SampleTrace, path: Path, sample: SampleTrace, row: int) -> None:
        final = end.final[path]
        pool = final.history()[0].parent if end.sample is None else None
        mine = final if end.sample is not None else pool.members[row] if pool and row < len(pool.members) else None
        index = _ignore_index(mine, sample) if mine else None
        if mine and index is not None and index in (final.field.min, final.field.max):
            first = next(one for one in mine.history() if one.field.min == one.field.max == index)
            self.evidence.hit(sample, first.step, (path, index, mine.field.size), kind=path, about=first)
        elif end.sample is None and _row_is_ignored(final, row):
            first = next(one for one in final.history() if _row_is_ignored(one, row))
            self.evidence.hit(sample, first.step, (path, -100, final.field.size), kind=path)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self._blank.worst_of_each_loader():
            (path, is_a_slip), share = evidence.detail, evidence.hits / self.context.size_of(evidence.loader)
            if share >= (_SOME_ANSWERS if is_a_slip else _MANY):
                what = "gives an empty array, and" if is_a_slip else "leaves"
                what += f" {field_name(path)} {'is ' * is_a_slip}all zeros"
                message = f"{evidence.step.name} {what} in {SAMPLES}. The loss learns nothing from them."
                yield self.verdict(evidence, "warning" if is_a_slip else "info", message)
        by_field = defaultdict(list)
        for evidence in self.evidence:
            by_field[evidence.loader, evidence.detail[0]].append(evidence)
        for at_steps in by_field.values():
            evidence = max(at_steps, key=lambda one: one.hits)
            path, index, size = evidence.detail
            share, is_lone = sum(map(self.evidence.share, at_steps)), index == -1 and size == 1
            if share >= (_ALL if is_lone else _NEARLY_ALL):
                severity = "error"
            elif not is_lone and evidence.hits >= _STRETCH and self.evidence.peak_share(evidence) >= _ALL:
                severity = "warning"
            elif (evidence.loader, path) in self._causal:
                severity = "warning" if share >= _SOME_ANSWERS else "info"
            elif share >= _MANY and index == -100:
                severity = "info"
            else:
                continue
            message = (
                f"{evidence.step.name} leaves {field_name(path)} with nothing but the ignore index {index:g} in "
                f"{SAMPLES}. The loss learns nothing from them. Check truncation and masking."
            )
            yield self.verdict(evidence, severity, message)


def _ignore_index(version: FieldVersion, sample: SampleTrace) -> float | None:
    """The index that a field of a sample is full of, if it is one that losses ignore."""
    index = version.field.min
    if index != version.field.max or index not in (-100, -1, 255):
        return None
    is_target = version in sample.of_kind(Kind.LABEL, Kind.MASK).values()
    return index if index == -100 or (is_target and (index == -1 or version.is_picture)) else None


def _row_is_ignored(batch: FieldVersion, row: int) -> bool:
    if batch.field.min != -100 or batch.field.max == -100:
        return batch.field.min == -100
    numbers = batch.numbers
    return numbers is not None and row < len(numbers) and bool((numbers[row] == -100).all())
