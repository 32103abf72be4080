"""The policy of level `auto`: a journal of every batch, paced detail, and the values of the batches that went wrong."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from datafetch.ops.graph import OpGraph
from datafetch.recording.file_names import FileNames
from datafetch.recording.pacing import MOST_DETAIL_BYTES, Pacer
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records.entry import Entry
from datafetch.records.log import LIGHT, BatchLog, Origin
from datafetch.records.pages import JournalEntry
from datafetch.records.stages import COLLATE, PER_BATCH, PER_SAMPLE
from datafetch.values.aliases import aliased
from datafetch.values.batch_print import batch_print

JOURNAL_ONLY = RecordRequest(journal=True)
NOT_FINITE, SPIKE = "were not finite", "made the loss jump"
# Of the batches that went wrong in one way, so many have records, and so many of those have values.
_MOST_KEPT, _MOST_WITH_VALUES = 256, 16
# The batches that wait for their loss are at most so many, and take at most this share of the budget.
_MOST_HELD, _FEWEST_HELD, _HELD_SHARE = 16, 2, 0.5
_ONLY_BATCH = "Only the finished batch was seen. A replay of its step shows the samples."


class _Held(NamedTuple):
    batch: Any
    size: int


class Flight:
    """What a session keeps between batches at level `auto`, besides the journal itself."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.pacers: dict[tuple[str, int | None, bool], Pacer] = defaultdict(Pacer)
        self._names: dict[tuple[str, int | None], tuple[FileNames, Any]] = {}  # each with its dataset
        self._held: OrderedDict[Origin, _Held] = OrderedDict()
        self._held_bytes = 0
        self._detail_bytes = Counter[object]()
        self._kept = Counter[str]()

    def pacer_of(self, origin: Origin) -> Pacer:
        return self.pacers[origin.split, origin.loader, origin.sanity]

    def admits(self, log: BatchLog) -> bool:
        """Count what some records cost, and say whether they are within the cap on detail."""
        pacer = self.pacer_of(log.origin)
        size = len(log.packed) + len(log.packed_statements) + sum(map(len, log.generators.values()))
        pacer.recorded(log.timing.ours, size, follows=log.follows)
        # Another fetcher or a hook may ask for the records of every batch.
        self._detail_bytes[log.origin[:2]] += size
        return self._detail_bytes[log.origin[:2]] < 2 * MOST_DETAIL_BYTES or bool(log.failures)

    def name_files(self, entry: JournalEntry, dataset: Any, *, only_new: bool) -> None:
        key = entry.origin[:2]
        if key not in self._names or self._names[key][1] is not dataset:
            self._names[key] = FileNames(dataset), dataset
        entry.names = self._names[key][0].of_entry(dataset, entry, only_new=only_new)

    def hold(self, origin: Origin, batch: Any, budget: int, *, is_in_use: bool) -> None:
        """Keep a batch at hand until its loss is known. It is not copied, since that would cost every step.

        Few are held until losses show that this `is_in_use`, as a worker's batch takes shared memory and descriptors.
        """
        self.release(origin)
        held = self._held[origin] = _Held(*aliased(batch))
        self._held_bytes += held.size
        while len(self._held) > (_MOST_HELD if is_in_use else _FEWEST_HELD) or self._held_bytes > budget * _HELD_SHARE:
            self._held_bytes -= self._held.popitem(last=False)[1].size

    def release(self, origin: Origin) -> Any:
        """Let go of a held batch and of those before it, and return it."""
        if origin not in self._held:
            return None
        # The loop has skipped the batches of this loader that came before.
        for one in [one for one in self._held if one[:2] == origin[:2]]:
            held = self._held.pop(one)
            self._held_bytes -= held.size
            if one == origin:
                break
        return held.batch

    def forget(self) -> None:
        """Let go of all batches and datasets."""
        self._held.clear()
        self._names.clear()
        self._held_bytes = 0

    def log_of(self, entry: JournalEntry, batch: Any, why: str, room: int, stage: str = "") -> BatchLog | None:
        """The records of a batch that went wrong, made afterwards from its final value, if that is still at hand."""
        self._kept[why] += 1
        if self._kept[why] > _MOST_KEPT:
            self._note(f"More than {_MOST_KEPT} batches {why}. The later ones are only in the journal.")
            return None
        if self._kept[why] > _MOST_WITH_VALUES:
            self._note(f"Only the first {_MOST_WITH_VALUES} batches that {why} have their values kept.")
            room = 0
        recorder, indices = Recorder(RecordRequest(LIGHT, room), OpGraph()), entry.indices
        if not entry.is_detailed:
            recorder.entries += [Entry(PER_SAMPLE, None, sample, note=_ONLY_BATCH) for sample in range(len(indices))]
        stage = stage or (PER_BATCH if entry.is_detailed else COLLATE)
        if batch is None:
            recorder.entries.append(Entry(stage, None, None, note="Not copied: it was no longer at hand."))
        elif why == SPIKE and batch_print(batch)[0] != entry.fingerprint:
            recorder.entries.append(Entry(stage, None, None, note="Not copied: the step had changed it in place."))
        else:
            recorder.repeat(stage, None, batch)
            recorder.guard(recorder.add_statistics, len(recorder.entries) - 1, batch)
        names, dataset = self._names.get(entry.origin[:2], (FileNames(None), None))
        # It follows the journal's entry, which has counted the batch already.
        return recorder.finish(
            origin=entry.origin,
            follows=True,
            worker=entry.worker,
            indices=indices,
            sources=[names.file_of(dataset, index) for index in indices],
            fingerprints=[None] * len(indices),
            finite=False if why == NOT_FINITE else None,
            suspect=why == SPIKE,
        )
