"""Record a batch that is made by code which we cannot step through, from the calls of its dataset and its ops."""

from __future__ import annotations

import inspect
import operator
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from datafetch.ops.description import name_of
from datafetch.ops.graph import OpGraph
from datafetch.recording.loading import BatchLoader
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.recording.worker_state import WorkerState
from datafetch.records.entry import Entry, Snapshot
from datafetch.records.stages import COLLATE, PER_BATCH, PER_SAMPLE

Call = Callable[..., Any]
OnCall = Callable[[Any, Call, tuple[Any, ...], dict[str, Any]], Any]


class CallRouter(Recorder):
    """Records nothing itself, but hands each outermost call of an op to a function."""

    def __init__(self, on_call: OnCall) -> None:
        super().__init__(RecordRequest(), OpGraph())
        self._on_call, self._process = on_call, os.getpid()

    def call_op(self, op: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A worker that was forked meanwhile has no one to report to. A stage of a stream is given a generator.
        if os.getpid() != self._process or not (args or kwargs) or (args and inspect.isgenerator(args[0])):
            return call(*args, **kwargs)
        return self._on_call(op, call, args, kwargs)


def record_op(
    recorder: Recorder, stage: str, op: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return `call(*args, **kwargs)`, and record it as an op of a stage whose output is still to come."""
    outputs: list[Any] = []
    recorder.record(recorder.run_stage, stage, None, lambda: outputs.append(recorder.call_op(op, call, args, kwargs)))
    recorder.guard(recorder.entries.pop)
    return outputs.pop()


class _Call(NamedTuple):
    op: int | None  # its id, or None for the dataset
    turn: int  # how many calls of the same op came before
    entries: range
    statements: range
    output: Any
    collates: bool


class InferredBatch(BatchLoader):
    """The records of one such batch. The n-th call of an op is taken for the n-th sample's.

    Only at the end is it known which ops were called once for each sample. The others are then given to the batch.
    `position` is that of the batch's first sample, for samples that come from no dataset and so have no index.
    """

    def __init__(self, state: WorkerState, request: RecordRequest, dataset: Any, position: int) -> None:
        # A sample that raises cannot be left out, since the code that asked for it is not ours.
        request = request._replace(tolerant=False)
        super().__init__(state, request, dataset, None, stream=None, position=position, is_batched=True)
        self._calls: list[_Call] = []
        self._turns = Counter[int | None]()
        self._latest: dict[int, Any] = {}  # each sample's value
        self._collating: list[Entry] = []  # the entries of the batch's ops, up to its collation and after it
        self._after: list[Entry] = []

    def on_call(self, op: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self.recorder
        value: Any = args[0] if args else kwargs
        is_loading = inspect.ismethod(op) and op.__self__ is self._dataset and op.__name__ == "__getitem__"
        key = None if is_loading else id(op)
        turn, has_loaded = self._turns[key], self._turns[None] > 0
        # What is given indices is about to load samples, and what runs ahead of the loading is not given samples.
        is_early = not is_loading and (_is_index(value) or (has_loaded and turn >= self._begun))
        if is_early or _is_indices(value):
            return call(*args, **kwargs)
        if is_loading and not has_loaded:
            self._forget()
        entries, statements = len(recorder.entries), len(self._statements)
        collates = isinstance(value, list | tuple) and len(value) == len(self._latest) > 0
        collates = collates and value[-1] is self._latest.get(len(value) - 1)
        if is_loading:
            output = recorder.record(self._load, value, call, *args)
        elif turn >= self._begun:
            output = recorder.record(self._load, self._position + turn, recorder.call_op, op, call, args, kwargs)
        else:
            output = recorder.record(recorder.run_stage, PER_SAMPLE, turn, recorder.call_op, op, call, args, kwargs)
        self._turns[key] += 1
        if not collates:
            self._latest[turn] = output
        made, lines = range(entries, len(recorder.entries)), range(statements, len(self._statements))
        self._calls.append(_Call(key, turn, made, lines, output, collates or "collate" in name_of(op).lower()))
        return output

    def samples(self, lengths: list[int]) -> list[Any]:
        """Sort the calls, once the batch is made and its fields have these lengths. Returns the finished samples."""
        if self._turns[None] == 0 and self._begun == 1 and 1 not in lengths:
            self._begun = 0
        values: dict[int, Any] = {}
        by_sample: dict[int, list[Entry]] = {}
        for call in self._calls:
            entries = [self.recorder.entries[at] for at in call.entries]
            if self._turns[call.op] == self._begun and not call.collates:
                values[call.turn] = call.output
                earlier = by_sample.setdefault(call.turn, [])
                if earlier:
                    output, more = earlier.pop(), entries[-1]
                    entries[-1] = more._replace(duration=more.duration + output.duration, own=more.own + output.own)
                earlier += entries
                continue
            stage = COLLATE if call.collates and not self._after else PER_BATCH
            ops = [entry._replace(stage=stage, sample=None) for entry in entries if entry.op]
            (self._collating if stage == COLLATE else self._after).extend(ops)
            for at in call.statements:
                self._statements[at] = self._statements[at]._replace(stage=stage, sample=None)
        self.recorder.entries[:] = [entry for entries in by_sample.values() for entry in entries]
        for sample, value in values.items():
            self._table.finished(sample, value)
        self._samples = list(values.values())
        return self._samples

    def identities(self) -> list[tuple[Any, str | None, tuple[str, ...]]]:
        """The index, source and files of each sample."""
        table = self._table
        files = table.add_files(self.recorder.files)
        return list(zip(table.indices, table.sources, files, strict=True))

    def add_batch(self, batch: Any) -> None:
        """Record the batch, after `samples`. What the first op of the batch was given counts as collated."""
        recorder = self.recorder
        # The function that collates is the stage, and no op of it.
        outermost = [entry for entry in self._collating if not entry.depth]
        recorder.entries.extend(entry._replace(depth=entry.depth - 1) for entry in self._collating if entry.depth)
        first = min(self._after, key=operator.attrgetter("start"), default=None)
        recorder.repeat(COLLATE, None, batch, first and Snapshot(first.given, first.given_slot))
        duration, own = (sum(getattr(entry, name) for entry in outermost) for name in ("duration", "own"))
        recorder.entries[-1] = recorder.entries[-1]._replace(duration=duration, own=own)
        recorder.entries.extend(self._after)
        if self._after or not self._request.hook_follows:
            recorder.repeat(PER_BATCH, None, batch, None if self._after else recorder.last_snapshot)

    def leave_batch_out(self) -> None:
        """Keep only the ops of the batch, after `samples`, since it is not made of these samples."""
        self.recorder.entries.extend(self._after)

    @property
    def _statements(self) -> list[Entry]:
        return self.recorder.statements.entries if self.recorder.statements else []

    def _forget(self) -> None:
        self._roll_back(0, 0)
        self._calls.clear()
        self._turns.clear()
        self._latest.clear()


def _is_index(value: Any) -> bool:
    return hasattr(type(value), "__index__") and not getattr(value, "ndim", 0)


def _is_indices(value: Any) -> bool:
    return isinstance(value, slice) or (isinstance(value, list) and all(map(_is_index, value)))
