"""Run torch's dataset fetcher for one batch, under a recorder."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import Subset, get_worker_info

from datafetch.integrations.torch.envelope import Envelope, NoBatch, for_the_queue
from datafetch.ops.declared import Stages, keep_apart
from datafetch.ops.discovery import Finder
from datafetch.ops.graph import OpGraph
from datafetch.recording.attribution import attribute_ops
from datafetch.recording.decoding import Decoding
from datafetch.recording.probes import Draws, StoredRows
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest, reason_for
from datafetch.recording.sources import Sources, locate, named_file, opened_file, opened_images
from datafetch.records.entry import Snapshot
from datafetch.records.log import LIGHT, PROBE, STATS, BatchLog, Timing
from datafetch.records.stages import COLLATE, LOAD, PER_BATCH, PER_SAMPLE
from datafetch.values.arrays import image_type
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.finite import is_finite
from datafetch.values.generators import StateReader, global_generators, owned_generators, restore_states
from datafetch.values.plain import plain

_FAILED: Any = object()
# An iterator that raises this often in a row will never recover.
_MOST_FAILURES_IN_A_ROW = 256
# Reading every generator around every op is slow, and draws that repeat do so from the start.
_SAMPLES_WITH_DRAWS = 256


class WorkerState:
    """What one worker knows of its dataset and collate function, for the length of an epoch."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.graph, self.sources = OpGraph(), Sources()
        declared = isinstance(collate, Stages)
        Finder(self.graph, LOAD if declared else PER_SAMPLE).in_dataset(dataset)
        if declared:
            collate.find_ops(self.graph, PER_SAMPLE, PER_BATCH)
        else:
            Finder(self.graph, COLLATE).inside(collate, COLLATE)
        self.generators = global_generators() | owned_generators({"dataset": dataset, "collate": collate})
        self.states = StateReader(self.generators)
        self.failures_in_a_row = self.samples = 0


