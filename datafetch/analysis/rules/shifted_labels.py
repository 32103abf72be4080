"""Labels are shifted for a model that shifts them itself, or stand at the wrong offset from their tokens.

Why it matters: The model learns to predict the token after the next one, or one that it can already see. The loss
falls all the same, and the generated text is broken.

How it is detected: The labels equal the ids at some offset, in most rows. One token ahead is right for a plain loss. It
is an error if `model=` is a transformers model that shifts, and a warning if there is no model and the keys are that
library's `input_ids` and `labels`. Two ahead, one behind, and a decoder that is fed its own labels are warnings.

When it can be wrong: The keys are `input_ids` and `labels`, but your own loss takes the labels as they are. Pass
`model=` to settle it.

Fix: Give a transformers model a copy of `input_ids` as its labels. Shift only for a loss of your own, and only once.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from datafetch.analysis.checks.token_rule import TokenRule
from datafetch.analysis.signals.text.sequences import Sequences, Task
from datafetch.analysis.signals.text.token_history import step_of_labels
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import has_word
from datafetch.values.fields.tokens import key_of

# Over half of the rows must be shifted. A batch with fewer than 8 labels is skipped, as those can agree by chance.
_LEAST_SHARE, _FEWEST_LABELS = 0.5, 8
_FAULTS = {
    "twice": "one token ahead of {ids} in {samples}. {who} shifts labels itself, so it learns to predict the token "
    "after the next. Give it a copy of the ids.",
    "two ahead": "two tokens ahead of {ids} in {samples}, so the model learns to skip a token. Shift once at most.",
    "behind": "one token behind {ids} in {samples}, so the model learns to repeat its input. Shift the other way.",
    "fed": "equal to {ids} in {samples}, so the decoder is fed the very token that it is to predict. Shift its input "
    "to the right, or leave that to the model.",
}


class ShiftedLabels(TokenRule):
    code, splits = "shifted-labels", ("train", "val", "test")

    def judge(self, sequences: Sequences) -> None:
        if sequences.labels is None or sequences.task is Task.DECODER or sequences.scored.sum() < _FEWEST_LABELS:
            return
        kind = self._fault_of(sequences)
        for one in _FAULTS:
            self.tally(sequences, one).judged += len(sequences.rows)
        for row in sequences.rows if kind else ():
            blame = partial(step_of_labels, sequences, row.number)
            self.hit(sequences, kind, row.number, blame, (sequences.labels_name, sequences.name))

    def _fault_of(self, sequences: Sequences) -> str | None:
        model, is_decoder = self.context.run.model, has_word(key_of(sequences.fields.ids), {"decoder"})
        if sequences.shift in (2, -1):
            # Rows of a series may well be forecast two steps ahead.
            is_text = sequences.vocabulary.name or self.is_for_transformers(sequences)
            return {2: "two ahead", -1: "behind"}[sequences.shift] if is_text else None
        if not self.is_for_transformers(sequences):
            return None
        if is_decoder:
            return "fed" if sequences.shift == 0 else None
        return "twice" if sequences.shift == 1 and (model is None or model.shifts_labels) else None

    def conclude(self) -> Iterator[Verdict]:
        model = self.context.run.model
        for kind, fault in _FAULTS.items():
            for evidence in (tally.evidence for tally in self.found(kind) if tally.share > _LEAST_SHARE):
                labels, ids = evidence.detail
                who = model.name if model else "A transformers model, which takes these keys,"
                message = f"{evidence.step.name} puts {labels} {fault.format(ids=ids, samples=SAMPLES, who=who)}"
                if kind == "twice" and not model:
                    message += " If your own loss takes them as they are, pass model= to settle it."
                is_sure = kind == "twice" and model is not None and not model.is_wrapped
                yield self.verdict(evidence, "error" if is_sure else "warning", message)
