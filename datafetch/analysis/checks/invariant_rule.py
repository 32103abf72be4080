"""The base class of the rules that learn from a loader's first samples what the others must keep."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from datafetch.analysis.checks.evidence import NO_STEP, Evidence
from datafetch.analysis.checks.rule import StatisticsRule
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace
from datafetch.analysis.signals.invariants import Extent, Invariant, Survey
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES

# Fewer samples than this show no invariant. The traces of at most so many are held, without their values.
_FEWEST_SURVEYED, _MOST_SURVEYED = 20, 512


class InvariantRule(StatisticsRule):
    """Holds a loader's first samples, asks `learn` for their invariants, and counts the samples that break each."""

    is_general = True

    def begin(self) -> None:
        self._surveyed: dict[LoaderKey, list[SampleTrace]] = defaultdict(list)
        self._invariants: dict[LoaderKey, list[Invariant]] = {}
        self._halfway: Counter[Invariant] = Counter()  # samples between the usual ones and the limit
        self._by_chance: set[Evidence] = set()

    def learn(self, survey: Survey) -> Iterable[Invariant]:
        raise NotImplementedError

    def see(self, batch: BatchTrace) -> None:
        if batch.loader in self._invariants:
            self._judge(batch.loader, batch.finished)
            return
        self._surveyed[batch.loader] += batch.finished
        if len(self._surveyed[batch.loader]) >= _MOST_SURVEYED:
            self._settle(batch.loader)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        self._settle(batch.loader)
        for invariant in self._invariants.get(batch.loader, ()):
            for row, extents in _rows_to_judge(invariant, screen):
                if self._is_broken(invariant, extents):
                    evidence = self.evidence.of(batch.loader, NO_STEP, invariant, (invariant, extents))
                    evidence.add_rows(batch, [row])

    def breaches(self) -> Iterator[tuple[Evidence, bool, str]]:
        """For each invariant that was broken: the samples, whether that can hardly be meant, and a sentence."""
        for loader in list(self._surveyed):
            self._settle(loader)
        groups: dict[Invariant, list[Evidence]] = defaultdict(list)
        for evidence in sorted(self.evidence, key=lambda one: (one.step is NO_STEP, -one.hits)):
            groups[evidence.detail[0]].append(evidence)
        for invariant, parts in groups.items():
            whole = Evidence.joined(parts)
            # A tail thins out towards the limit, and has no gap before it.
            if self._halfway[invariant] <= whole.hits:
                sentence = invariant.breach(*parts[0].detail[1]).replace("{samples}", SAMPLES)
                yield whole, invariant.is_sure and parts[0] not in self._by_chance, f"{whole.step.name} {sentence}"

    def _settle(self, loader: LoaderKey) -> None:
        if len(self._surveyed.get(loader, ())) >= _FEWEST_SURVEYED:
            samples = self._surveyed.pop(loader)
            self._invariants[loader] = list(self.learn(Survey(samples)))
            self._judge(loader, samples)

    def _judge(self, loader: LoaderKey, samples: Sequence[SampleTrace]) -> None:
        for sample in samples if self._invariants[loader] else ():
            fields = {field.path: Extent.of(field) for field in sample.fields}
            for invariant in self._invariants[loader]:
                extents = [fields[path] for path in invariant.paths if path in fields]
                if len(extents) == len(invariant.paths) and self._is_broken(invariant, extents):
                    culprit = invariant.culprit(sample)
                    evidence = self.evidence.hit(sample, culprit.step, (invariant, extents), invariant, culprit)
                    if invariant.may_be_augmented and culprit.step.is_by_chance:
                        self._by_chance.add(evidence)

    def _is_broken(self, invariant: Invariant, extents: Sequence[Extent]) -> bool:
        score = invariant.score(*extents)
        self._halfway[invariant] += invariant.halfway < score < invariant.limit
        return score >= invariant.limit


def _rows_to_judge(invariant: Invariant, screen: Screen) -> Iterator[tuple[int, list[Extent]]]:
    """The screened samples with their extents, but for those that their whole column shows to be sound."""
    first, *others = invariant.paths
    shapes = [{row: Extent(one.shape) for one in screen.of(path) for row in one.rows} for path in others]
    for column in screen.of(first):
        whole = Extent(column.shape, min(column.lows, default=0), max(column.highs, default=0))
        if others:
            yield from ((row, [whole, shapes[0][row]]) for row in column.rows if row in shapes[0])
        elif invariant.score(whole) > invariant.halfway:
            for at, row in enumerate(column.rows):
                yield row, [Extent(column.shape, *column.lows[at : at + 1], *column.highs[at : at + 1])]
