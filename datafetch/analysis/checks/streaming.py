"""Run the rules on a scan's batches as they arrive, so that every sample is judged and few values are kept."""

from __future__ import annotations

import dataclasses

from datafetch.analysis.checks.checker import Checker
from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.lineage.traces import BatchTrace
from datafetch.analysis.rules import all_rules
from datafetch.records.log import BatchLog, Origin
from datafetch.records.store import Store

# The values of so many samples of each split are kept, for the report and for judging again with other roles.
_SAMPLES_WITH_VALUES = 256
# A loader of the user's own may fetch so many batches before the first of them meets the transfer hooks.
_MOST_WAITING = 2


class StreamingJudge:
    """Stands between a scan and its store. It holds a batch's logs until the batch is complete, and then judges it."""

    def __init__(self, store: Store) -> None:
        self._store, self._roles = store, dict(store.run.roles)
        self._context = CheckContext(store.run)
        self._checker = Checker(
            self._context, [rule for rule in all_rules() if rule.gathers or not rule.compares_ranks]
        )
        self._waiting: dict[Origin, list[BatchLog]] = {}
        self._samples: dict[str, int] = {}  # by split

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

    def finish(self) -> None:
        """Put the verdicts into the run, from where `check()` and the capture file take them."""
        self.end_epoch()
        self._store.run.judgements = (self._checker.conclude(),)

    def _judge(self, origin: Origin) -> None:
        logs = self._waiting.pop(origin)
        try:
            if parts := [(log, range(log.size)) for log in logs if log.size]:
                self._checker.see(BatchTrace(parts, self._roles))
        finally:
            self._store_logs(logs)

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
