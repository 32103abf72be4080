"""Work out which sample each op was called for, where a dataset loads a whole batch in one call."""

from __future__ import annotations

from collections import Counter
from typing import Any

from datafetch.recording.recorder import OpCall, Recorder
from datafetch.records.entry import Entry
from datafetch.records.stages import LOAD
from datafetch.values.arrays import is_array
from datafetch.values.walk import leaves

_WHOLE_BATCH = "The dataset's __getitems__ returns a whole batch, so there are no records of single samples."
_UNATTRIBUTED = "Some ops ran on a whole batch inside __getitems__, before load_sample could be seen."


def attribute_ops(recorder: Recorder, samples: Any, count: int, then: str) -> None:
    """Rewrite the entries of a `__getitems__` call as those of its samples.

    `then` is the stage that the dataset's ops belong to, or empty if they are part of loading.
    """
    (*ops, whole), calls = recorder.entries, recorder.calls or []
    if not isinstance(samples, list) or len(samples) != count:
        if then:
            recorder.entries[:] = [*ops, whole._replace(stage=LOAD, own=0.0), whole]
        recorder.notes[_WHOLE_BATCH] = None
        return
    share = whole.own / max(count, 1)
    owned: list[list[OpCall]] = [[] for _ in samples]
    unowned = set(range(len(ops)))
    # An op that took the whole batch may itself have called others for each sample.
    for level in sorted({call.level for call in calls}):
        open_calls = [call for call in calls if call.level == level and unowned.issuperset(call.entries)]
        for call, owner in zip(open_calls, _owners(open_calls, samples), strict=True):
            if owner is not None:
                owned[owner].append(call)
                unowned -= set(call.entries)
    entries = [ops[at] for at in sorted(unowned)]
    for sample, (value, mine) in enumerate(zip(samples, owned, strict=True)):
        inside = [ops[at]._replace(sample=sample) for call in mine for at in call.entries]
        top = min((entry.depth for entry in inside), default=0)
        inside = [entry._replace(depth=entry.depth - top) for entry in inside]
        summary, slot, note = recorder.snapshotter.take(value, LOAD, then)
        output = Entry(LOAD, None, sample, 0, whole.start, share, share, None, summary, None, slot, note=note)
        if not then:
            entries += [*inside, output]
            continue
        if mine:
            summary, slot, note = mine[0].given
        duration = sum(entry.duration for entry in inside if not entry.depth)
        loaded = output._replace(summary=summary, slot=slot, note=note)
        entries += [loaded, *inside, output._replace(stage=then, duration=duration, own=0.0)]
    recorder.entries[:] = entries
    if unowned:
        recorder.notes[_UNATTRIBUTED] = None


def _owners(calls: list[OpCall], samples: list[Any]) -> list[int | None]:
    """The sample of each call: the one that holds the arrays that it returned, or else the one whose turn it was."""
    holders: dict[int, set[int]] = {}
    for sample, value in enumerate(samples):
        for _, leaf in leaves(value):
            if is_array(leaf):
                holders.setdefault(id(leaf), set()).add(sample)
    found = [set[int]().union(*(holders.get(id(leaf), ()) for _, leaf in leaves(call.output))) for call in calls]
    by_identity = [min(owners) if len(owners) == 1 else None for owners in found]
    totals, turns, by_turn = Counter(call.label for call in calls), Counter[str](), list[int | None]()
    for call in calls:
        by_turn.append(turns[call.label] if totals[call.label] == len(samples) else None)
        turns[call.label] += 1
    agree = all(known in (None, turn) for known, turn in zip(by_identity, by_turn, strict=True) if turn is not None)
    return [turn if known is None and agree else known for known, turn in zip(by_identity, by_turn, strict=True)]
