"""The end token is never trained.

Why it matters: The model never learns to stop, and generates until it reaches the length limit.

How it is detected: Trained text is followed by an end token that the loss ignores, in most rows that have one. The
usual cause is a pad token that equals the end token, and labels that are masked by that id. With no tokenizer, the end
token is one that is attended to and has the padding's id. If the rows have no end token at all, the finding is `info`,
or a warning where shifted rows use neither the start nor the end token of your own vocabulary. That is not said of the
transcript of a sound or an image unless the model or a start token shows a decoder, as CTC needs no end token.

When it can be wrong: Generation stops by another rule, such as a fixed length or a stop string.

Fix: Mask the labels by the attention mask and not by the pad id, or give the tokenizer a pad token of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from datafetch.analysis.checks.token_rule import TokenRule
from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import earlier_rows, step_of_ids, step_of_labels
from datafetch.records.verdicts import SAMPLES, Verdict

_LEAST_SHARE = 0.5
# A template may put a line break and a further end token after the one that closes a turn.
_CLOSING_TOKENS = 3


class MaskedEnd(TokenRule):
    code, splits = "masked-end", ("train",)

    def judge(self, sequences: Sequences) -> None:
        if sequences.task not in (Task.CAUSAL, Task.DECODER):
            return
        vocabulary = sequences.vocabulary
        ends = vocabulary.ends or ((sequences.pad,) if sequences.attention is not None and sequences.pad else ())
        for row in (row for row in sequences.rows if ends and row.trained.any()):
            is_end = np.isin(row.ids, ends)
            masked, absent = self.tally(sequences, "masked"), self.tally(sequences, "absent")
            absent.judged += 1
            if _trains_an_end(sequences, row, is_end, ends):
                masked.judged += 1
            elif (token := _masked_end(sequences, row, is_end, ends)) is not None:
                masked.judged += 1
                detail = vocabulary.name_of(token), sequences.labels_name, token in (sequences.pad, vocabulary.pad)
                self.hit(sequences, "masked", row.number, partial(step_of_labels, sequences, row.number), detail)
            elif vocabulary.ends and not sequences.real[row.number].all() and self._is_generated(sequences):
                detail = vocabulary.name_of(ends[0]), sequences.name, _lacks_its_marks(sequences, row)
                self.hit(sequences, "absent", row.number, partial(step_of_ids, sequences, row), detail)

    def _is_generated(self, sequences: Sequences) -> bool:
        """Whether the model is known to make the text token by token. CTC and transducers end with their input."""
        model = self.context.run.model
        if sequences.task is Task.CAUSAL or (model and model.objective):
            return True
        if model and model.is_transformers:
            return False
        end = sequences.trace
        is_from_text = not any(one.is_float and one.sample_shape for one in end.final.values())
        has_start = any(row.ids[0] in sequences.vocabulary.starts for row in sequences.rows)
        return is_from_text or has_start or sequences.vocabulary.decoder_start is not None

    def conclude(self) -> Iterator[Verdict]:
        for evidence in (tally.evidence for tally in self.found("masked") if tally.share > _LEAST_SHARE):
            token, labels, is_pad = evidence.detail
            fix = (
                "It is also the pad token. Mask by the attention mask, or use a pad token of its own."
                if is_pad
                else "Extend the trained span over it."
            )
            message = (
                f"{evidence.step.name} leaves the end token {token} out of the loss in {labels}, in {SAMPLES}. The "
                f"model never learns to stop. {fix}"
            )
            yield self.verdict(evidence, "warning", message)
        for (loader, path, kind), tally in self.tallies.items():
            if kind == "absent" and tally.evidence.hits and not self.tallies[loader, path, "masked"].judged:
                token, field, is_sure = tally.evidence.detail
                message = (
                    f"No end token follows the trained text of {field} in {SAMPLES}. If the model is to stop by "
                    f"itself when it generates, append {token} to each text."
                )
                yield self.verdict(tally.evidence, "warning" if is_sure else "info", message)


def _lacks_its_marks(sequences: Sequences, row: TokenRow) -> bool:
    """Whether a vocabulary was written with a start and an end token, and rows that are shifted for it use neither."""
    vocabulary = sequences.vocabulary
    is_own = vocabulary.name in ("dict", "list") and bool(vocabulary.starts)
    return is_own and sequences.shift == 1 and row.ids[0] not in vocabulary.starts


def _trains_an_end(sequences: Sequences, row: TokenRow, is_end: np.ndarray, ends: tuple[int, ...]) -> bool:
    """Whether an end token is trained after trained text. One that closes a prompt or opens the row is no such."""
    if (is_end[1:] & row.trained[1:] & ~is_end[:-1] & row.trained[:-1]).any() or (is_end & row.trained)[-1]:
        return True
    # The end token may be a label that the attention mask leaves out, or that shifted ids no longer hold.
    after = row.left + len(row.ids) - (sequences.shift or 0)
    if sequences.labels is None or not 0 <= after < sequences.ids.shape[1]:
        return False
    return bool(sequences.scored[row.number, after] and sequences.labels[row.number, after] in ends)


def _masked_end(sequences: Sequences, row: TokenRow, is_end: np.ndarray, ends: tuple[int, ...]) -> int | None:
    """The end token that follows trained text and is ignored, if there is one."""
    closes = is_end[1:] & ~row.trained[1:] & row.trained[:-1]
    if sequences.positions is not None:
        closes &= sequences.positions[row.number, row.left + 1 : row.left + len(row.ids)] != 0
    if sequences.is_end_hidden and closes.size:
        closes[-1] = False
    if closes.any():
        return int(row.ids[1:][closes][0])
    # An end token that has the padding's id may have been masked as padding throughout. The sample then still had it.
    text = row.ids[: len(row.ids) - bool(is_end[-1])][-_CLOSING_TOKENS:]
    if not text.size or not row.trained[-2:].any():
        return None
    for _, earlier in earlier_rows(sequences, row.number):
        if earlier[-1] in ends and np.array_equal(earlier[:-1][-len(text) :], text):
            is_padded = (
                sequences.attention is None and len(earlier) == sequences.ids.shape[1] and len(sequences.ids) > 1
            )
            if not is_padded and len(earlier) - 1 <= len(row.ids):
                return int(earlier[-1])
    return None
