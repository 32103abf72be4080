"""The two sides of a pair are the same: chosen equals rejected, or the clean target equals the noisy input.

Why it matters: An equal preference pair gives no gradient, and a denoiser whose input is its target learns to copy.

How it is detected: Fields or variables that are named as opposites, such as `chosen_ids` and `rejected_ids`, or
`noisy` and `clean`, hold the same content. For preferences one such sample is a warning. For noise, nearly all must be
equal, since some samples may be left clean on purpose. An input and a target with no such names are a warning if
random numbers were written into the array that both share, and else `info`.

When it can be wrong: The noise is added later, on the device or in the training step.

Fix: Drop the pairs that a length limit makes equal, or cut their prompts. Copy the target before adding noise in place.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.rule import StatisticsRule, Topic
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.analysis.signals.pairs import NOISE, PREFERENCE, UNNAMED, Pair, equal_twins, named_pairs
from datafetch.analysis.signals.text.sequences import Sequences
from datafetch.analysis.signals.text.token_history import sample_of, step_of_ids
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.walk import name_of

# Noise that is applied with some probability leaves no more than this share of the samples clean.
_NEARLY_ALL = 0.9
_ADVICE = {
    PREFERENCE: "Such a pair teaches nothing. Check whether a length limit cuts off the part in which they differ.",
    NOISE: "The model learns to copy its input. Copy the target before adding noise, and check that the noise is kept.",
    UNNAMED: "That is right for an autoencoder. For a denoiser, copy the target before adding noise.",
}


class IdenticalPair(StatisticsRule):
    code, topic = "identical-pair", Topic.TARGETS

    def see(self, batch: BatchTrace) -> None:
        in_rows = self._equal_rows(batch)
        for sample in batch.finished:
            self.evidence.judged(sample)
            pair = _equal_pair(sample)
            if pair is not None and not _is_told_apart_later(batch, pair):
                self.evidence.hit(sample, pair.step or sample.final[pair.paths[1]].step, pair, pair.kind)
            elif sample in in_rows:
                step, pair = in_rows[sample]
                self.evidence.hit(sample, step, pair, pair.kind)

    def _equal_rows(self, batch: BatchTrace) -> dict[SampleTrace, tuple[Maker, Pair]]:
        """The samples whose two sides became equal only in the batch, as when the collator cuts them."""
        end, samples = batch.delivered, batch.finished
        found: dict[SampleTrace, tuple[Maker, Pair]] = {}
        if end is None:
            return {}
        by_path = {one.fields.ids: one for one in self.context.sequences_of(batch)}
        for pair in named_pairs(end.fields):
            first, second = map(by_path.get, pair.paths)
            if first and second and len(first.ids) == len(second.ids):
                found |= _equal_sequences(first, second, 0, pair)
            elif not by_path and (one := end.final[pair.paths[0]]).shape[:1] == (len(samples),):
                other = end.final[pair.paths[1]]
                if one.field.fingerprint is not None and one.field.fingerprint == other.field.fingerprint:
                    found |= dict.fromkeys(samples, (other.step, pair))
        # TRL's collators put all the chosen rows first, and then all the rejected ones.
        pairs = [one for one in named_pairs(samples[0].fields) if one.kind == PREFERENCE] if samples and by_path else []
        for both in (one for one in by_path.values() if pairs and len(one.ids) == 2 * len(samples)):
            found |= _equal_sequences(both, both, len(samples), pairs[0])
        return found

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence.worst_of_each_loader():
            pair = evidence.detail
            alike = [one for one in self.evidence if one.loader == evidence.loader and one.detail.kind == pair.kind]
            is_common = sum(map(self.evidence.share, alike)) >= _NEARLY_ALL
            if pair.kind == PREFERENCE or is_common:
                first, second = pair.names or map(name_of, pair.paths)
                message = f"{evidence.step.name} leaves {first} equal to {second} in {SAMPLES}. {_ADVICE[pair.kind]}"
                yield self.verdict(evidence, "info" if pair.kind == UNNAMED else "warning", message)


def _equal_pair(sample: SampleTrace) -> Pair | None:
    """The sample's pair, if all the fields of its two sides are equal."""
    pairs = named_pairs(sample.fields)
    if not pairs:
        return equal_twins(sample)
    contents = {field.path: (field.fingerprint, field.shape) for field in sample.fields}
    are_equal = all(contents[one.paths[0]] == contents[one.paths[1]] and contents[one.paths[0]][0] for one in pairs)
    return pairs[0] if are_equal else None


def _is_told_apart_later(batch: BatchTrace, pair: Pair) -> bool:
    """Whether the collator or a transfer hook adds the noise."""
    if pair.kind == PREFERENCE or batch.collated is None:
        return False
    later = {field.path: field.fingerprint for field in batch.collated.fields}
    first, second = map(later.get, pair.paths)
    return first is None or first != second


def _equal_sequences(
    first: Sequences, second: Sequences, offset: int, pair: Pair
) -> dict[SampleTrace, tuple[Maker, Pair]]:
    others = {row.number - offset: row for row in second.rows}
    return {
        sample_of(first, row.number): (step_of_ids(first, row), pair)
        for row in first.rows
        if row.number in others and np.array_equal(row.ids, others[row.number].ids)
    }
