"""Loading a sample, an op or a transfer hook raises.

Why it matters: The run dies when it reaches the sample, which may be hours in.

How it is detected: By the exception. A scan goes on past it, so all samples that raise are named, each at the
innermost op and the innermost line of your own code.

When it can be wrong: The training loop catches the exception and skips the batch on purpose.

Fix: Repair or remove the data, or handle the case in the code.
"""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import error_of, form_of
from datafetch.analysis.lineage.traces import BatchTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict


class LoadFailure(Rule):
    code, topic = "load-failure", Topic.FAILURES
    every_epoch, spans_splits, is_sure_at_once = True, False, True

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        for entry in batch.failures:
            trace = next((trace for trace in batch.traces if trace.sample == entry.sample), None)
            if trace and entry.stage != "collate":
                self.evidence.hit(trace, Maker.of(entry), entry, kind=(entry.exception, entry.line))

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        self.see(batch)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence:
            entry = evidence.detail
            given = f" It was given {form_of(entry.given.fields[0])}." if entry.given else ""
            advice = (
                f"Fix the {'op' if entry.op else 'code'}"
                if entry.sample is None
                else "Repair or remove the data, or handle the case"
            )
            message = f"{evidence.step.name} raised for {SAMPLES}. {error_of(entry)}{given} {advice}."
            yield self.verdict(evidence, "error", message)