class Fetch:
    """Takes the place of the dataset, its iterator and the collate function inside torch's fetcher."""

    def __init__(self, fetcher: Any, worker_state: WorkerState, request: RecordRequest, position: int) -> None:
        self._fetcher, self._worker_state, self._request, self._position = fetcher, worker_state, request, position
        self._dataset, self._collate_fn = fetcher.dataset, fetcher.collate_fn
        self._stream = getattr(fetcher, "dataset_iter", None)
        self._then = "" if isinstance(self._collate_fn, Stages) else PER_SAMPLE
        self._recorder, self._looking = Recorder(request, worker_state.graph), request.depth >= LIGHT
        self._recorder.on_loaded = self._loaded
        self._files, self._image_type = worker_state.sources, image_type()
        self._begun = 0  # how many samples began to load; more may have been met
        self._indices: list[Any] = []
        self._owners: list[tuple[int, ...]] = []
        self._sources: list[str | None] = []
        self._fingerprints: list[int | None] = []
        self._last: dict[int, Snapshot | None] = {}  # each sample's latest stage output
        self._notes: list[str] = []
        self._decoding = Decoding(self._recorder.decoded)
        self._samples: list[Any] = []
        self._unprinted: list[tuple[int, Any, Snapshot | None]] = []
        self._rows = StoredRows() if request.depth >= PROBE and self._stream is None else None
        restore_states(worker_state.generators, request.restore)
        self._generators = worker_state.states.read() if request.depth else {}
        if request.depth >= PROBE and worker_state.samples < _SAMPLES_WITH_DRAWS:
            self._recorder.draws = Draws(worker_state.generators)

    def run(self, fetch: Callable[[Any], Any], indices: Any, began: float, cpu: float) -> Envelope:
        self._recorder.overhead += perf_counter() - began
        stand_ins = {"collate_fn": self._collate, "dataset" if self._stream is None else "dataset_iter": self}
        attributes = vars(self._fetcher)
        originals = {name: attributes[name] for name in stand_ins}
        batch, error = NoBatch, None
        attributes.update(stand_ins)
        try:
            batch = self._recorder.record(fetch, indices)
        except StopIteration:
            if not (self._request.tolerant and self._recorder.failures):
                raise
        except Exception as raised:
            worker = get_worker_info()
            if not (self._request.tolerant and self._recorder.failures):
                error = (
                    raised if worker is None else ExceptionWrapper(where=f"in DataLoader worker process {worker.id}")
                )
        finally:
            attributes.update(originals)
            self._recorder.on_loaded = None
            self._decoding.release()
        log = self._recorder.guard(self._finish, batch)
        if log is not None:
            log.timing = Timing(began, perf_counter() - began, process_time() - cpu, self._recorder.overhead)
        try:
            return Envelope(batch, log, error, self._recorder.fault)
        finally:
            del error  # its traceback holds this frame

    def _finish(self, batch: Any) -> BatchLog:
        worker = get_worker_info()
        self._forget(self._begun)
        self._worker_state.samples += self._begun
        self._print()
        finite = self._is_finite(batch) if self._looking and batch is not NoBatch else None
        if finite is False:
            self._look_closer(batch)
        log = self._recorder.finish(
            worker=worker.id if worker else None,
            indices=self._indices,
            sources=self._sources,
            fingerprints=self._fingerprints,
            generators=self._generators,
            finite=finite,
            rewritten=self._rows.rewritten() if self._rows else (),
            notes=tuple(self._notes),
        )
        if worker and log.values:
            log.values = for_the_queue(log.values)
        return log

    def _is_finite(self, batch: Any) -> bool | None:
        last = self._recorder.entries[-1] if self._request.depth >= STATS and self._recorder.entries else None
        summary = last.summary if last and last.op is None and last.stage in (COLLATE, PER_BATCH) else None
        if summary and all(field.nan == field.inf == 0 and not field.note for field in summary.fields):
            return True
        return is_finite(batch)

    def _look_closer(self, batch: Any) -> None:
        for position, entry in enumerate(self._recorder.entries):
            if entry.op is None and entry.sample is None and entry.stage in (COLLATE, PER_BATCH):
                if entry.stage == self._recorder.entries[-1].stage or not self._recorder.entries[-1].duration:
                    self._recorder.look_closer(position, batch)
            elif entry.op is None and entry.stage == PER_SAMPLE and (entry.sample or 0) < len(self._samples):
                self._recorder.look_closer(position, self._samples[entry.sample or 0])

    def __getitem__(self, index: Any) -> Any:
        return self._load(index, self._dataset.__getitem__, (index,))

    def __getitems__(self, indices: Any) -> Any:
        dataset = self._dataset
        if not _loads_together(dataset):
            get = self._get_alone if getattr(dataset, "__getitems__", None) else dataset.__getitem__
            indices = list(indices)
            self._recorder.guard(self._meet, indices)
            return [self._load(index, get, (index,)) for index in indices]
        try:
            return self._load_together(indices)
        except Exception:
            if not self._request.tolerant:
                raise
        # Only one at a time tells which sample it was.
        self._recorder.entries.cut(0)
        self._recorder.failures.clear()
        self._forget(0)
        return [self._load(index, self._get_alone, (index,)) for index in indices]

    def __next__(self) -> Any:
        assert self._stream is not None
        if self._worker_state.failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise StopIteration
        known = len(self._recorder.entries), self._begun
        try:
            sample = self._load(self._position + self._begun, self._stream.__next__, ())
        except StopIteration:
            self._recorder.entries.cut(known[0])
            self._forget(known[1])
            raise
        self._worker_state.failures_in_a_row = self._worker_state.failures_in_a_row + 1 if sample is _FAILED else 0
        return sample

    def _get_alone(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])[0]

    def _load(self, index: Any, get: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        sample, recorder = self._begun, self._recorder
        self._begun += 1
        if sample == len(self._indices):
            recorder.guard(self._meet, [index])
        if sample < len(self._owners):
            recorder.owners = self._owners[sample]
        return self._step(LOAD, sample, get, args, self._then)

    def _step(self, stage: str, sample: int, function: Callable[..., Any], args: tuple[Any, ...], then: str) -> Any:
        try:
            value = self._recorder.run_with(stage, sample, function, args, then)
        except Exception as error:
            if self._request.tolerant and not isinstance(error, StopIteration):
                return _FAILED
            raise
        self._stepped(sample, value, stage is PER_SAMPLE or then is PER_SAMPLE)
        return value

    def _meet(self, indices: Any) -> None:
        """As many as are known in one go, while our code is still in the processor's caches."""
        for given in indices:
            index = given if type(given) is int else _plain_index(given)
            owners: tuple[int, ...] = ()
            source = None
            if self._stream is None:
                try:
                    owners, dataset, inner = locate(self._dataset, index)
                    if dataset is not None:
                        if self._rows:
                            self._rows.watch(len(self._indices), dataset, inner)
                        source = self._files.listed(dataset, inner)
                except Exception:
                    source = None  # a dataset of any shape must load; its files are a bonus
            self._indices.append(index)
            self._owners.append(owners)
            self._sources.append(source)
            self._fingerprints.append(None)

    def _forget(self, kept: int) -> None:
        self._begun = kept
        del self._indices[kept:], self._owners[kept:], self._sources[kept:], self._fingerprints[kept:]

    def _loaded(self, value: Any) -> None:
        if self._sources and self._recorder.sample is not None:
            sample = self._recorder.sample
            source, self._recorder.source = self._recorder.source, None
            is_unnamed = type(value) is self._image_type and not hasattr(value, "filename")
            if not is_unnamed and (images := opened_images(value)):
                self._decoding.watch(images)
                source = source or opened_file(images)
            self._sources[sample] = source or self._sources[sample] or named_file(value)

    def _stepped(self, sample: int, value: Any, is_final: bool) -> None:
        if not is_final:
            self._last[sample] = self._recorder.entries.last_snapshot()
        elif self._looking:
            self._unprinted.append((sample, value, self._recorder.entries.last_snapshot()))

    def _print(self) -> None:
        """All samples in one go, as they were met."""
        for sample, value, snapshot in self._unprinted:
            self._fingerprints[sample] = strided_fingerprint(value)
            if not self._sources[sample] and _may_hold_text(snapshot):
                self._sources[sample] = named_file(value)
        self._unprinted.clear()

    def _load_together(self, indices: Any) -> Any:
        recorder = self._recorder
        recorder.guard(self._meet, indices)
        self._begun, recorder.owners, recorder.calls = len(self._indices), (), []
        samples = recorder.run(self._then or LOAD, None, self._dataset.__getitems__, indices)
        self._notes += recorder.guard(attribute_ops, recorder, samples, len(self._indices), self._then) or []
        recorder.calls = None
        if isinstance(samples, list) and len(samples) == len(self._indices):
            for sample, value in enumerate(samples):
                recorder.guard(self._stepped_together, sample, value)
        return samples

    def _stepped_together(self, sample: int, value: Any) -> None:
        self._sources[sample] = self._sources[sample] or opened_file(opened_images(value))
        self._sources[sample] = self._sources[sample] or named_file(value)
        if self._then and self._looking:
            self._unprinted.append((sample, value, None))

    def _collate(self, samples: Any) -> Any:
        recorder, collate = self._recorder, self._collate_fn
        declared = collate if isinstance(collate, Stages) else None
        if declared:
            samples = [self._transform(declared, sample, value) for sample, value in enumerate(samples)]
            collate = declared.collate
        recorder.guard(self._print)
        if not self._fetcher.auto_collation:
            self._samples = [samples]
        elif isinstance(samples, list):
            self._samples = list(samples)
        if recorder.failures:
            samples = [value for value in samples if value is not _FAILED] if self._fetcher.auto_collation else []
            if not samples:
                return NoBatch
        if collate is keep_apart:
            return samples
        batch = samples if collate is None else recorder.run(COLLATE, None, collate, samples)
        if declared and declared.per_batch is not None:
            return recorder.run(PER_BATCH, None, declared.per_batch, batch)
        if declared or not self._request.hook_follows:
            recorder.repeat(PER_BATCH, None, batch, recorder.entries.last_snapshot() if collate else None)
        return batch

    def _transform(self, stages: Stages, sample: int, value: Any) -> Any:
        if value is _FAILED:
            return value
        if stages.per_sample is not None:
            return self._step(PER_SAMPLE, sample, stages.per_sample, (value,), "")
        self._recorder.repeat(PER_SAMPLE, sample, value, self._last.get(sample))
        self._stepped(sample, value, True)
        return value


def _may_hold_text(snapshot: Snapshot | None) -> bool:
    if snapshot is None or snapshot[0] is None:
        return True
    return any(field.dtype is None and field.type != "int" for field in snapshot[0].fields)


def _loads_together(dataset: Any) -> bool:
    """`Subset` has `__getitems__` whether or not the dataset inside it does."""
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def _plain_index(index: Any) -> Any:
    if isinstance(index, list) or getattr(index, "ndim", 0) == 1:
        return [plain(one) for one in index]
    return plain(index)


def fetch_observed(
    fetcher: Any, fetch: Callable[[Any], Any], request: RecordRequest, position: int, indices: Any
) -> Envelope:
    if request.is_empty:
        return Envelope(fetch(indices))
    began, cpu = perf_counter(), process_time()
    try:
        worker_state = vars(fetcher).get("_datafetch_worker_state")
        if worker_state is None or worker_state.graph.is_stale():
            worker_state = fetcher._datafetch_worker_state = WorkerState(fetcher.dataset, fetcher.collate_fn)
        else:
            worker_state.graph.refresh_settings()
        observed = Fetch(fetcher, worker_state, request, position)
    except Exception as error:
        fault = reason_for(error)
    else:
        return observed.run(fetch, indices, began, cpu)
    return Envelope(fetch(indices), fault=fault)
