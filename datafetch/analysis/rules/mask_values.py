"""A mask loses its class ids.

Why it matters: Interpolation invents classes along every border, and scaling turns all ids into 0 once they are cast
back. The loss then trains on wrong labels without raising.

How it is detected: The distinct numbers of each mask are followed through the steps. The finding is fractions, or new
levels between the old ones, in the final mask; small ids over 255; or new levels that differ from sample to sample, as
a colour op makes them. One sample with fractions is enough.

When it can be wrong: Masks are softened on purpose. So a map of zeros and ones that is floats throughout, and that no
name calls a mask, is only `info`. Interpolating consecutive ids is missed unless it adds a level.

Fix: Resample masks with nearest-neighbour, and keep them out of ops that scale or recolour.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.checks.evidence import Evidence, EvidenceTable, first_of_each_loader
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.checks.rule import Topic, ValuesRule
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.masks import mask_histories
from datafetch.records.log import PROBE
from datafetch.records.verdicts import SAMPLES, Verdict
from datafetch.values.fields.roles import are_ids, has_word
from datafetch.values.statistics import FEW
from datafetch.values.walk import Path

# Pasting an object can add an id between the old ones, so that must happen in this share of a stretch of samples.
_LEAST_SHARE = 0.05
# A field that was guessed to be a mask from its values alone must look like one in 80% of the samples.
_USUALLY = 0.8
# A relabelling gives no more than so many new ids for each old one, and a fill value or two.
_MOST_NEW_IDS = 2
# Beyond so many levels in all, more add nothing to the verdict.
_MOST_LEVELS = 4096
_LEVELS_IN_A_MESSAGE = 6
_MASK_WORDS = ("mask", "label", "seg", "segmentation", "gt")

Levels = frozenset[float] | None


class MaskValues(ValuesRule):
    code, topic, applies_to = "mask-values", Topic.TARGETS, (Has.MASK,)

    def begin(self) -> None:
        self._relabelled = EvidenceTable(self.context)
        self._all_levels: dict[LoaderKey, tuple[set[float], set[float]]] = defaultdict(lambda: (set(), set()))
        self._blurred: set[Evidence] = set()  # where a mask had levels that are no ids at all
        self._guessed: dict[Evidence, Path] = {}
        self._maybe_soft: set[Evidence] = set()
        self._seen_as_mask: Counter[tuple[LoaderKey, Path]] = Counter()
        self._samples: Counter[LoaderKey] = Counter()  # those whose levels could be known

    def see(self, batch: BatchTrace) -> None:
        if batch.depth < PROBE and not batch.has_values:
            return
        self.ran = True
        self._samples[batch.loader] += len(batch.samples)
        for trace in batch.traces:
            for path, history in mask_histories(trace).items():
                self._seen_as_mask[batch.loader, path] += trace.sample is not None
                ids = history[0].levels or frozenset()
                is_judged = trace.sample is not None or len(history) > 1
                if is_judged and len(ids) > 1 and history[-1].has_known_levels:
                    self.evidence.judged(trace)
                    self._judge(trace, path, ids, history)

    def _judge(self, trace: SampleTrace, path: Path, ids: frozenset[float], history: list[FieldVersion]) -> None:
        last = history[-1].levels
        if not are_ids(ids):
            # The dataset's own code has scaled it, unseen.
            if not are_ids(last):
                self._hit(trace, path, history[0], frozenset(round(one * 255) for one in ids), ids)
            return
        damaged = [version for version in history[1:] if _is_damaged(ids, version.levels)]
        # A statement's result that a later one puts right, as by rounding, is not where the harm was done.
        while (
            len(damaged) > 1 and damaged[0].step.is_statement and _is_put_right(ids, history, damaged[0], damaged[-1])
        ):
            damaged.pop(0)
        if damaged and _is_another_target(history[0], damaged[0]):
            return
        # Scaling to 0..1 and back is healthy, but not if the way back truncated every id to 0.
        is_lost = bool(damaged) and last is not None and len(last) == 1 and len(damaged[-1].levels or ids) > 1
        if damaged and (_is_damaged(ids, last) or is_lost):
            evidence = self._hit(trace, path, damaged[0], ids, damaged[0].levels)
            if not are_ids(last):
                self._blurred.add(evidence)
            if path in trace.reading.guessed and ids == {0, 1} and _may_be_scores(history):
                self._maybe_soft.add(evidence)
        elif last and (changed := next((one for one in history[1:] if not (one.levels or ids) <= ids), None)):
            if changed.step.is_statement and not _is_recoloured(changed):
                return
            before, after = self._all_levels[trace.batch.loader]
            if len(after) < _MOST_LEVELS:
                before.update(ids)
                after.update(last)
            self._relabelled.hit(trace, changed.step, (ids, last), about=changed)

    def _hit(self, trace: SampleTrace, path: Path, version: FieldVersion, ids: Levels, levels: Levels) -> Evidence:
        evidence = self.evidence.hit(trace, version.step, (ids, levels), about=version)
        if path in trace.reading.guessed and trace.sample is not None:
            self._guessed[evidence] = path
        return evidence

    def conclude(self) -> Iterator[Verdict]:
        found = [*filter(self._is_enough, self.evidence), *filter(self._differs_by_sample, self._relabelled)]
        for evidence in first_of_each_loader(found):
            ids, levels = evidence.detail
            is_rescaled = levels is not None and len(levels) <= len(ids)
            advice = "Do not scale or recolour masks." if is_rescaled else "Resample masks with nearest-neighbour."
            what = f"{evidence.step.name} turns a mask's class ids {_listed(ids)} into {_listed(levels)}"
            if evidence in self._maybe_soft and not is_rescaled:
                doubt = "That is fine for a map of scores. If it is a mask, resample it with nearest-neighbour."
                yield self.verdict(evidence, "info", f"{what} in {SAMPLES}. {doubt}")
            else:
                yield self.verdict(evidence, "error", f"{what} in {SAMPLES}. {advice}")

    def _is_enough(self, evidence: Evidence) -> bool:
        if evidence in self._guessed:
            seen = self._seen_as_mask[evidence.loader, self._guessed[evidence]]
            if seen < _USUALLY * self._samples[evidence.loader]:
                return False
        return evidence in self._blurred or self.evidence.peak_share(evidence) >= _LEAST_SHARE

    def _differs_by_sample(self, evidence: Evidence) -> bool:
        """A relabelling is the same for every sample; a colour op that hit the mask is not."""
        before, after = self._all_levels[evidence.loader]
        return len(after) > _MOST_NEW_IDS * (len(before) + 1)


def _is_damaged(ids: frozenset[float], levels: Levels) -> bool:
    if levels is None or not are_ids(levels):
        return True
    # Numbering the objects of a binary mask gives 0, 1, 2 and so on, far below its highest id.
    if len(ids) == 2 and max(levels) == len(levels) - 1 < max(ids):
        return False
    # A fill value lies outside the range of the ids, and a relabelling adds no level.
    blends = [level for level in levels - ids if min(ids) < level < max(ids)]
    return len(levels) > len(ids) and len(blends) > (0 if ids <= levels else len(ids))


def _may_be_scores(history: list[FieldVersion]) -> bool:
    names = (name for version in history for name in version.names)
    return all(version.is_float for version in history) and not any(has_word(name, _MASK_WORDS) for name in names)


def _is_put_right(ids: frozenset[float], history: list[FieldVersion], one: FieldVersion, last: FieldVersion) -> bool:
    return any(not _is_damaged(ids, later.levels) for later in history[history.index(one) : history.index(last)])


def _is_recoloured(version: FieldVersion) -> bool:
    """Whether a statement gave each level another one in the same order, and did not look them up or assign them."""
    pair = [one.field.counts for one in (version.parent, version) if one and one.field.counts]
    sizes = [[count for _, count in sorted(counts)] for counts in pair]
    is_lookup = any(one is not version.parent and one.shape for one in version.inputs)
    return len(sizes) == 2 and sizes[0] == sizes[1] and not (is_lookup or syntax_of(version.step.line).as_index)


def _is_another_target(mask: FieldVersion, made: FieldVersion) -> bool:
    """Whether it is, say, a distance map: it has a name of its own, and none of the flat regions of a mask."""
    old, new = mask.names, made.names
    if old in ([], new) or mask.numbers is None or made.numbers is None:
        return False
    return _second_commonest_share(made.numbers) < _second_commonest_share(mask.numbers) / 2


def _second_commonest_share(numbers: np.ndarray) -> float:
    """The share of the largest region but the background."""
    return float(np.sort(np.unique(numbers, return_counts=True)[1])[-2:][0] / numbers.size)


def _listed(levels: Levels) -> str:
    if levels is None:
        return f"more than {FEW} levels"
    shown = ", ".join(f"{level:.3g}" for level in sorted(levels)[:_LEVELS_IN_A_MESSAGE])
    return f"{shown}, ..." if len(levels) > _LEVELS_IN_A_MESSAGE else shown
