"""The base classes of the rules in `rules/`."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import ClassVar

from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.checks.evidence import STRETCH, Evidence, EvidenceTable
from datafetch.analysis.checks.needs import Has
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.records.log import LIGHT, STATS
from datafetch.records.screen import Screen
from datafetch.records.verdicts import Verdict

# What a rule that could not run says that it needs.
NEEDS_STATS = "statistics"
NEEDS_SPLITS = "train and val or test"
BY_SCAN = "run datafetch.scan(), which reads enough of the data for them"


class Topic(enum.IntEnum):
    """What a rule is about. Findings of equal severity are listed in this order, and so is the manual."""

    FAILURES = enum.auto()
    VALUES = enum.auto()
    TARGETS = enum.auto()
    ORDER = enum.auto()
    SPLITS = enum.auto()
    LOOP = enum.auto()


class Rule:
    """Looks for the fault of one code. It sees the batches one at a time, and then concludes.

    A scan calls `see` for each batch that it records in detail, and `screen` for every other. It drops the values
    afterwards, so a rule keeps counts and summaries only, in memory that does not grow with the data.
    """

    code: ClassVar[str]
    topic: ClassVar[Topic]
    depth: ClassVar[int] = LIGHT  # how closely a batch must have been recorded for the rule to see it
    needs: ClassVar[str] = "records"  # said to the user if the rule never sets `ran`
    remedy: ClassVar[str | None] = BY_SCAN  # how the user gets that, where `needs` does not say so itself
    applies_to: ClassVar[tuple[Has, ...]] = ()  # what the data must have for the fault to be possible; `|` means or
    every_epoch: ClassVar[bool] = False  # whether it also sees the epochs after a loader's first
    # A scan's ranks judge apart. A rule that compares them runs afterwards, on the kept records and the ledger.
    compares_ranks: ClassVar[bool] = False
    gathers: ClassVar[bool] = False  # whether such a rule also sees a scan's batches, to leave sketches in the run
    # Whether the same verdict at the same op in another split is the same cause, and so one finding.
    spans_splits: ClassVar[bool] = True
    explains: ClassVar[tuple[str, ...]] = ()  # codes that only follow from this fault, and that its alarm hides
    is_general: ClassVar[bool] = False  # whether its finding is hidden by another code's alarm for the same samples
    is_sure_at_once: ClassVar[bool] = False  # whether one batch proves its errors, so that a scan prints them then
    stretch: ClassVar[int] = STRETCH  # how many successive hits `evidence.peak_share` is measured over

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.evidence = EvidenceTable(context, self.stretch)
        self.ran = False  # whether it saw what it needs to tell a healthy pipeline from a faulty one
        self.begin()

    def begin(self) -> None:
        """Set up what the rule gathers."""

    def is_satisfied_by(self, batch: BatchTrace) -> bool:
        """Whether seeing this batch sets `ran`. A rule with other needs sets `ran` itself."""
        return False

    def see(self, batch: BatchTrace) -> None:
        """Take note of a batch. A rule that reads only the facts of the run has nothing to do here."""

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        """Take note of a batch that a scan only screened.

        A fault that shows in a share of the samples, or that makes a sample stand out, needs nothing here.
        """

    def conclude(self) -> Iterable[Verdict]:
        raise NotImplementedError

    def limit(self, loader: LoaderKey) -> str | None:
        """A sentence for the user, if the rule passed over a part of what it saw of a loader."""
        return None

    def verdict(self, evidence: Evidence, severity: str, message: str, judged: int | None = None) -> Verdict:
        """A verdict, in whose message `SAMPLES` becomes "2 of 96 samples: #5, #9".

        The 96 is `judged`, or else what `self.evidence` counted. With `judged=0` the message has no total.
        """
        judged = self.evidence.samples_judged(evidence) if judged is None else judged
        samples = tuple(evidence.samples.values())
        split, loader = evidence.loader
        counts = evidence.unnamed, evidence.hits, judged
        step = evidence.step
        if evidence.assumed:
            message += f" {evidence.assumed:,} of them were only screened, and are taken to have the same cause."
        verdict = Verdict(self.code, severity, split, loader, step.label, message, samples, *counts, step.line)
        return verdict._replace(step=evidence.first_step)


class StatisticsRule(Rule):
    """A rule that can judge any batch whose statistics were recorded."""

    depth, needs = STATS, NEEDS_STATS

    def is_satisfied_by(self, batch: BatchTrace) -> bool:
        return True


class ValuesRule(Rule):
    """A rule that needs the kept values of at least one batch."""

    depth, needs = STATS, "values"

    def is_satisfied_by(self, batch: BatchTrace) -> bool:
        return batch.has_values
