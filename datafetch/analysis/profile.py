"""Where the time of loading goes, and whether the loop waits for it."""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from datafetch.analysis.forecast import Pace, verdict_of
from datafetch.analysis.result import Result
from datafetch.records.entry import Entry, OpInfo
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.records.stages import LOAD
from datafetch.values.plain import jsonable

DECODE, TRANSFER = "decode (lazy images)", "transfer"
_SLOWEST = 3
_PHASES = {
    "init": "constructor",
    "loader_init": "making loaders",
    "worker_init": "starting workers",
    "first_batch": "first batch",
}


@dataclass(frozen=True)
class Row:
    """The time of one op, or of a stage's own code, without the ops inside it. Times are in seconds.

    Attributes:
        op: The op's name and place, or the name of the stage.
        split: The split whose loader ran it.
        stage: The stage that it belongs to.
        share: Its part of the time of all rows, from 0 to 1.
        total: The time of all its calls, without what first calls cost beyond the usual.
        calls: The number of calls.
        median: The median time of a call, among the kept records.
        p95: The 95th percentile of that time.
        slowest: The index, source and time of up to three samples that took longest.
    """

    op: str
    split: str
    stage: str
    share: float
    total: float
    calls: int
    median: float
    p95: float
    slowest: list[tuple[Any, str | None, float]]


@dataclass(frozen=True)
class Profile(Result):
    """Where the time of loading goes, and whether the loop waits for it. `Capture.profile` returns one.

    Attributes:
        ops: A `Row` for each op, slowest first. Loading, lazy decoding, collation and transfer have rows too.
        wait_share: The part of the loop's time that it spent waiting for batches, from 0 to 1.
        verdict: The conclusion, in a few sentences.
        speedups: An upper bound on the factor by which each suggested change speeds the loop up. Steps are timed on
        the host, so a device that runs asynchronously may allow less.
        startup: The seconds spent before the first batch, by phase, and the extra cost of the ops' first calls.
        overhead: The seconds that datafetch itself took. They are in no row.
        straggler: The rank whose batches take at least 1.3 times as long as the others', or `None`.
        notes: What could not be seen or kept.
    """

    ops: list[Row]
    wait_share: float
    verdict: str
    speedups: dict[str, float] = field(default_factory=dict)
    startup: dict[str, float] = field(default_factory=dict)
    overhead: float = 0.0
    straggler: int | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the profile as JSON types."""
        found: dict[str, Any] = jsonable(asdict(self))
        return found


@dataclass
class _Times:
    """The times of the calls that make up one row."""

    first: array[float] = field(default_factory=lambda: array("d"))  # each worker's first call of an epoch
    steady: array[float] = field(default_factory=lambda: array("d"))
    slowest: list[tuple[float, int, Any, str | None]] = field(default_factory=list)
    dropped: float = 0.0
    dropped_calls: int = 0

    def add(self, seconds: float, is_first: bool, log: BatchLog, sample: int | None) -> None:
        (self.first if is_first else self.steady).append(seconds)
        is_slow = len(self.slowest) < _SLOWEST or seconds > self.slowest[0][0]
        if is_slow and sample is not None and sample < len(log.indices):
            # A first call may be slow for being first, so it ranks below every other.
            slow = (
                0.0 if is_first else seconds,
                len(self.steady) + len(self.first),
                log.indices[sample],
                log.source_of(sample),
            )
            (heapq.heappush if len(self.slowest) < _SLOWEST else heapq.heappushpop)(self.slowest, slow)

    @property
    def typical(self) -> np.ndarray:
        return np.array(self.steady or self.first or [self.dropped / max(1, self.dropped_calls)])

    @property
    def first_cost(self) -> float:
        """The time that the first calls took beyond that of usual calls."""
        return max(0.0, sum(self.first) - len(self.first) * float(self.typical.mean()))


def _name(stage: str, op: OpInfo | None) -> str:
    return op.label if op else stage


def profile_of(selection: Selection) -> Profile:
    """Compute the profile of some records. Shares include the batches that were dropped for the budget."""
    times: dict[tuple[str, str, str], _Times] = defaultdict(_Times)
    paces: dict[tuple[str, int | None, int], Pace] = {}
    run, seen, ours = selection.store.run, set[object](), 0.0
    for log, positions in selection.records.parts:
        origin, entries = log.origin, log.entries
        ours += log.timing.ours + log.timing.ours_after
        key = (origin.split, origin.loader, origin.rank)
        if not log.follows:
            (paces.get(key) or paces.setdefault(key, Pace(origin.split, run.facts.get(key[:2], {})))).add(log)
        for name, stage, seconds, sample in _parts(log, [entries[position] for position in positions]):
            call = (name, stage, origin[:3], origin.rank, log.worker)
            times[origin.split, stage, name].add(seconds, call not in seen, log, sample)
            seen.add(call)
    for (split, loader), total in selection.dropped().items():
        ours += total.ours
        parts = [(_name(row.stage, row.op), row.stage, row.own, row.calls) for row in total.rows]
        parts += [(DECODE, LOAD, row.decode, row.calls) for row in total.rows] + [
            (TRANSFER, TRANSFER, total.transfer, total.batches)
        ]
        for name, stage, seconds, calls in parts:
            if seconds:
                times[split, stage, name].dropped += seconds
                times[split, stage, name].dropped_calls += calls
        if pace := next((pace for key, pace in paces.items() if key[:2] == (split, loader)), None):
            pace.dropped_wait, pace.dropped_step = total.wait, total.step
    rows = _rows(times)
    startup = {_PHASES.get(name, name): seconds for name, seconds in run.phases.items() if seconds >= 1e-3}
    if (first_calls := sum(one.first_cost for one in times.values())) >= 1e-3:
        startup["first calls of ops"] = first_calls
    wait, loop = (sum(getattr(pace, what) for pace in paces.values()) for what in ("waited", "looped"))
    verdict, speedups, straggler = verdict_of(paces, [(row.split, row.op, row.stage, row.total) for row in rows])
    notes = [note for note in selection.notes() if "values of" not in note]
    return Profile(rows, wait / loop if loop else 0.0, verdict, speedups, startup, ours, straggler, notes)


def _parts(log: BatchLog, entries: list[Entry]) -> list[tuple[str, str, float, int | None]]:
    """Return the row name, stage, seconds and sample position of each timed piece of work in a batch."""
    parts = [
        (_name(entry.stage, entry.op), entry.stage, entry.own, entry.sample) for entry in entries if entry.duration
    ]
    parts += [(DECODE, LOAD, entry.decode, entry.sample) for entry in entries if entry.decode]
    return parts + ([(TRANSFER, TRANSFER, log.timing.transfer, None)] if log.timing.transfer else [])


def _rows(times: dict[tuple[str, str, str], _Times]) -> list[Row]:
    totals = {key: sum(one.steady) + sum(one.first) - one.first_cost + one.dropped for key, one in times.items()}
    whole, rows = sum(totals.values()) or 1.0, []
    for (split, stage, name), one in times.items():
        total, calls = totals[split, stage, name], len(one.first) + len(one.steady) + one.dropped_calls
        median, p95 = map(float, np.percentile(one.typical, (50, 95)))
        slowest = [
            (index, source, seconds) for seconds, _, index, source in sorted(one.slowest, reverse=True) if seconds
        ]
        rows.append(Row(name, split, stage, total / whole, total, calls, median, p95, slowest))
    return sorted(rows, key=lambda row: -row.total)
