"""A start or end token is added twice.

Why it matters: The model is trained on sequences that it never meets afterwards, or that its pretraining never had.

How it is detected: A row begins with two start tokens or ends with two end tokens, or it has a second start token
with no end before it, as when a prompt and an answer are tokenised apart. Or a decoder's labels begin with the token
that the model puts before them. Padding does not count. A tenth of the rows must show it, and nearly all for the second
start token. With no tokenizer, nearly every row must begin or end with one and the same pair.

When it can be wrong: The model was pretrained with the pair, or it is an n-gram model that pads with start tokens.

Fix: Pass `add_special_tokens=False` for text that a template has already marked up, or stop adding the token by hand.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from datafetch.analysis.checks.token_rule import TokenRule
from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import step_of_ids
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.tokens import key_of

# A known special token is doubled by no chance, but empty documents in a stream of text give a few pairs.
_SOME, _NEARLY_ALL = 0.1, 0.9
_FEWEST_UNKNOWN_ROWS = 8
_FAULTS = {
    "start": "begins {field} with {token} twice",
    "end": "ends {field} with {token} twice",
    "middle": "puts {token} once more in the middle of {field}",
    "decoder": "begins {field} with {token}, which the model itself puts before them,",
}


class DoubledToken(TokenRule):
    code = "doubled-token"

    def judge(self, sequences: Sequences) -> None:
        is_known = bool(sequences.vocabulary.special)
        if not is_known and key_of(sequences.fields.ids).rpartition("_")[2] not in ("ids", "tokens"):
            return
        for row in (row for row in sequences.rows if len(row.ids) > 3):
            self.tally(sequences, "rows").judged += 1
            for kind, token in self._doubled(sequences, row) if is_known else _pairs(row):
                # With no tokenizer, each token is counted apart, and so the first that is seen must be the one.
                first = self.tally(sequences, kind).evidence.detail
                if is_known or first is None or first[0] == token:
                    detail = token, sequences.vocabulary.name_of(token), sequences.name, is_known
                    self.hit(sequences, kind, row.number, partial(step_of_ids, sequences, row), detail)

    def _doubled(self, sequences: Sequences, row: TokenRow) -> Iterator[tuple[str, int]]:
        vocabulary, ids, model = sequences.vocabulary, row.ids, self.context.run.model
        first, last = int(ids[0]), int(ids[-1])
        # A mask that covers the padding too makes a run of it look real.
        if first in vocabulary.starts and ids[1] == first and (ids[2] != first or first != sequences.pad):
            yield "start", first
        elif first in vocabulary.starts and first not in vocabulary.ends and not sequences.is_packed:
            again = np.flatnonzero(ids == first)
            if len(again) == 2 and not np.isin(ids[: again[1]], vocabulary.ends).any():
                yield "middle", first
        if last in vocabulary.ends and ids[-2] == last and ids[-3] != last and _is_sure_end(sequences, row):
            yield "end", last
        start = model.decoder_start if model and model.decoder_start is not None else vocabulary.decoder_start
        is_alone = not any("decoder_input" in key_of(path) for path in sequences.trace.final)
        if sequences.task is Task.DECODER and first == start and is_alone and self.is_for_transformers(sequences):
            yield "decoder", first

    def conclude(self) -> Iterator[Verdict]:
        for (loader, path, kind), tally in self.tallies.items():
            evidence = tally.evidence
            if not evidence.hits:
                continue
            (_, token, field, is_known), rows = evidence.detail, self.tallies[loader, path, "rows"].judged
            least = _SOME if is_known and kind != "middle" else _NEARLY_ALL
            if evidence.hits >= least * rows and (is_known or rows >= _FEWEST_UNKNOWN_ROWS):
                fault = _FAULTS[str(kind)].format(field=field, token=f"the token {token}")
                fix = (
                    "Leave it out of the labels."
                    if kind == "decoder"
                    else "If the text has it already, tokenise with add_special_tokens=False."
                )
                yield self.verdict(evidence, "warning", f"{evidence.step.name} {fault} in {SAMPLES}. {fix}")


def _is_sure_end(sequences: Sequences, row: TokenRow) -> bool:
    """Whether a row's last token is no padding that its mask has missed, as it may be in a full row."""
    if row.ids[-1] != sequences.vocabulary.pad or len(row.ids) < sequences.ids.shape[1]:
        return True
    runs = (sequences.ids[sequences.real[:, -1], -3:] == row.ids[-1]).sum(axis=1)
    return bool((runs == 2).all())


def _pairs(row: TokenRow) -> Iterator[tuple[str, int]]:
    """A pair of equal tokens at either end, of a token that the row has nowhere else."""
    for kind, ids in (("start", row.ids), ("end", row.ids[::-1])):
        if ids[0] == ids[1] and (ids == ids[0]).sum() == 2:
            yield kind, int(ids[0])
