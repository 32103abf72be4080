"""Record an iterable that makes its batches itself, as torchdata's nodes, grain and fastai do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from datafetch.integrations.instrumented import guarded
from datafetch.integrations.iterables.contents import contents_of
from datafetch.integrations.iterables.iteration import IterableIteration
from datafetch.integrations.iterables.sample_index import LoadedSample, keys_of_sample, lengths_in
from datafetch.integrations.torch.envelope import Envelope
from datafetch.ops.class_swap import loading_swap
from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.ops.interception import run_intercepted
from datafetch.recording.clocks import Clocks
from datafetch.recording.inferred_batch import CallRouter, InferredBatch
from datafetch.recording.loading import NoBatch
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.recording.worker_state import WorkerState
from datafetch.records.log import BatchLog
from datafetch.records.stages import PER_SAMPLE
from datafetch.values.generators import owned_generators


class DatasetIteration(IterableIteration):
    """Records the calls of the dataset and the ops that the iterable makes in this thread while it makes a batch."""

    _state: WorkerState | None = None
    _dataset: Any = None

    def begin(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        request = self.request(0)
        state = guarded(self.sink, self._find_ops) if request and not request.is_empty else None
        # The iterator may keep the functions that it will call, so it must find them intercepted.
        router = CallRouter(lambda op, call, args, kwargs: call(*args, **kwargs))
        self.iterator = run_intercepted(router, state.graph.swaps_to_apply() if state else (), make_iterator)

    def _find_ops(self) -> WorkerState:
        contents = contents_of(self._iterable, self.iterator)
        # Of several datasets, an index would not say which.
        self._dataset = contents.datasets[0] if len(contents.datasets) == 1 else None
        state = WorkerState(self._dataset, None)
        if self._dataset is not None and (swap := loading_swap(self._dataset)):
            state.graph.swaps.setdefault(id(self._dataset), swap)
        for dataset in contents.datasets if self._dataset is None else ():
            OpFinder(state.graph, PER_SAMPLE).in_dataset(dataset)
        OpFinder(state.graph, PER_SAMPLE).in_parts(contents.parts)
        known = set(map(id, state.generators.values()))
        owned = owned_generators(self._iterable, path="iterable")
        state.generators |= {name: one for name, one in owned.items() if id(one) not in known}
        self._state = state
        return state

    def _batch_for(self, request: RecordRequest) -> InferredBatch:
        state = self._state if self._state and self._state.graph.refresh() else self._find_ops()
        return InferredBatch(state, request, self._dataset, self.received * self.batch_size)

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        request = self.request(self.received)
        began = Clocks.now(counts_bytes=bool(request and request.lines))
        inferred = guarded(self.sink, self._batch_for, request) if request and not request.is_empty else None
        if request is None or inferred is None:
            return next(iterator)
        recorder = inferred.recorder
        try:
            batch = run_intercepted(CallRouter(inferred.on_call), recorder.graph.swaps_to_apply(), next, iterator)
        except Exception as error:
            log = recorder.guard(inferred.finish, NoBatch, None) if recorder.failures else None
            if log is None or isinstance(error, StopIteration):
                raise
            return self._failed(error, log, is_tolerated=request.tolerant)
        finally:
            inferred.close()
        self._failures = 0
        if not recorder.entries and not recorder.fault:
            return batch
        # An exception that the iterable caught was no failure of the batch.
        recorder.failures.clear()
        log = None if recorder.fault else guarded(self.sink, self._finish, inferred, batch, began)
        return Envelope(batch, log, fault=recorder.fault)

    def _finish(self, inferred: InferredBatch, batch: Any, began: Clocks) -> BatchLog:
        lengths, recorder, number = lengths_in(batch), inferred.recorder, self.received
        samples = inferred.samples(lengths)
        self.batch_size = max(self.batch_size, len(samples)) if not number else self.batch_size
        keys = [keys_of_sample(sample) for sample in samples]
        identities = inferred.identities()
        for position, some in enumerate(keys):
            self._rows.add(some, LoadedSample(number, position, identities[position]))
        rows = self._rows.take(batch)
        if rows is not None:
            is_tied = [row[:2] for row in rows] == [(number, position) for position in range(len(samples))]
        else:
            counts = [*lengths, len(batch)] if isinstance(batch, list | tuple) else lengths
            is_tied = not self._regroups and (not samples or not counts or len(samples) in counts)
        if not samples and not self._regroups:
            self.sink.note(
                f"No single samples were seen in {self.name}, only its batches. It may load them in other threads or "
                "processes: with no workers, more may be seen."
            )
        if is_tied:
            self._rows.forget(key for some in keys for key in some)
            inferred.add_batch(batch)
        else:
            inferred.leave_batch_out()
        log = inferred.finish(batch if is_tied else NoBatch, None)
        log.timing = began.timing(ours=recorder.overhead)
        if is_tied:
            return log
        log.generators |= self.start
        self._deliver(log, self._origin.loader, number)
        alone = Recorder(recorder.request, OpGraph())
        return alone.finish(finite=self._add_output(alone, batch), follows=True, **self._regrouped(rows))
