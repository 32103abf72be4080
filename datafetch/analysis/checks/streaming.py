"""Run the rules on a scan's batches as they arrive, so that every sample is judged and few records are kept."""

from __future__ import annotations

import dataclasses

from datafetch.analysis.checks.checker import Checker
from datafetch.analysis.checks.checking import finding_of
from datafetch.analysis.checks.context import HELD_OUT, CheckContext
from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.lineage.traces import BatchTrace
from datafetch.analysis.rules import all_rules
from datafetch.records.log import BatchLog, Origin
from datafetch.records.selection import Selection
from datafetch.records.store import Store

# The values of so many samples of each split are kept, for the report and for judging again with other roles.
_SAMPLES_WITH_VALUES = 256
# A loader of the user's own may fetch so many batches before the first of them meets the transfer hooks.
_MOST_WAITING = 2
# So many batches of streams wait to be made again in detail. Further ones are judged by the screen alone.
_MOST_SUSPECTS = 256
# A leak names held-out samples, so the files of so many screened ones of each loader are kept, at 200 bytes each.
_MOST_SOURCES = 100_000
# So many faulty batches are looked at for errors to print at once.
_MOST_TRIED = 32


class StreamingJudge:
    """Stands between a scan and its store. It holds a batch's logs until the batch is complete, and then judges it.

    Attributes:
        suspects: The screened logs of a stream's batches that stood out. They wait for `replace` or `finish`.
        errors: Those that one batch has proved, for the scan to print and remove.
        wants_detail: Set when a batch in detail has added to some evidence. The scan clears it.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._roles = store, dict(store.run.roles)
        self._context = CheckContext(store.run)
        self._checker = Checker(
            self._context, [rule for rule in all_rules() if rule.gathers or not rule.compares_ranks]
        )
        self._waiting: dict[Origin, list[BatchLog]] = {}
        self._samples: dict[str, int] = {}  # by split
        self.suspects: dict[Origin, list[BatchLog]] = {}
        self.errors: list[Finding] = []
        self.wants_detail = False
        self._cases = self._tried = 0
        self._causes: set[object] = set()  # of the errors so far

    def receive(self, log: BatchLog) -> None:
        """Take a loader's log of a batch, or that of a transfer hook."""
        self._waiting.setdefault(log.origin, []).append(log)
        # Batches that raise never reach the end of a step.
        of_loader = [origin for origin in self._waiting if origin[:2] == log.origin[:2]]
        for origin in of_loader[:-_MOST_WAITING]:
            self._judge(origin)

    def end_step(self) -> None:
        """Judge the batch that has just been through the transfer hooks, and any before it."""
        waiting = list(self._waiting)
        hooked = [at for at, origin in enumerate(waiting) if self._waiting[origin][-1].follows]
        for origin in waiting[: hooked[-1] + 1] if hooked else waiting:
            self._judge(origin)

    def end_epoch(self) -> None:
        for origin in list(self._waiting):
            self._judge(origin)

    def replace(self, logs: list[BatchLog]) -> None:
        """Judge a suspect by the records of its second making."""
        logs[0].passed_over = self.suspects.pop(logs[0].origin)[0].passed_over
        self._see(logs)

    def finish(self) -> None:
        """Put the verdicts into the run, from where `check()` and the capture file take them."""
        self.end_epoch()
        while self.suspects:
            self._see(self.suspects.pop(next(iter(self.suspects))))
        self._store.run.judgements = (self._checker.conclude(),)

    def _judge(self, origin: Origin) -> None:
        logs = self._waiting.pop(origin)
        if any(log.faulty for log in logs) and self._tried < _MOST_TRIED:
            self._look_for_errors(logs)
        if logs[0].screen:
            self._store.run.count(logs[0])
        if logs[0].screen and logs[0].screen.is_suspect and len(self.suspects) < _MOST_SUSPECTS:
            self.suspects[origin] = logs
        else:
            self._see(logs)

    def _see(self, logs: list[BatchLog]) -> None:
        try:
            if batch := self._trace_of(logs):
                self._checker.see(batch)
        finally:
            if logs[0].screen:
                self._keep_identities(logs[0])
            else:
                self._store_logs(logs)
                before, self._cases = self._cases, self._checker.cases_gathered
                self.wants_detail |= self._cases > before

    def _trace_of(self, logs: list[BatchLog]) -> BatchTrace | None:
        parts = [(log, range(log.size)) for log in logs if log.size or log.screen]
        return BatchTrace(parts, self._roles) if parts else None

    def _look_for_errors(self, logs: list[BatchLog]) -> None:
        self._tried += 1
        context = CheckContext(self._store.run)
        context.readings.update(self._context.readings)
        checker = Checker(context, [rule for rule in all_rules() if rule.is_sure_at_once])
        if batch := self._trace_of(logs):
            checker.see(batch)
        for verdict in checker.conclude().verdicts:
            if verdict.severity == "error" and (cause := (*verdict[:5], verdict.line)) not in self._causes:
                self._causes.add(cause)
                self.errors.append(finding_of(verdict._replace(judged=0), Selection(self._store)))

    def _keep_identities(self, log: BatchLog) -> None:
        """All that stays of a screened batch is who its samples were."""
        run, loader = self._store.run, log.origin[:2]
        self._store.enter_in_ledger(log)
        run.notes.update(dict.fromkeys((*log.notes, *log.untraced)))
        if loader[0] in HELD_OUT and any(log.sources) and not self._context.fact(loader, "stream"):
            names = run.sources.setdefault(loader, {})
            pairs = zip(log.indices, log.sources, strict=True) if len(names) < _MOST_SOURCES else ()
            names.update((index, source) for index, source in pairs if source and type(index) is int)

    def _store_logs(self, logs: list[BatchLog]) -> None:
        """Keep the values of a split's first samples, and later those of the first examples of each fault."""
        split = logs[0].origin.split
        is_early = self._samples.get(split, 0) < _SAMPLES_WITH_VALUES and self._store.room_for_values > 0
        self._samples[split] = self._samples.get(split, 0) + (0 if logs[0].follows else len(logs[0].indices) or 1)
        examples, self._context.examples[:] = list(self._context.examples), []
        for log in logs:
            kept = dataclasses.replace(log, values=log.values if is_early else {}, out_of_room=False)
            if examples and not is_early:
                entries = [entry for sample in examples for its_log, entry in sample.logged if its_log is log]
                slots = {slot for entry in entries for slot in (entry.given_slot, entry.slot)}
                kept.values, kept.suspect = {slot: one for slot, one in log.values.items() if slot in slots}, True
            # A rule may still hold the trace, which holds the log.
            log.values = {}
            self._store.add(kept, with_values=bool(kept.values))
