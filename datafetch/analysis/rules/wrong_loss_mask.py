"""The loss covers the padding or a prompt that was meant to be left out, or misses the answer.

Why it matters: The model spends its training on predicting padding or prompts, or never sees a part of what it is to
learn. The loss looks good, since padding is easy to predict.

How it is detected: Labels count where the ids are padding. If they are the pad token there, that is a fault only beside
-100 or for a transformers model, since a loss may have it as its `ignore_index`. Or the samples mask their prompts, and
the batch no longer does. Or the mask ends inside one of the sample's own texts, ends too early by the length of the
left padding, or covers the end of each row and not its start. Or a causal model's labels are another text than its ids,
or are padded on the other side. Or the labels of a masked language model are the mask token. Or the placeholders of an
image or a sound are trained. A batch that has a further mask for the loss to use is passed over.

When it can be wrong: The training step masks the labels again before the loss. Pass `model=`, and a module of yours
that computes its own loss makes padded labels `info`.

Fix: Set the labels to -100 by the attention mask. Measure the prompt in tokens, without an end token, and from the end
of any left padding. Use a collator that keeps the samples' labels, such as `DataCollatorForSeq2Seq`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from datafetch.analysis.checks.token_rule import Tally, TokenRule
from datafetch.analysis.signals.text.alignment import placeholders_in
from datafetch.analysis.signals.text.prompt_masks import mask_splits_a_text, meant_to_be_trained
from datafetch.analysis.signals.text.sequences import Sequences, Task, count_token
from datafetch.analysis.signals.text.token_history import step_of_labels
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import has_word
from datafetch.values.fields.tokens import IGNORED, key_of

# For each kind of fault: the share of the rows that must show it, the severity, and what the step does.
_FAULTS = {
    "other text": (
        0.9,
        "warning",
        "makes {labels} another text than {detail}, in {samples}. A causal model scores each position against its "
        "own row. Join the prompt and the answer in the ids, and mask the prompt in a copy of them.",
    ),
    "misplaced": (
        0.5,
        "warning",
        "puts {labels} at other positions than the tokens that they copy, in {samples}. Pad both on the same side.",
    ),
    "padding": (
        0.5,
        "warning",
        "lets the padding count in {labels}{detail}, in {samples}. Set it to -100 by the mask.",
    ),
    "maybe padding": (
        0.5,
        "info",
        "leaves the padding in {labels}{detail}, in {samples}. That is right only if the loss ignores it.",
    ),
    "overwritten": (
        0.5,
        "warning",
        "trains on the prompt that the samples had masked in {detail}, in {samples}. Use a collator that keeps "
        "their labels.",
    ),
    "dropped mask": (
        0.5,
        "info",
        "trains on the tokens that {detail} leaves out, in {samples}. That is right only if the loss is meant to "
        "cover the prompt.",
    ),
    "left padding": (
        0.8,
        "warning",
        "counts the prompt in {labels} from the start of the row and not of the text, so the left padding moves a "
        "part of the prompt into the loss, in {samples}. Add the padding to the prompt's length.",
    ),
    "split text": (
        0.3,
        "warning",
        "ends the masked part of {labels} inside the sample's text {detail}, in {samples}. The loss misses a part of "
        "the answer, or covers a part of the prompt. Count the prompt in the tokens that the row really has.",
    ),
    "inverted": (
        0.8,
        "warning",
        "trains on the start of {labels} and ignores the rest, in {samples}. If the answer comes last, the mask is "
        "the wrong way round.",
    ),
    "placeholders": (
        0.5,
        "warning",
        "trains on the placeholder {detail} in {labels}, in {samples}. It only stands for an image or a sound, and "
        "drowns the text in the loss. Set it to -100.",
    ),
    "mask token": (
        0.5,
        "warning",
        "leaves the mask token in {labels}, in {samples}. Copy the labels before the ids are masked.",
    ),
}
# Fewer rows than this do not show that a mask follows a pattern.
_FEWEST_ROWS = 4
# A template puts one of a few tokens before the answer. A mask that mostly ends after the same one is meant to.
_MARKED = 0.8
# A mask that ignores no more than this at the end of a row leaves out only what closes it.
_CLOSING_TOKENS = 3
_NO_LOSS_MASKS = ("attention", "attn", "type", "segment", "special")


class WrongLossMask(TokenRule):
    code, splits = "wrong-loss-mask", ("train", "val")
    explains = ("masked-end",)

    def begin(self) -> None:
        super().begin()
        self._before: dict[Tally, Counter[int]] = defaultdict(Counter)  # the tokens after which the masks end

    def judge(self, sequences: Sequences) -> None:
        if not sequences.scored.any():
            return
        masks = _other_masks(sequences)
        if any((mask != sequences.real).any() for mask in masks):
            return
        if not masks:
            self._judge_padding(sequences)
        if sequences.task is Task.CAUSAL:
            is_placeholder = np.isin(sequences.ids, tokens := placeholders_in(sequences, self.context.run.model))
            name = sequences.vocabulary.name_of(tokens[0]) if tokens else ""
            hits = (is_placeholder & sequences.trained).sum(axis=1) > 1
            self._count(sequences, "placeholders", is_placeholder.sum(axis=1) > 0, hits, name)
        if sequences.task is Task.CAUSAL and not sequences.is_packed:
            self._judge_intent(sequences)
            self._judge_prompts(sequences)
        elif sequences.task is Task.DECODER:
            self._judge_other_text(sequences)
        elif sequences.task is Task.OTHER:
            is_masked = sequences.ids == sequences.vocabulary.mask
            copied = np.any(is_masked & (sequences.labels == sequences.ids) & sequences.scored, axis=1)
            self._count(sequences, "mask token", is_masked.sum(axis=1) > 0, copied)
            self._count(sequences, "misplaced", sequences.scored.sum(axis=1) > 0, sequences.copied_elsewhere())

    def _judge_other_text(self, labels: Sequences) -> None:
        """Labels that are a text of their own need a model with an encoder, whose tokenizer closes each text."""
        model, found = self.context.run.model, self.context.sequences_of(labels.trace.batch)
        for ids in (one for one in found if one.trace is labels.trace and one.ids.shape == labels.ids.shape):
            vocabulary = ids.vocabulary
            if key_of(ids.fields.ids) == "input_ids" and self.is_for_transformers(labels):
                is_closed = any(row.ids[-1] in vocabulary.special for row in ids.rows)
                is_causal = model.objective == "causal" if model else vocabulary.is_transformers and not is_closed
                rows = np.ones(len(labels.ids), bool)
                self._count(labels, "other text", rows, rows & is_causal, ids.name)

    def _count(self, sequences: Sequences, kind: str, judged: np.ndarray, hits: np.ndarray, detail: str = "") -> None:
        self.tally(sequences, kind).judged += int(judged.sum())
        for row in np.flatnonzero(judged & hits).tolist():
            self._hit(sequences, kind, row, detail)

    def _hit(self, sequences: Sequences, kind: str, row: int, detail: str = "") -> None:
        self.hit(sequences, kind, row, partial(step_of_labels, sequences, row), (sequences.labels_name, detail))

    def _judge_padding(self, sequences: Sequences) -> None:
        # One label after the text may be its end token, and one before it that of a shift.
        padding, labels = ~sequences.real, sequences.labels
        judged, hits = padding.sum(axis=1) > 1, (padding & sequences.scored).sum(axis=1) > 1
        fills = np.unique(labels[padding & sequences.scored]) if labels is not None else np.array([])
        detail = f" as {sequences.vocabulary.name_of(int(fills[0]))}" if len(fills) == 1 else ""
        kind = self._kind_of_padding(sequences, fills) if hits.any() else None
        for one in ("padding", "maybe padding"):
            self._count(sequences, one, judged, hits & (one == kind), detail)

    def _kind_of_padding(self, sequences: Sequences, fills: np.ndarray) -> str | None:
        labels, vocabulary, model = sequences.labels, sequences.vocabulary, self.context.run.model
        if sequences.attention is None and sequences.pad not in (vocabulary.pad, *vocabulary.ends):
            # The padding is a guess, which only labels that copy the ids bear out.
            is_borne_out = sequences.task is Task.CAUSAL and self.is_for_transformers(sequences)
            return "maybe padding" if is_borne_out else None
        if labels is None or sequences.loss_mask is not None or labels.min() == IGNORED:
            return "padding"
        is_tagging = sequences.task is Task.OTHER and fills.tolist() != [sequences.pad]
        is_tagging |= sequences.task is Task.OTHER and not (labels == sequences.ids)[sequences.real].mean() > 0.5
        if self.is_for_transformers(sequences):
            # A tagger with a CRF takes any label under the mask.
            return "maybe padding" if is_tagging and model is None else "padding"
        is_foreign = vocabulary.pad is not None and fills.tolist() != [vocabulary.pad] and not is_tagging
        return "maybe padding" if is_foreign or (model is not None and model.is_transformers) else None

    def _judge_intent(self, sequences: Sequences) -> None:
        """Compare the batch with what its samples' own labels or masks had asked for."""
        for row in sequences.rows if sequences.trace.sample is None else ():
            if meant := meant_to_be_trained(sequences, row):
                name, most, is_labels = meant
                kind = "overwritten" if is_labels else "dropped mask"
                self.tally(sequences, kind).judged += 1
                if row.trained.sum() > most + 1:
                    self._hit(sequences, kind, row.number, name)

    def _judge_prompts(self, sequences: Sequences) -> None:
        inverted, shifted, split = (self.tally(sequences, kind) for kind in ("inverted", "left padding", "split text"))
        has_prompts = any(row.trained.argmax() > 1 for row in sequences.rows)
        for row in (row for row in sequences.rows if row.trained.any()):
            trained = np.flatnonzero(row.trained)
            first, last = int(trained[0]), int(trained[-1])
            inverted.judged += 1
            is_start_only = first <= 1 and last - first + 1 == len(trained)
            if is_start_only and len(np.unique(row.ids[last + 1 :])) > _CLOSING_TOKENS:
                self._hit(sequences, "inverted", row.number)
            if not has_prompts:
                continue
            if first > 1:
                count_token(self._before[split], int(row.ids[first - 1]))
            if first > 1 and not row.left:
                # A row without padding shows what stands before the answer.
                count_token(self._before[shifted], int(row.ids[first - 1]))
            elif first > 1 and self._before[shifted]:
                marker = self._before[shifted].most_common(1)[0][0]
                shifted.judged += 1
                if row.ids[first - 1] != marker and row.ids[first + row.left - 1 :][:1].tolist() == [marker]:
                    self._hit(sequences, "left padding", row.number)
            if (text := mask_splits_a_text(sequences, row)) is not None:
                split.judged += 1
                if text:
                    self._hit(sequences, "split text", row.number, repr(text))

    def conclude(self) -> Iterator[Verdict]:
        said = set()
        for kind, (least, severity, fault) in _FAULTS.items():
            for tally in self.found(kind):
                evidence = tally.evidence
                is_enough = tally.share >= least and (evidence.hits >= _FEWEST_ROWS or tally.share == 1)
                if not is_enough or (evidence.loader, severity) in said or self._follows_a_marker(kind, tally):
                    continue
                said.add((evidence.loader, severity))
                labels, detail = evidence.detail
                message = f"{evidence.step.name} {fault.format(labels=labels, detail=detail, samples=SAMPLES)}"
                yield self.verdict(evidence, severity, message)

    def _follows_a_marker(self, kind: str, tally: Tally) -> bool:
        before = self._before[tally]
        if kind == "left padding":
            return tally.evidence.hits < _FEWEST_ROWS
        return kind == "split text" and max(before.values(), default=0) >= _MARKED * before.total()


def _other_masks(sequences: Sequences) -> list[np.ndarray]:
    """Where each further field that may mask the loss is on. Such a field is off, or else on, at all the padding."""
    fields, padding, found = sequences.fields, ~sequences.real, []
    for path, version in sequences.trace.final.items():
        is_taken = path in (fields.ids, fields.labels, fields.loss_mask) or has_word(key_of(path), _NO_LOSS_MASKS)
        is_alike = version.shape == sequences.version().shape and version.field.min == 0 and version.field.max == 1
        if is_alike and not is_taken and fields.loss_mask is None and (rows := version.rows) is not None:
            found += [mask for mask in (rows > 0, rows == 0) if not mask[padding].any()][:1]
    return found
