"""Load and collate one batch under a recorder."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from typing import Any

from datafetch.interrupts import is_from_outside, signal_behind
from datafetch.ops.datasets import loads_in_batches
from datafetch.ops.declared import Stages, keep_apart
from datafetch.recording.attribution import attribute_ops
from datafetch.recording.decoding import DecodeTimer
from datafetch.recording.probes import Draws, StoredRows
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.recording.samples import SampleTable
from datafetch.recording.sources import named_file, opened_file, opened_images
from datafetch.recording.worker_state import WorkerState
from datafetch.records.entry import Snapshot
from datafetch.records.log import PROBE, STATS, BatchLog
from datafetch.records.stages import COLLATE, LOAD, PER_BATCH, PER_SAMPLE
from datafetch.values.finite import is_finite
from datafetch.values.generators import get_states, restore_states
from datafetch.values.identities import identities_of

# Stands for a sample that raised, under a tolerant request.
_FAILED: Any = object()
# A stream that raises this often in a row will never recover.
_MOST_FAILURES_IN_A_ROW = 256
# Reading every generator around every op is slow, and draws that repeat do so from the start.
_SAMPLES_WITH_DRAWS = 256
# Around every statement it is slower still, and serves only to name the line.
_SAMPLES_WITH_DRAWS_BY_LINE = 32


class NoBatch:
    """Stands for a batch that failed, under a tolerant request."""


class BatchLoader:
    """Has the protocols of a dataset, a stream and a collate function, and records while it passes each call on.

    Give `stream` for an iterable dataset, with the `position` in it of the batch's first sample.
    """

    def __init__(
        self,
        state: WorkerState,
        request: RecordRequest,
        dataset: Any,
        collate: Any,
        *,
        stream: Iterator[Any] | None,
        position: int,
        is_batched: bool,
        recorder: Recorder | None = None,
    ) -> None:
        self._state, self._request, self._dataset, self._collate = state, request, dataset, collate
        self._stream, self._position, self._is_batched = stream, position, is_batched
        # With declared stages the dataset only loads. Any other also transforms, from its first op on.
        self._then = "" if isinstance(collate, Stages) else PER_SAMPLE
        self.recorder = recorder or Recorder(request, state.graph)
        self.recorder.on_loaded, self.recorder.on_part = self._name_source, self._watch_generators
        stored_rows = StoredRows() if request.depth >= PROBE else None
        if self.recorder.statements:
            self.recorder.statements.tracer.check_stream(stream)
        self._table = SampleTable(dataset if stream is None else None, state.file_lists, stored_rows)
        self._had_alarm = (
            request.tolerant and hasattr(signal, "getitimer") and any(signal.getitimer(signal.ITIMER_REAL))
        )
        self.stream_identities: list[int] = []  # of a stream's samples, for the journal
        self._begun = 0  # how many samples began to load; the table may list more
        self._loaded: dict[int, Snapshot | None] = {}  # each sample's snapshot before its declared stages
        self._samples: list[Any] = []  # as they went into collation
        self._decoding = DecodeTimer(self.recorder.decoded)
        if request.restore:
            restore_states(state.all_generators, request.restore)
        self._watched = set(map(id, state.generators.values()))
        self._generator_states = get_states(state.generators) if request.depth else {}
        if request.depth >= PROBE and state.samples < _SAMPLES_WITH_DRAWS:
            self.recorder.draws = Draws(state.generators)
            if self.recorder.statements and state.samples < _SAMPLES_WITH_DRAWS_BY_LINE:
                self.recorder.statements.draws = Draws(state.generators)

    def __getitem__(self, index: Any) -> Any:
        return self._load(index, self._dataset.__getitem__, index)

    def __next__(self) -> Any:
        assert self._stream is not None
        if self._state.failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise StopIteration
        entries, samples = len(self.recorder.entries), self._begun
        try:
            sample = self._load(self._position + self._begun, self._stream.__next__)
        except StopIteration:
            self._roll_back(entries, samples)
            raise
        self._state.failures_in_a_row = self._state.failures_in_a_row + 1 if sample is _FAILED else 0
        if self._request.journal and sample is not _FAILED:
            self.stream_identities += self.recorder.guard(identities_of, [sample], self._is_batched) or ()
        return sample

    def __getitems__(self, indices: Any) -> Any:
        if loads_in_batches(self._dataset):
            try:
                return self._load_together(indices)
            except Exception as error:
                if not self.tolerates(error):
                    raise
            # Only one at a time tells which sample it was.
            self._roll_back(0, 0)
        get = self._get_alone if getattr(self._dataset, "__getitems__", None) else self._dataset.__getitem__
        # A worker's list notes how far it has been iterated, so it is not copied.
        indices = indices if isinstance(indices, list) else list(indices)
        self.recorder.guard(self._table.add, indices[:])
        return [self._load(index, get, index) for index in indices]

    def collate(self, samples: Any) -> Any:
        recorder, collate = self.recorder, self._collate
        declared = collate if isinstance(collate, Stages) else None
        if declared:
            samples = [self._transform(declared, sample, value) for sample, value in enumerate(samples)]
            collate = declared.collate
        recorder.guard(self._before_collation)
        if not self._is_batched:
            self._samples = [samples]
        elif isinstance(samples, list):
            self._samples = list(samples)
        if recorder.failures:
            samples = [value for value in samples if value is not _FAILED] if self._is_batched else []
            if not samples:
                return NoBatch
        if collate is keep_apart:
            return samples
        batch = samples if collate is None else recorder.run_stage(COLLATE, None, collate, samples)
        if declared and declared.per_batch is not None:
            return recorder.run_stage(PER_BATCH, None, declared.per_batch, batch)
        if declared or not self._request.hook_follows:
            recorder.repeat(PER_BATCH, None, batch, recorder.last_snapshot if collate else None)
        return batch

    def tolerates(self, error: Exception) -> bool:
        """Whether to go on without the sample or batch that raised this.

        A signal is meant for the program, as a notice of preemption is. Only an alarm that was set during this batch
        is the dataset's own, for a sample that takes too long.
        """
        if not self._request.tolerant or isinstance(error, StopIteration):
            return False
        return not (signal_behind(error) if self._had_alarm else is_from_outside(error))

    def close(self) -> None:
        """Let go of the user's images, and of the cycle with the recorder, which would keep the samples alive."""
        self.recorder.on_loaded = self.recorder.on_part = None
        self._decoding.release()

    def finish(self, batch: Any, worker: int | None) -> BatchLog:
        table = self._table
        table.truncate(self._begun)
        table.fingerprint()
        self._state.samples += self._begun
        finite = self._is_finite(batch) if self._request.depth and batch is not NoBatch else None
        if finite is False:
            self._add_statistics(batch)
        self.recorder.files.check()
        failed = {self.recorder.entries[position].sample for position in self.recorder.failures}
        files = table.add_files(self.recorder.files, failed)
        return self.recorder.finish(
            worker=worker,
            indices=table.indices,
            sources=table.sources,
            fingerprints=table.fingerprints,
            generators=self._generator_states,
            finite=finite,
            rewritten=table.rewritten(),
            files=files if any(files) else [],
        )

    def _load(self, index: Any, get: Callable[..., Any], *args: Any) -> Any:
        """Load one sample, of a map-style dataset or of a stream."""
        sample, recorder = self._begun, self.recorder
        self._begun += 1
        if sample == len(self._table):
            recorder.guard(self._table.add, [index])
        if sample < len(self._table):
            recorder.datasets = self._table.datasets[sample]
        return self._run_stage(LOAD, sample, get, args, self._then)

    def _before_collation(self) -> None:
        """Look at the finished samples, which the collate function may change."""
        self._table.fingerprint()

    def _get_alone(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])[0]

    def _load_together(self, indices: Any) -> Any:
        """Load all samples in the dataset's one call, and work out afterwards whose each op's call was."""
        recorder = self.recorder
        recorder.guard(self._table.add, indices)
        self._begun, recorder.datasets, recorder.calls = len(self._table), (), []
        try:
            samples = recorder.run_stage(self._then or LOAD, None, self._dataset.__getitems__, indices)
            recorder.guard(attribute_ops, recorder, samples, self._begun, self._then)
        finally:
            recorder.calls = None
        if isinstance(samples, list) and len(samples) == self._begun:
            recorder.guard(self._loaded_together, samples)
        return samples

    def _loaded_together(self, samples: list[Any]) -> None:
        sources = self._table.sources
        for sample, value in enumerate(samples):
            sources[sample] = sources[sample] or opened_file(opened_images(value)) or named_file(value)
            if self._then:
                self._finished(sample, value)

    def _transform(self, stages: Stages, sample: int, value: Any) -> Any:
        if value is _FAILED:
            return value
        if stages.per_sample is not None:
            return self._run_stage(PER_SAMPLE, sample, stages.per_sample, (value,), "")
        self.recorder.repeat(PER_SAMPLE, sample, value, self._loaded.get(sample))
        self._finished(sample, value)
        return value

    def _finished(self, sample: int, value: Any) -> None:
        """Take a sample that is ready for collation."""
        if self._request.depth:
            self._table.finished(sample, value)

    def _run_stage(
        self, stage: str, sample: int, function: Callable[..., Any], args: tuple[Any, ...], then: str
    ) -> Any:
        try:
            value = self.recorder.run_stage(stage, sample, function, *args, then=then)
        except Exception as error:
            if self.tolerates(error):
                return _FAILED
            raise
        if (then or stage) != PER_SAMPLE:
            self._loaded[sample] = self.recorder.last_snapshot
        else:
            self._finished(sample, value)
        return value

    def _roll_back(self, entries: int, samples: int) -> None:
        """Forget all but so many entries and samples."""
        del self.recorder.entries[entries:]
        self.recorder.failures[:] = [position for position in self.recorder.failures if position < entries]
        if self.recorder.statements:
            kept = [one for one in self.recorder.statements.entries if one.sample is not None and one.sample < samples]
            self.recorder.statements.entries[:] = kept
        self._begun = samples
        self._table.truncate(samples)

    def _name_source(self, loaded: Any) -> None:
        """Name a sample's file: the one that it was opened from is surer than the one that its dataset lists."""
        sample, sources = self.recorder.sample, self._table.sources
        if sample is None or sample >= len(sources):
            return
        told, self.recorder.source = self.recorder.source, None
        images = opened_images(loaded)
        self._decoding.watch(images)
        sources[sample] = told or opened_file(images) or sources[sample] or named_file(loaded)

    def _watch_generators(self, concat: Any, number: int) -> None:
        """Take in the generators of a large `ConcatDataset`'s part, before it loads its first sample of this batch."""
        found = self._state.generators_of_part(concat, number) if self._request.depth else {}
        new = {name: generator for name, generator in found.items() if id(generator) not in self._watched}
        self._watched.update(map(id, new.values()))
        restore_states(new, self._request.restore)
        self._generator_states |= get_states(new)
        if self.recorder.draws:
            # Workers meet the parts in different orders, and must still call a shared generator by one name.
            self.recorder.draws.add({self._state.names.get(id(one), name): one for name, one in new.items()})

    def _is_finite(self, batch: Any) -> bool | None:
        last = self.recorder.entries[-1] if self._request.depth >= STATS and self.recorder.entries else None
        summary = last.summary if last and last.op is None and last.stage in (COLLATE, PER_BATCH) else None
        if summary and all(field.nan == field.inf == 0 and not field.note for field in summary.fields):
            return True
        return is_finite(batch)

    def _add_statistics(self, batch: Any) -> None:
        """Measure the values that are still at hand, the batch and its samples, to tell which sample is not finite."""
        entries = self.recorder.entries
        for position, entry in enumerate(entries):
            if entry.op is None and entry.sample is None and entry.stage in (COLLATE, PER_BATCH):
                if entry.stage == entries[-1].stage or not entries[-1].duration:
                    self.recorder.add_statistics(position, batch)
            elif entry.op is None and entry.stage == PER_SAMPLE and (entry.sample or 0) < len(self._samples):
                self.recorder.add_statistics(position, self._samples[entry.sample or 0])
