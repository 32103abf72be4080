"""A few samples break what holds for all the others.

Why it matters: They come from a file that failed to parse, another source or a slipped line of a manifest. They crash a
run hours in, or give the gradients that ruin it.

How it is detected: The first 512 samples of a loader show what is usual, and every sample is set against that. An odd
one has an axis of length 0, a peak 16 times that of the rest (100 times in a table), negative pixels where the rest
have none, or a length that is off by a factor of 3 from what its partner field calls for. A gap must set the odd
samples apart, so a heavy tail is no finding. An empty target that may be meant, such as the boxes of a picture without
objects, is `info`.

When it can be wrong: The samples are rare, but right.

Fix: Look at the named samples. Repair them where they are made, or leave them out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from datafetch.analysis.checks.invariant_rule import InvariantRule
from datafetch.analysis.checks.rule import Topic
from datafetch.analysis.signals.invariants import FEW, Invariant, Survey
from datafetch.records.verdicts import Verdict


class OddSample(InvariantRule):
    code, topic = "odd-sample", Topic.VALUES
    spans_splits = False

    def learn(self, survey: Survey) -> Iterable[Invariant]:
        return survey.oddities()

    def conclude(self) -> Iterator[Verdict]:
        said: set[object] = set()
        for evidence, is_sure, sentence in sorted(self.breaches(), key=lambda breach: not breach[1]):
            samples = {(evidence.loader, sample) for sample in evidence.samples}
            # One broken sample mostly breaks several invariants.
            if not samples or not samples <= said:
                said |= samples
                is_alarm = is_sure and evidence.hits <= 2 * FEW * self.context.size_of(evidence.loader)
                advice = "Repair them, or leave them out." if is_alarm else "Check that this is meant."
                yield self.verdict(evidence, "warning" if is_alarm else "info", f"{sentence} {advice}")
