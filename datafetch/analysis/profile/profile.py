"""Where the time of loading goes, and whether the loop waits for it."""

from __future__ import annotations

import heapq
from array import array
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from datafetch.analysis.checks.findings import Finding
from datafetch.analysis.checks.wording import folders_to_name
from datafetch.analysis.profile.causes import causes_of
from datafetch.analysis.profile.pace import Pace, verdict_of
from datafetch.analysis.result import Result
from datafetch.pickling import stored
from datafetch.records.entry import Entry, Line, OpInfo
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.records.stages import LOAD, function_of
from datafetch.values.plain import jsonable

DECODE, TRANSFER = "decode (lazy images)", "transfer"
_SLOWEST = 3
_LONGEST_QUOTE = 60
_PHASES = {
    "init": "constructor",
    "loader_init": "making loaders",
    "worker_init": "starting workers",
    "first_batch": "first batch",
}


@stored
@dataclass(frozen=True)
class Row:
    """The time of one op, stage or statement, without the ops and statements inside it. Times are in seconds.

    An op's or a stage's row includes its own statements. For a statement, all runs for one sample count as one call.

    Attributes:
        op: The op's name and place, the name of the stage, or the text of the statement.
        split: The split whose loader ran it.
        stage: The stage that it belongs to.
        share: Its part of the time of all ops and stages, from 0 to 1.
        total: The time of all its calls, without what first calls cost beyond the usual.
        calls: The number of calls.
        median: The median time of a call, among the kept records.
        p95: The 95th percentile of that time.
        slowest: The index, source and time of up to three samples that took longest.
        line: `<file>:<number>` of a statement, and otherwise `None`.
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
    line: str | None = None


@stored
@dataclass(frozen=True)
class Profile(Result):
    """Where the time of loading goes, and whether the loop waits for it. `Capture.profile` returns one.

    Attributes:
        ops: A `Row` for each op, slowest first. Loading, lazy decoding, collation and transfer have rows too.
        wait_share: The part of the loop's time that it spent waiting for batches, from 0 to 1.
        verdict: The conclusion, in a few sentences.
        findings: Why loading is slow, where a cause was seen: `repeated-work`, `wasted-work`, `slow-copy` or
            `row-by-row`.
        startup: The seconds spent before the first batch, by phase, and the extra cost of the ops' first calls.
        overhead: The seconds that datafetch itself took. They are in no row.
        straggler: The rank whose batches take at least 1.3 times as long as the others', or `None`.
        notes: What could not be seen or kept.
        lines: A `Row` for each statement of your own code, slowest first. It is empty unless lines were recorded.
    """

    ops: list[Row]
    wait_share: float
    verdict: str
    findings: list[Finding] = field(default_factory=list)
    startup: dict[str, float] = field(default_factory=dict)
    overhead: float = 0.0
    straggler: int | None = None
    notes: list[str] = field(default_factory=list)
    lines: list[Row] = field(default_factory=list)
    _folders = 1  # how many folders tell the samples' files apart. It is no field, and so in no dict or comparison

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"lines": [], "findings": []} | state)  # earlier versions pickled none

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
    def total(self) -> float:
        return sum(self.steady) + sum(self.first) - self.first_cost + self.dropped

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
    for key, journalled in selection.steps.totals.items():
        if key in paces:
            paces[key].dropped_wait += journalled.wait
            paces[key].dropped_step += journalled.busy
    rows = _rows(times)
    startup = {_PHASES.get(name, name): seconds for name, seconds in run.phases.items() if seconds >= 1e-3}
    if (first_calls := sum(one.first_cost for one in times.values())) >= 1e-3:
        startup["first calls of ops"] = first_calls
    wait, loop = (sum(getattr(pace, what) for pace in paces.values()) for what in ("waited", "looped"))
    lines, outside_ops = _lines(selection, sum(row.total for row in rows))
    verdict, straggler = verdict_of(paces, _suspects(rows, outside_ops), selection.incidents())
    notes = [note for note in selection.notes() if "values of" not in note]
    causes = causes_of(selection)
    profile = Profile(rows, wait / loop if loop else 0.0, verdict, causes, startup, ours, straggler, notes, lines)
    vars(profile)["_folders"] = max((folders_to_name(selection.store.logs, key) for key in run.facts), default=1)
    return profile


def _parts(log: BatchLog, entries: list[Entry]) -> list[tuple[str, str, float, int | None]]:
    """Return the row name, stage, seconds and sample position of each timed piece of work in a batch."""
    parts = [
        (_name(entry.stage, entry.op), entry.stage, entry.own, entry.sample) for entry in entries if entry.duration
    ]
    parts += [(DECODE, LOAD, entry.decode, entry.sample) for entry in entries if entry.decode]
    return parts + ([(TRANSFER, TRANSFER, log.timing.transfer, None)] if log.timing.transfer else [])


def _rows(times: dict[tuple[str, str, str], _Times]) -> list[Row]:
    whole = sum(one.total for one in times.values())
    rows = [_row(name, split, stage, one, one.total, whole) for (split, stage, name), one in times.items()]
    return sorted(rows, key=lambda row: -row.total)


def _row(name: str, split: str, stage: str, times: _Times, total: float, whole: float, line: str | None = None) -> Row:
    calls = len(times.first) + len(times.steady) + times.dropped_calls
    median, p95 = map(float, np.percentile(times.typical, (50, 95)))
    slowest = [(index, source, seconds) for seconds, _, index, source in sorted(times.slowest, reverse=True) if seconds]
    return Row(name, split, stage, min(total / (whole or 1.0), 1.0), total, calls, median, p95, slowest, line)


def _lines(selection: Selection, whole: float) -> tuple[list[Row], list[Row]]:
    """The rows of all statements, slowest first, and those of the statements that run in no op's body."""
    times: dict[tuple[str, Line], _Times] = defaultdict(_Times)
    examples: dict[tuple[str, Line], Entry] = {}
    first_calls: dict[object, object] = {}
    repeated = set[tuple[str, str]]()  # the splits and functions that had calls besides first ones
    for log, positions in selection.statements.parts:
        origin, statements = log.origin, log.statements
        by_call: dict[tuple[Line, int | None], float] = defaultdict(float)
        for entry in (statements[position] for position in positions):
            assert entry.line is not None
            by_call[entry.line, entry.sample] += entry.own
            examples.setdefault((origin.split, entry.line), entry)
        for (line, sample), seconds in by_call.items():
            function, call = function_of(examples[origin.split, line].stage), (origin.batch, sample)
            is_first = (
                first_calls.setdefault((function, sample is None, origin[:3], origin.rank, log.worker), call) == call
            )
            times[origin.split, line].add(seconds, is_first, log, sample)
            repeated.update(() if is_first else [(origin.split, function)])
    scales, rows = _scales(selection), {}
    for (split, line), one in times.items():
        stage = examples[split, line].stage
        # What runs for the first sample alone, such as the opening of a database, is start-up, as it is for ops.
        is_start_up = not one.steady and (split, function_of(stage)) in repeated
        total = 0.0 if is_start_up else one.total * scales.get(split, 1.0)
        rows[split, line] = _row(line.text, split, stage, one, total, whole, line.place)
    order = sorted(rows, key=lambda key: -rows[key].total)
    return [rows[key] for key in order], [rows[key] for key in order if examples[key].op is None]


