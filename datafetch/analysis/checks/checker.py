"""Feed batches to the rules, and keep count of how much they saw."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from datafetch.analysis.checks.context import CheckContext
from datafetch.analysis.checks.rule import Rule
from datafetch.analysis.checks.wording import field_name
from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey
from datafetch.interrupts import faults
from datafetch.records.log import PROBE, STATS
from datafetch.records.verdicts import Coverage, Judgement, Verdict
from datafetch.values.walk import name_of

# How the reason begins for which a rule that raised was skipped.
FAILED = "failed, by a fault in datafetch: "
# Without statistics a field's role follows from its type and shape, which a few batches show.
_BATCHES_FOR_ROLES = 16
# Keys that differ from sample to sample must not grow the list of roles without end.
_MOST_FIELDS = 256
# No rule needs more samples with a fault than this to be sure of it.
_ENOUGH_CASES = 300


@dataclass
class _Seen:
    """Counts for one loader."""

    first_epoch: int
    batches: int = 0
    samples: int = 0
    with_statistics: int = 0
    with_values: int = 0
    passed_over: int = 0  # samples that only the rules for every epoch saw
    roles: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    screened: int = 0  # samples that were not recorded in detail
    out_of_room: int = 0  # batches whose values were not all copied
    cut: str | None = None  # where the summary of a sample was first cut short
    unread: str | None = None  # a sentence on the first field whose numbers could not be read
    failure: str | None = None


class Checker:
    """One pass of some rules over the data. A fault in one rule stops that rule only, and is reported.

    With `most_samples`, the rules that look at one epoch stop after so many samples of a loader.
    """

    def __init__(self, context: CheckContext, rules: Iterable[type[Rule]], most_samples: int | None = None) -> None:
        self._context, self._most_samples = context, most_samples
        self._rules = [rule(context) for rule in rules]
        self._broken: dict[Rule, str] = {}
        self._seen: dict[LoaderKey, _Seen] = {}
        self._rank = 0

    def see(self, batch: BatchTrace) -> None:
        """Judge a batch. Its values are not needed afterwards."""
        origin, self._rank = batch.origin, batch.origin.rank
        seen = self._seen.setdefault(batch.loader, _Seen(origin.epoch))
        has_room = self._most_samples is None or seen.samples < self._most_samples
        is_for_all = origin.epoch == seen.first_epoch and has_room
        self._context.is_screened = batch.screen is not None
        self._context.passed_over[batch.loader] += 0 if batch.screen else batch.logs[0].passed_over
        with np.errstate(all="ignore"):
            for rule in self._rules:
                if (is_for_all or rule.every_epoch) and rule not in self._broken:
                    try:
                        if batch.screen:
                            rule.screen(batch, batch.screen)
                        elif batch.depth >= rule.depth:
                            rule.ran |= rule.is_satisfied_by(batch)
                            rule.see(batch)
                    except faults() as error:
                        self._broken[rule] = repr(error)
            self._count(batch, seen, is_for_all)
        batch.release()

    @property
    def cases_gathered(self) -> int:
        """How many samples the rules hold as evidence. While this grows, a scan records more in detail."""
        return sum(min(len(one.samples), _ENOUGH_CASES) for table in self._context.tables for one in table)

    def _count(self, batch: BatchTrace, seen: _Seen, is_for_all: bool) -> None:
        if batch.logs[0].follows:
            return
        size = len(batch.logs[0].indices if batch.screen else batch.samples)
        if not batch.origin.sanity:
            self._context.epoch_sizes[batch.loader, batch.origin.epoch] += size
        if batch.depth >= PROBE and batch.origin.epoch != seen.first_epoch:
            return  # a scan's second epoch repeats samples that have been counted
        seen.batches += 1
        seen.samples += size
        if batch.screen:
            seen.screened += size
            return
        seen.out_of_room += self._context.is_streaming and any(log.out_of_room for log in batch.logs)
        if batch.depth >= STATS and not is_for_all:
            seen.passed_over += size
        elif batch.depth >= STATS:
            seen.with_statistics += size
            seen.with_values += sum(
                all(entry.slot in log.values for log, entry in sample.logged if entry.summary)
                for sample in batch.samples
            )
        if seen.batches <= _BATCHES_FOR_ROLES or (batch.depth >= STATS and is_for_all):
            try:
                self._note_fields(batch, seen)
            except faults() as error:
                seen.failure = repr(error)

    def _note_fields(self, batch: BatchTrace, seen: _Seen) -> None:
        """The roles of the first sample's fields, and of those that collation added under a name of their own."""
        first = next(iter(batch.finished), None)
        kinds = dict(first.reading.kinds) if first else {}
        if first:
            self._context.readings[batch.loader] = first.reading
        if batch.delivered:
            added = [one.path for one in batch.delivered.fields if one.path not in kinds]
            added = [path for path in added if not first or (path and all(isinstance(key, str) for key in path))]
            kinds |= {path: batch.delivered.reading.kinds[path] for path in added}
        for path, kind in kinds.items():
            if path[-1:] != ("...",) and (len(seen.roles) < _MOST_FIELDS or name_of(path) in seen.roles):
                seen.roles[name_of(path)][kind.role] += 1
        for one in first.fields if first else ():
            if one.type == "..." and not seen.cut:
                seen.cut = f"{one.name} ({(one.note or '').removeprefix('cut short: ')})"
            elif (
                one.type != "..." and one.note and one.fingerprint is None and batch.depth >= STATS and not seen.unread
            ):
                seen.unread = f"{field_name(one.path)} was not judged ({one.note})."

    def conclude(self) -> Judgement:
        verdicts: list[Verdict] = []
        skipped, self._context.is_screened = {}, False
        for table in self._context.tables:
            table.settle()
        for rule in self._rules:
            try:
                with np.errstate(all="ignore"):
                    verdicts += [] if rule in self._broken else rule.conclude()
            except faults() as error:
                self._broken[rule] = repr(error)
            if rule in self._broken:
                skipped[rule.code] = FAILED + self._broken[rule]
            elif not rule.ran:
                skipped[rule.code] = f"needs {rule.needs}"
        coverage = tuple(self._coverage(loader, seen) for loader, seen in self._seen.items() if seen.batches)
        return Judgement(self._rank, tuple(verdicts), coverage, skipped)

    def _coverage(self, loader: LoaderKey, seen: _Seen) -> Coverage:
        limits = [limit for rule in self._rules if (limit := rule.limit(loader))]
        if seen.cut:
            limits.append(f"samples are too large to describe whole. In {seen.cut}, only NaN and inf were looked for.")
        if seen.unread:
            limits.append(seen.unread)
        if seen.failure:
            limits.append(f"the roles of the fields could not be told, by a fault in datafetch: {seen.failure}")
        if self._context.is_streaming:
            limits += self._limits_of_scan(loader, seen)
        if seen.passed_over:
            limits.append(
                f"the rules for faults in values judged the first {seen.with_statistics:,} samples of one epoch, and "
                f"not the {seen.passed_over:,} after them. scan() judges every sample."
            )
        roles = {name: votes.most_common(1)[0][0] for name, votes in seen.roles.items()}
        counts = seen.batches, seen.samples, seen.with_statistics, seen.with_values
        return Coverage(*loader, *counts, roles, tuple(limits), seen.screened)

    def _limits_of_scan(self, loader: LoaderKey, seen: _Seen) -> Iterator[str]:
        _, ran_out = self._context.run.lengths.get((*loader, seen.first_epoch, self._rank), (0, True))
        if not ran_out:
            yield f"the scan stopped after {seen.batches:,} batches. Any further ones were not judged."
        if seen.out_of_room:
            yield (
                f"{seen.out_of_room:,} batches were too large to copy whole, so some of their samples were judged by "
                "their statistics only. A larger budget or fewer workers makes room."
            )
