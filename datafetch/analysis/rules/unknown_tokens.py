"""Much of the text becomes the unknown token, or a template's markers are split into pieces.

Why it matters: The model cannot read or write what became the unknown token. A marker in pieces is not the token that
ends generation, and is not what a pretrained model knows.

How it is detected: It needs the tokenizer. Unknown tokens are a warning from 30% of a field's tokens in training, and
from half in other splits, and `info` from 10%. Markers are looked for in the first 256 rows. One that opens or ends a
text or a turn, such as `<|im_end|>`, `</s>` or `[SEP]`, is a warning if it is split in most rows. Others, such as
`<|user|>`, are `info`, since some models were trained with them in pieces.

When it can be wrong: The vocabulary is small on purpose, or the text is about such markers.

Fix: Bring the text into the case and script of the vocabulary, or use the model's own tokenizer and chat template. Add
new markers with `add_special_tokens`, and resize the embedding.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from datafetch.analysis.checks.token_rule import Tally, TokenRule
from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import spelt, step_of_ids
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.records.vocabulary import ENDS, STARTS, special_name

_SOME, _MUCH_OF_TRAIN, _MOST = 0.1, 0.3, 0.5
_MOST_SPELT = 256
# A vocabulary of letters or bytes has no token for any marker.
_FEWEST_PIECES = 1000
_MARKER = re.compile(
    r"<[|｜][\w▁]+[|｜]>|</?(?:s|eos|bos|sos|mask|(?:start|end)_of_turn)>|\[(?:cls|sep|mask|eos|bos)\]"
)


class UnknownTokens(TokenRule):
    code = "unknown-tokens"

    def begin(self) -> None:
        super().begin()
        self._tokens: dict[Tally, Counter[bool]] = defaultdict(Counter)  # by whether they are unknown
        self._unknown: dict[int, int | None] = {}  # by the vocabulary's fingerprint

    def judge(self, sequences: Sequences) -> None:
        vocabulary = sequences.vocabulary
        if not vocabulary.size or sequences.ids.max() >= vocabulary.size or self._may_be_tags(sequences):
            return
        if vocabulary.fingerprint not in self._unknown:
            self._unknown[vocabulary.fingerprint] = vocabulary.unknown
        unknown, markers = self._unknown[vocabulary.fingerprint], self.tally(sequences, "marker")
        for row in sequences.rows:
            blame = partial(step_of_ids, sequences, row)
            # A tokenizer with no pad token often pads with the unknown one.
            if unknown is not None and not (unknown == vocabulary.pad and sequences.attention is None):
                count = int((row.ids == unknown).sum())
                self._tokens[self.tally(sequences, "unknown")].update({True: count, False: len(row.ids) - count})
                if count >= _SOME * len(row.ids):
                    self.hit(sequences, "unknown", row.number, blame, (sequences.name, vocabulary.name_of(unknown)))
            if markers.judged < _MOST_SPELT and vocabulary.size >= _FEWEST_PIECES:
                markers.judged += 1
                if split := _split_markers(sequences, row):
                    self.hit(sequences, "marker", row.number, blame, (vocabulary.name, max(split, key=_is_a_boundary)))

    def _may_be_tags(self, sequences: Sequences) -> bool:
        """Whether a field is beside the tokens that the vocabulary is for, and uses only the lowest of its ids."""
        is_alone = len(self.context.sequences_of(sequences.trace.batch)) == len(sequences.trace.batch.ends)
        is_input = sequences.task is not Task.DECODER and sequences.version() is sequences.trace.model_input
        return not (is_alone or is_input) and 8 * sequences.ids.max() < (sequences.vocabulary.size or 0)

    def conclude(self) -> Iterator[Verdict]:
        for tally in self.found("unknown"):
            evidence, share = tally.evidence, self._tokens[tally][True] / self._tokens[tally].total()
            if share >= _SOME:
                name, token = evidence.detail
                message = (
                    f"{evidence.step.name} turns {share:.0%} of {name} into the unknown token {token}, in {SAMPLES}. "
                    "Check that the text has the case and the script of the vocabulary."
                )
                is_much = share >= (_MUCH_OF_TRAIN if evidence.loader[0] == "train" else _MOST)
                yield self.verdict(evidence, "warning" if is_much else "info", message)
        for tally in (one for one in self.found("marker") if one.share > _MOST):
            tokenizer, marker = tally.evidence.detail
            message = (
                f"{tally.evidence.step.name} splits the marker {marker} into pieces, in {SAMPLES}, since {tokenizer} "
                "has no such token. Use the model's own template, or add the token."
            )
            yield self.verdict(tally.evidence, "warning" if _is_a_boundary(marker) else "info", message, tally.judged)


def _split_markers(sequences: Sequences, row: TokenRow) -> list[str]:
    pieces = ("\0" if special_name(one.strip()) else one.strip() for one in spelt(sequences, row) or ())
    return _MARKER.findall("".join(pieces).lower())


def _is_a_boundary(marker: str) -> bool:
    name = special_name(marker) or ""
    # Some templates close a turn with a plain `<|end|>`.
    return name != "end" and bool(STARTS.fullmatch(name) or ENDS.fullmatch(name) or name == "mask")
