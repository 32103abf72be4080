"""A capture in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.values.plain import jsonable

Span = tuple[str, str, float, float, dict[str, Any]]  # track, name, start, end, arguments


def trace_of(selection: Selection) -> str:
    by_rank: dict[int, list[Span]] = {}
    for log, positions in selection.records.parts:
        by_rank.setdefault(log.origin.rank, []).extend(_spans(log, positions))
    for log, positions in selection.statements.parts:
        by_rank.setdefault(log.origin.rank, []).extend(_statement_spans(log, positions))
    events: list[dict[str, Any]] = []
    for rank, spans in by_rank.items():
        # Ranks may be on machines whose clocks have nothing in common.
        zero, process = min((span[2] for span in spans), default=0.0), rank + 1
        tracks = {track: number for number, track in enumerate(sorted({span[0] for span in spans}), 1)}
        events.append({"ph": "M", "name": "process_name", "pid": process, "tid": 0, "args": {"name": f"rank {rank}"}})
        events += [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": tid, "args": {"name": track}}
            for track, tid in tracks.items()
        ]
        for track, name, start, end, arguments in sorted(spans, key=lambda span: (span[2], -span[3])):
            begins, ends = round((start - zero) * 1e6, 3), round((end - zero) * 1e6, 3)
            where = {"pid": process, "tid": tracks[track], "ts": begins, "dur": round(ends - begins, 3)}
            events.append({"ph": "X", "name": name, **where, "args": jsonable(arguments)})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _spans(log: BatchLog, positions: Sequence[int]) -> Iterator[Span]:
    timing, track = log.timing, _track(log)
    if timing.asked:
        yield "consumer", f"wait for {_loader(log)} batch", timing.asked, timing.asked + timing.wait, _about(log, None)
    if timing.making:
        yield track, f"make batch {log.origin.batch}", timing.start, timing.start + timing.making, _about(log, None)
    ends = _ends(log.entries)
    for position in positions:
        entry = log.entries[position]
        if entry.duration:
            name = entry.op.label if entry.op else entry.stage
            yield track, name, entry.start, ends[position], _about(log, entry.sample)


def _statement_spans(log: BatchLog, positions: Sequence[int]) -> Iterator[Span]:
    """Spans of one track must nest, but a stage may end inside a statement, and those of a folded loop overlap."""
    statements = log.statements
    for entry in (statements[position] for position in positions):
        assert entry.line is not None
        assert entry.statement is not None
        runs, place = entry.statement.runs, entry.line.place
        track = f"{_track(log)}, loop at {place}" if runs > 1 else f"{_track(log)}, lines"
        about = _about(log, entry.sample) | {"line": place, "runs": runs, "seconds": entry.duration}
        yield track, entry.line.text, entry.start, entry.stop, about


def _loader(log: BatchLog) -> str:
    return f"{log.origin.split} {log.origin.loader}" if log.origin.loader else log.origin.split


def _track(log: BatchLog) -> str:
    return "consumer" if log.worker is None or log.follows else f"{_loader(log)} worker {log.worker}"


def _about(log: BatchLog, sample: int | None) -> dict[str, Any]:
    about = {"split": log.origin.split, "epoch": log.origin.epoch, "batch": log.origin.batch}
    if sample is None or sample >= len(log.indices):
        return about
    return about | {"index": log.indices[sample], "source": log.source_of(sample)}


def _ends(entries: Sequence[Entry]) -> list[float]:
    """When each entry's span ends.

    A duration leaves our own work out, but a span must still enclose those inside it, and end before the next.
    """
    ends: list[float] = []
    for at, entry in enumerate(entries):
        end = entry.start + entry.duration
        if at and entries[at - 1].start >= entry.start:
            end = max(end, ends[-1])
        following = entries[at + 1].start if at + 1 < len(entries) else 0.0
        ends.append(min(end, following) if following > entry.start else end)
    return ends
