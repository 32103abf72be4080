"""The base class of the rules that judge token sequences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import ClassVar

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.lineage.versions import Maker, names_in
from datafetch.analysis.signals.text.sequences import Sequences
from datafetch.analysis.signals.text.token_history import sample_of
from datafetch.values.fields.tokens import key_of
from datafetch.values.walk import Path

# The step to blame is looked for in so many rows of each kind of fault. That walks their lineage, which is slow.
_ROWS_TRACED = 16


class Tally:
    """The rows of one field that could have shown one kind of fault, and those that did."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.judged = evidence, 0
        self.steps: Counter[object] = Counter()

    def clear(self) -> None:
        """Forget the rows so far."""
        self.evidence.hits = self.evidence.unnamed = self.judged = 0
        self.evidence.samples.clear()
        self.evidence.detail = None
        self.steps.clear()

    @property
    def share(self) -> float:
        return self.evidence.hits / max(1, self.judged)


class TokenRule(ValuesRule):
    """Hands each field of tokens to `judge`, and counts rows by loader, field and kind of fault."""

    topic, applies_to = Topic.TARGETS, (Has.TOKENS,)
    splits: ClassVar[tuple[str, ...]] = ("train", "val", "test", "predict")

    def begin(self) -> None:
        self.tallies: dict[tuple[LoaderKey, Path, object], Tally] = {}

    def see(self, batch: BatchTrace) -> None:
        if batch.split in self.splits:
            for sequences in self.context.sequences_of(batch):
                self.judge(sequences)

    def judge(self, sequences: Sequences) -> None:
        raise NotImplementedError

    def tally(self, sequences: Sequences, kind: object) -> Tally:
        loader = sequences.trace.batch.loader
        # The rows of a list of samples are one field.
        path = sequences.fields.ids
        key = loader, tuple(names_in(path)) or path[-1:], kind
        if key not in self.tallies:
            self.tallies[key] = Tally(self.evidence.of(loader, NO_STEP, key))
        return self.tallies[key]

    def hit(self, sequences: Sequences, kind: object, row: int, blame: Callable[[], Maker], detail: object) -> None:
        """Count a row that shows a fault. The step that most of the first rows blame is the finding's."""
        tally = self.tally(sequences, kind)
        evidence = tally.evidence
        if evidence.hits < _ROWS_TRACED:
            tally.steps[(step := blame()).key] += 1
            if tally.steps[step.key] > tally.steps[evidence.step.key] or evidence.detail is None:
                evidence.step, evidence.detail = step, detail
        evidence.add(sample_of(sequences, row).samples)

    def found(self, kind: object) -> list[Tally]:
        """The tallies of one kind that have any hit."""
        return [tally for key, tally in self.tallies.items() if key[2] == kind and tally.evidence.hits]

    def is_for_transformers(self, sequences: Sequences) -> bool:
        """Whether the labels go to the loss of a transformers model, as far as the model or else the keys show."""
        model, fields = self.context.run.model, sequences.fields
        if model is not None and (model.has_own_loss or not model.is_transformers):
            return False
        has_the_keys = fields.labels is not None and key_of(fields.labels) == "labels"
        has_the_keys &= key_of(fields.ids) in ("input_ids", "decoder_input_ids", "labels")
        vocabulary = sequences.vocabulary
        return has_the_keys and (model is not None or vocabulary.is_transformers or not vocabulary.name)
