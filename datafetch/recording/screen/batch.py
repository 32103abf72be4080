"""Load one batch of a scan, and screen it. It may be recorded in detail at the same time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from datafetch.ops.declared import Stages, keep_apart
from datafetch.recording.loading import BatchLoader, NoBatch
from datafetch.recording.request import RecordRequest
from datafetch.recording.screen.chooser import Extent, Kind
from datafetch.recording.screen.columns import Columns
from datafetch.recording.screen.traits import traits_of_files, traits_of_values
from datafetch.recording.screen.watcher import Watcher
from datafetch.recording.worker_state import WorkerState
from datafetch.records.entry import Entry
from datafetch.records.identity import content_from
from datafetch.records.log import LIGHT, BatchLog
from datafetch.records.screen import Screen
from datafetch.records.stages import COLLATE, LOAD, PER_SAMPLE
from datafetch.values.arrays import is_tensor
from datafetch.values.describe import describe
from datafetch.values.fingerprints import batch_fingerprint
from datafetch.values.packages import is_from
from datafetch.values.walk import NUMBERS, is_vector, leaves


class ScreenedBatch(BatchLoader):
    """A `BatchLoader` that also gives each sample a row. Unless it is `in_detail`, it records nothing else.

    After `finish`, `traits` and `faults` say what the batch was like, for the `Chooser`.
    """

    def __init__(
        self, state: WorkerState, request: RecordRequest, dataset: Any, collate: Any, *, in_detail: bool, **place: Any
    ) -> None:
        sketches = request.screening.sketches if request.screening and not in_detail else frozenset()
        request = request if in_detail else request._replace(depth=LIGHT, room=0)
        recorder = None if in_detail else Watcher(request, state.graph)
        super().__init__(state, request, dataset, collate, recorder=recorder, **place)
        self.in_detail, self.recorder.on_loaded = in_detail, self._on_loaded
        self.traits: list[Kind | Extent] = []
        self.faults: dict[Hashable, list[int | None]] = {}  # each with the samples that have it
        self.fingerprint = self.nbytes = 0
        self._as_loaded, self._as_finished = Columns(sketches), Columns(sketches)
        self._values: dict[int, Any] = {}  # the finished samples
        self._finite: bool | None = None
        self._measures = request.screening is None or request.screening.measures
        self._is_measured = False
        self._has_names: bool | None = in_detail or None  # whether samples hold more than numbers; the first shows it

    def finish(self, batch: Any, worker: int | None) -> BatchLog:
        entries, failures = self.recorder.entries, self.recorder.failures
        self._measure(None if batch is NoBatch else batch)
        if not self.in_detail and any(entries[at].stage == COLLATE for at in failures):
            entries += [Entry(PER_SAMPLE, None, row, summary=describe(one)) for row, one in self._values.items()]
        self.fingerprint, self._finite = (0, None) if batch is NoBatch else batch_fingerprint(batch)
        statements = self.recorder.statements
        lines = getattr(statements, "lines", None) or {one.line for one in (statements.entries if statements else ())}
        caught = [one for one in statements.entries if one.is_caught] if statements else []
        log = super().finish(batch, worker)
        for entry in (*(entries[at] for at in failures), *caught):
            place = entry.line[:2] if entry.line and entry.statement else None
            self.faults.setdefault((entry.exception, place), []).append(entry.sample)
        if log.finite is False:
            spoilt = [(one.path, row) for one in self._as_finished.columns for row, _ in one.spoilt]
            for path, row in spoilt or [((), -1)]:
                self.faults.setdefault(path, []).append(row)
        self.traits = [*self._traits(), *traits_of_files(log), *(Kind("line", line[:2]) for line in lines if line)]
        self.nbytes = max(self._as_loaded.nbytes, self._as_finished.nbytes)
        log.screen = None if self.in_detail else self._screen()
        return log

    def _traits(self) -> Iterator[Kind | Extent]:
        yield from traits_of_values(LOAD, self._as_loaded)
        yield from traits_of_values(PER_SAMPLE, self._as_finished)
        for datasets, samples in Counter(self._table.datasets).items():
            yield Kind("part", datasets, samples, 1)

    def _screen(self) -> Screen:
        loaded, finished = self._as_loaded.parts(), self._as_finished.parts()
        contents = [content_from((loaded.get(row, ()), finished[row])) for row in self._values]
        sketches = self._as_loaded.sketched + self._as_finished.sketched
        return Screen(list(self._values), self._as_finished.columns, contents, sketches, self.fingerprint)

    def _is_finite(self, batch: Any) -> bool | None:
        return self._finite

    def _add_statistics(self, batch: Any) -> None:
        """Records in detail have them already, and the screen's columns say which sample is not finite."""

    def _on_loaded(self, value: Any) -> None:
        recorder = self.recorder
        if self._has_names is None:
            self._has_names = not all(_is_numeric(one) for _, one in leaves(value))
        if self._has_names or recorder.source:
            self._name_source(value)
        # Where the dataset has called no op, the sample as it was loaded is the finished one.
        if (recorder.stage != LOAD or not self._then) and recorder.sample is not None and self._measures:
            self._as_loaded.add(recorder.sample, value)

    def _finished(self, sample: int, value: Any) -> None:
        if self._measures:
            self._values[sample] = value
        if self.in_detail:
            super()._finished(sample, value)
        if self._has_names is not False:
            self.recorder.guard(self._name_finished, sample, value)

    def _name_finished(self, sample: int, value: Any) -> None:
        self._as_loaded.add_decoded()
        if not self.in_detail:
            self._table.name(sample, value)

    def _load_together(self, indices: Any) -> Any:
        """As `BatchLoader`'s. The samples as loaded are the inputs of the first op that was called once for each."""
        recorder = self.recorder
        if not isinstance(recorder, Watcher):
            return super()._load_together(indices)
        recorder.guard(self._table.add, indices)
        self._begun, recorder.datasets, recorder.inputs = len(self._table), (), {}
        try:
            samples = recorder.run_stage(self._then or LOAD, None, self._dataset.__getitems__, indices)
            inputs = next((some for some in recorder.inputs.values() if len(some) == self._begun), [])
        finally:
            recorder.inputs = None
        if isinstance(samples, list) and len(samples) == self._begun:
            for row, value in enumerate(inputs if self._then else samples):
                recorder.guard(self._as_loaded.add, row, value)
            recorder.guard(self._loaded_together, samples)
        return samples

    def _before_collation(self) -> None:
        super()._before_collation()
        collate = self._collate
        only_stacks = self._is_batched and not isinstance(collate, Stages) and is_from(collate, "torch.utils.data")
        if not (only_stacks or collate is keep_apart):
            self._measure(None)

    def _measure(self, batch: Any) -> None:
        """Measure the finished samples, unless that has been done. `batch` is torch's stack of them, if it made one."""
        if self._is_measured:
            return
        self._is_measured = True
        self._as_loaded.finish()
        sketched = {row for one in self._as_loaded.sketched for row in one.rows}
        is_stacked = self._values and batch is not None and self._collate is not keep_apart
        is_alike = not sketched or sketched.issuperset(self._values)
        if not (
            is_stacked and is_alike and self._as_finished.add_stacked(self._values, batch, is_sketched=not sketched)
        ):
            for row, value in self._values.items():
                self._as_finished.add(row, value, is_sketched=row not in sketched)
        self._as_finished.finish()

    def _roll_back(self, entries: int, samples: int) -> None:
        super()._roll_back(entries, samples)
        self._values = {row: value for row, value in self._values.items() if row < samples}


def _is_numeric(leaf: Any) -> bool:
    return is_tensor(leaf) or isinstance(leaf, (np.ndarray, *NUMBERS)) or (is_vector(leaf) and type(leaf[0]) is not str)
