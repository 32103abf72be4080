"""Batches are mostly padding.

Why it matters: The model spends most of its time and memory on positions that teach it nothing.

How it is detected: The share of padding is read from the attention mask, from runs of one value at the ends of the
sequences, or from what collation added. The finding is 60% or more, in half of the batches or in a long stretch of
them.

When it can be wrong: A fixed length is needed, as for a compiled model.

Fix: Pad to the longest sample of each batch, and group samples of similar lengths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.log import PROBE
from datafetch.records.verdicts import Verdict
from datafetch.values.fields.roles import Kind

# Padding to the longest of a batch commonly wastes up to half.
_MOSTLY_PADDING = 0.6
# A warning needs over half of all batches to be mostly padding.
_LEAST_SHARE = 0.5
# A fifth of all batches is enough if 16 of those come close together, making up 90% of their stretch.
_STRETCH, _LEAST_PEAK_SHARE, _LEAST_SHARE_OF_A_STRETCH = 16, 0.9, 0.2
# A run of one value at the end of a sequence counts as padding if the sequences are at least 16 long, have 3 other
# positions on average, and hold that value in under 10% of those.
_SHORTEST_SEQUENCE, _FEWEST_REAL, _RARE = 16, 3, 0.1


class Padding(ValuesRule):
    code, topic, applies_to = "padding", Topic.TARGETS, (Has.TOKENS,)
    stretch = _STRETCH

    def begin(self) -> None:
        self._shares: dict[LoaderKey, float] = defaultdict(float)  # summed over the batches that are mostly padding

    def see(self, batch: BatchTrace) -> None:
        self.ran |= batch.depth >= PROBE
        trace = batch.delivered
        main = trace.model_input if trace else None
        if trace is None or main is None:
            return
        attention = next((one for one in trace.of_kind(Kind.ATTENTION).values() if one.shape == main.shape[:2]), None)
        masked, grown = _masked_share(attention) if attention else None, _grown_share(main)
        shares = [masked, None if masked else _run_share(main), grown]
        if all(share is None for share in shares):
            return
        self.evidence.judged(trace)
        if (share := next(filter(None, shares), 0.0)) >= _MOSTLY_PADDING:
            self._shares[batch.loader] += share
            as_wide = [one for one in main.lineage() if one.sample_shape == main.sample_shape]
            # The longest sample of a batch already has its width, but was not padded to it.
            self.evidence.hit(trace, as_wide[0].step if grown else as_wide[-1].step, main.shape)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence.worst_of_each_loader():
            hits = sum(one.hits for one in self.evidence if one.loader == evidence.loader)
            batches = self.evidence.times_judged(evidence)
            is_stretch = self.evidence.peak_share(evidence) >= _LEAST_PEAK_SHARE
            if hits / batches > (_LEAST_SHARE_OF_A_STRETCH if is_stretch else _LEAST_SHARE):
                message = (
                    f"{evidence.step.name} pads batches of shape {evidence.detail} until "
                    f"{self._shares[evidence.loader] / hits:.0%} of them is padding, in {hits:,} of {batches:,} "
                    "batches. Pad to the longest of each batch, and group similar lengths."
                )
                yield self.verdict(evidence, "warning", message)


def _masked_share(attention: FieldVersion) -> float | None:
    field = attention.field
    return 1 - field.mean if field.mean is not None and (field.min, field.max) in ((0, 1), (1, 1)) else None


def _grown_share(batch: FieldVersion) -> float | None:
    """The share that collation added to samples of unequal sizes."""
    first = batch.history()[0]
    members = first.parent.members if first.parent else ()
    if not members or len(first.shape) != len(members[0].shape) + 1 or first.shape[0] != len(members):
        return None
    grew = all(one <= other for member in members for one, other in zip(member.shape, first.shape[1:], strict=False))
    return 1 - sum(member.field.size for member in members) / first.field.size if grew and first.field.size else None


def _run_share(batch: FieldVersion) -> float | None:
    """The share of runs of one value at the ends of the sequences, where that value is rare inside them."""
    if len(batch.shape) not in (2, 3) or batch.numbers is None:
        return None
    numbers, best = batch.numbers, 0.0
    axes = [axis for axis in range(1, numbers.ndim) if numbers.shape[axis] >= _SHORTEST_SEQUENCE]
    for axis, direction in product(axes, (-1, 1)):
        rows = np.moveaxis(numbers, axis, 1).reshape(len(numbers), numbers.shape[axis], -1)[:, ::direction]
        values, counts = np.unique(rows[:, 0, 0], return_counts=True)
        blank = (rows == values[counts.argmax()]).all(axis=2)
        run = np.logical_and.accumulate(blank, axis=1)
        if (~run).sum() >= _FEWEST_REAL * len(rows) and blank[~run].mean() < _RARE:
            best = max(best, float(run.mean()))
    return best
