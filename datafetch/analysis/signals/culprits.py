"""Narrow the blame from an op or a stage down to one of the statements that ran in it."""

from __future__ import annotations

from collections.abc import Callable

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import Maker
from datafetch.records.entry import Entry


def narrowed(trace: SampleTrace, entry: Entry, is_culprit: Callable[[Entry], object]) -> Maker:
    """The step of the first statement that fits within an op or a stage, or else that entry's own step."""
    # A stage's last statement, or the one that calls its first op, ends after the stage does.
    within = (one for one in trace.statements if one.start < entry.stop and one.op == entry.op)
    since = entry.start if entry.op else max((one.stop for one in trace.entries if _is_before(one, entry)), default=0)
    culprit = next((one for one in within if one.stop > since and is_culprit(one)), None)
    return Maker.of(culprit or entry)


def _is_before(other: Entry, stage: Entry) -> bool:
    return other.op is None and other.stop < stage.stop
