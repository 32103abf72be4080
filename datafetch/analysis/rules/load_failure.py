"""Loading a sample, an op or a transfer hook raises.

Why it matters: The run dies when it reaches the sample, which may be hours in.

How it is detected: By the exception. A scan goes on past it, so all samples that raise are named, each at the
innermost op and the innermost line of your own code. Of a sample's several files, the one is named that the error
mentions, or that the failing line read or worked on.

When it can be wrong: The training loop catches the exception and skips the batch on purpose.

Fix: Repair or remove the data, or handle the case in the code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from datafetch.analysis.checks.rule import Rule, Topic
from datafetch.analysis.checks.wording import error_of, first_few, form_of, short_path
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.tracer import content_of
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry
from datafetch.records.screen import Screen
from datafetch.records.verdicts import SAMPLES, Verdict

_PATH_OF_AN_OS_ERROR = re.compile(r"\[Errno \d+\] [^:]+: '(.+)'")


class LoadFailure(Rule):
    code, topic = "load-failure", Topic.FAILURES
    every_epoch, spans_splits, is_sure_at_once = True, False, True

    def see(self, batch: BatchTrace) -> None:
        self.ran = True
        for entry in batch.failures:
            trace = next((trace for trace in batch.traces if trace.sample == entry.sample), None)
            if trace and entry.stage != "collate":
                file = _file_at_fault(trace, entry)
                others = trace.files if file is None and len(trace.files) > 1 else ()
                self.evidence.hit(trace, Maker.of(entry), (entry, others), (entry.exception, entry.line), file)

    def screen(self, batch: BatchTrace, screen: Screen) -> None:
        self.see(batch)

    def conclude(self) -> Iterator[Verdict]:
        for evidence in self.evidence:
            entry, files = evidence.detail
            given = f" It was given {form_of(entry.given.fields[0])}." if entry.given else ""
            if files:
                given += (
                    f" The first read {first_few([short_path(file, 1) for file in files], 3)}, so any may be at fault."
                )
            advice = (
                f"Fix the {'op' if entry.op else 'code'}"
                if entry.sample is None
                else "Repair or remove the data, or handle the case"
            )
            message = f"{evidence.step.name} raised for {SAMPLES}. {error_of(entry)}{given} {advice}."
            yield self.verdict(evidence, "error", message)


def _file_at_fault(trace: SampleTrace, failure: Entry) -> str | None:
    error = failure.error or ""
    if path := _PATH_OF_AN_OS_ERROR.search(error):
        return path[1]
    if (mentioned := [file for file in trace.files if file in error]) or not trace.statements:
        return mentioned[-1] if mentioned else None
    done = [(entry, entry.statement) for entry in trace.statements if entry.statement and entry.summary]
    given = set(map(content_of, failure.given_fields))
    # Of each variable that the line reads, the latest binding counts.
    bound = {name: one.files for _, one in done for name in one.names if name in syntax_of(failure.line).reads}
    candidates = (
        {file for entry, one in done if not given.isdisjoint(map(content_of, entry.fields)) for file in one.files},
        set(trace.files[-1:]).difference(*(one.files for _, one in done)),
        {file for files in bound.values() for file in files},
    )
    files = next(filter(None, candidates), set())
    return files.pop() if len(files) == 1 else None
