"""Keep batches at hand until their loss is known, and make records of those that went wrong."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from datafetch.ops.graph import OpGraph
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records.entry import Entry
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import LIGHT, STATS, BatchLog, Origin
from datafetch.records.stages import COLLATE, PER_BATCH, PER_SAMPLE
from datafetch.values.aliases import aliased
from datafetch.values.fingerprints import batch_fingerprint

# The batches that wait for their loss are at most so many, and take at most this share of the budget.
_MOST_HELD, _FEWEST_HELD, _HELD_SHARE = 16, 2, 0.5
_ONLY_BATCH = "Only the finished batch was seen. A replay of its step shows the samples."


class HeldBatches:
    """The latest training batches. They are not copied, since that would cost every step."""

    def __init__(self) -> None:
        self._held: OrderedDict[Origin, tuple[Any, int]] = OrderedDict()  # each with its bytes

    def hold(self, origin: Origin, batch: Any, budget: int, *, is_in_use: bool) -> None:
        """Few are held until losses show that this `is_in_use`, as a worker's batch takes shared memory and files."""
        self.release(origin)
        held, most = self._held, _MOST_HELD if is_in_use else _FEWEST_HELD
        held[origin] = aliased(batch)
        while len(held) > most or sum(size for _, size in list(held.values())) > budget * _HELD_SHARE:
            held.popitem(last=False)

    def release(self, origin: Origin) -> Any:
        """Return a batch, if it is held. Let go of it and of its loader's earlier ones, which the loop has skipped."""
        batch = None
        for one in [one for one in list(self._held) if one[:2] == origin[:2]] if origin in self._held else ():
            batch, _ = self._held.pop(one)
            if one == origin:
                break
        return batch


def log_of_repair(entry: JournalEntry, batch: Any, stage: str) -> BatchLog:
    """The record of a transfer hook that has made a batch finite."""
    recorder, indices = Recorder(RecordRequest(STATS), OpGraph()), entry.indices
    recorder.repeat(stage, None, batch)
    unknown = [None] * len(indices)
    return recorder.finish(
        origin=entry.origin, follows=True, indices=indices, sources=unknown, fingerprints=unknown, finite=True
    )


def log_of_suspect(
    entry: JournalEntry, batch: Any, sources: Sequence[str | None], room: int, stage: str, *, is_spike: bool
) -> BatchLog:
    """The records of a batch that is not finite or `is_spike`, made afterwards from its final value."""
    recorder, indices = Recorder(RecordRequest(LIGHT, room), OpGraph()), entry.indices
    if not entry.is_detailed:
        recorder.entries += [Entry(PER_SAMPLE, None, sample, note=_ONLY_BATCH) for sample in range(len(indices))]
    stage = stage or (PER_BATCH if entry.is_detailed else COLLATE)
    if batch is None:
        recorder.entries.append(Entry(stage, None, None, note="Not copied: it was no longer at hand."))
    elif is_spike and batch_fingerprint(batch)[0] != entry.fingerprint:
        recorder.entries.append(Entry(stage, None, None, note="Not copied: the step had changed it in place."))
    else:
        recorder.repeat(stage, None, batch)
        recorder.guard(recorder.add_statistics, len(recorder.entries) - 1, batch)
    # It follows the journal's entry, which has counted the batch already.
    return recorder.finish(
        origin=entry.origin,
        follows=True,
        worker=entry.worker,
        indices=indices,
        sources=list(sources),
        fingerprints=[None] * len(indices),
        finite=None if is_spike else False,
        suspect=is_spike,
    )