def _scales(selection: Selection) -> dict[str, float]:
    """For each split, how many batches there were for each one whose statements the budget had room for."""
    if not (selection.store.dropped or selection.store.statement_room.dropped_batches):
        return {}
    batches = Counter(log.origin.split for log, _ in selection.records.parts if not log.follows)
    for (split, _), total in selection.dropped().items():
        batches[split] += total.batches
    traced = Counter(origin.split for origin in {log.origin for log, _ in selection.statements.parts})
    return {split: max(batches[split] / count, 1.0) for split, count in traced.items()}


def _suspects(rows: list[Row], lines: list[Row]) -> list[tuple[str, str, str, float]]:
    """What the verdict may blame, slowest first: the ops, the statements outside them, and the rest of each stage."""
    found = [(row.split, f"{row.line} (`{_shortened(row.op)}`)", row.stage, row.total) for row in lines]
    explained: dict[tuple[str, str], float] = defaultdict(float)
    for row in lines:
        explained[row.split, function_of(row.stage)] += row.total
    minor: list[tuple[str, str, str, float]] = []
    # A statement's time includes any lazy decoding that it causes.
    for row in sorted(rows, key=lambda row: row.op == DECODE):
        key = row.split, function_of(row.stage)
        part = min(row.total, explained[key]) if row.op in (row.stage, DECODE) else 0.0
        explained[key] -= part
        # What is left of a stage that its lines mostly explain is the cost of timing them, and never to blame.
        (minor if part > row.total / 2 else found).append((row.split, row.op, row.stage, row.total - part))
    return [*sorted(found, key=lambda suspect: -suspect[3]), *minor]


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 1] + "…"
