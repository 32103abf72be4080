"""The callback that keeps records."""

from __future__ import annotations

import dataclasses
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakSet

from datafetch.capture import Capture
from datafetch.files.live import LiveFile
from datafetch.files.writing import checked_target
from datafetch.hooks.callback import FlashCallback
from datafetch.ops.graph import OpGraph
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records import stages
from datafetch.records.log import LIGHT, STATS, BatchLog, Origin
from datafetch.records.stages import SPLITS, RunningStage, split_of, unknown
from datafetch.records.store import Store, parse_budget

DEFAULT_BUDGET = "256MiB"
_DEPTHS = {"light": LIGHT, "stats": STATS, "values": STATS}

# True while hooks fire for records that the fetchers have already received.
dispatching: ContextVar[bool] = ContextVar("dispatching", default=False)


class _Settings(NamedTuple):
    level: str = "values"
    budget: int = parse_budget(DEFAULT_BUDGET)
    every: int = 1
    to: Path | None = None


class BaseDataFetcher(FlashCallback):
    """Records each stage and op while enabled, and asks for nothing while it is not."""

    enabled: bool = False
    _settings = _Settings()
    _loop: Any = None  # follows a plain training loop, inside watch()

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled

    def enable(
        self,
        level: str = "values",
        *,
        budget: int | str = DEFAULT_BUDGET,
        every: int = 1,
        to: str | os.PathLike[str] | None = None,
    ) -> AbstractContextManager[Self]:
        """Record inside a `with` block: one batch in `every`, within `budget` bytes, and into the file `to`."""
        if level not in _DEPTHS:
            raise ValueError(unknown("level", level, _DEPTHS))
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"every={every!r} must be a whole number from 1 up: one batch in so many is recorded.")
        return self._enabled(_Settings(level, parse_budget(budget), every, None if to is None else checked_target(to)))

    @contextmanager
    def _enabled(self, settings: _Settings) -> Iterator[Self]:
        before, began = (self.enabled, self._settings), time.time()
        # A block inside another goes on writing to that one's file.
        settings = settings._replace(to=settings.to or self._settings.to)
        self.enabled, self._settings = True, settings
        try:
            yield self
        finally:
            self.enabled, self._settings = before
            if settings.to and settings.to != self._settings.to:
                self._file(settings.to).close(self._store, began)

    def watch(self, model: Any = None, criterion: Any = None, optimizer: Any = None) -> AbstractContextManager[Self]:
        """Follow a plain training loop: tie each loss to its batch, warn of NaN at once, and report at the end."""
        from datafetch.hooks.watching import watching

        return watching(self, model, criterion, optimizer)

    @property
    def capture(self) -> Capture:
        """Everything recorded since the last `reset()`."""
        return Capture(self._store)

    @property
    def batches(self) -> dict[str, dict[str, list[Any]]]:
        """The kept outputs of each stage, by split and stage."""
        found: dict[str, dict[str, list[Any]]] = {split: {} for split in SPLITS}
        for record in self.capture.records:
            if record.op is None and record.kept:
                found[record.split].setdefault(record.stage, []).append(record.value)
        return found

    def reset(self) -> None:
        """Start an empty capture. One that was taken earlier stays as it is."""
        self._store = Store(self._settings.budget)

    def attach_to_input_transform(self, input_transform: Any) -> None:
        input_transform.add_callbacks([self])

    @cached_property
    def _store(self) -> Store:
        return Store(self._settings.budget)

    @cached_property
    def _loaders(self) -> Counter[str]:
        """How many lone loaders of each split report here."""
        return Counter()

    @cached_property
    def _flows(self) -> WeakSet[Any]:
        """The control flows that we are in, for a loop's events to reach their callbacks."""
        return WeakSet()

    @cached_property
    def _recent(self) -> deque[BatchLog]:
        return deque(maxlen=32)

    @cached_property
    def _files(self) -> dict[Path, LiveFile]:
        return {}

    def _request(self, batch: int) -> RecordRequest:
        level, budget, every, _ = self._settings
        if batch > 0 and batch % every:
            return RecordRequest()
        self._store.set_budget(budget)
        return RecordRequest(_DEPTHS[level], self._store.room_for_values if level == "values" else 0)

    def _receive(self, log: BatchLog) -> None:
        self._store.set_budget(self._settings.budget)
        log = self._store.add(log, with_values=self._settings.level == "values")
        self._recent.append(dataclasses.replace(log, values={}) if log.values else log)
        if self._settings.to:
            self._file(self._settings.to).write(log, self._store)

    def _file(self, path: Path) -> LiveFile:
        return self._files.get(path) or self._files.setdefault(path, LiveFile(path))

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_flows", "_files", "_loop")}

    def _record(self, stage: str, value: Any, running_stage: RunningStage) -> None:
        """Record a value that someone hands to a hook, outside any tapped loader."""
        if self.enabled and not dispatching.get():
            recorder = Recorder(self._request(0), OpGraph())
            recorder.repeat(stage, None, value)
            origin = Origin(split_of(running_stage), sanity=running_stage == RunningStage.SANITY_CHECKING)
            self._receive(recorder.finish(origin=origin, follows=stage != stages.COLLATE))

    def on_load_sample(self, sample: Any, running_stage: RunningStage) -> None:
        self._record(stages.LOAD, sample, running_stage)

    def on_per_sample_transform(self, sample: Any, running_stage: RunningStage) -> None:
        self._record(stages.PER_SAMPLE, sample, running_stage)

    def on_collate(self, batch: Any, running_stage: RunningStage) -> None:
        self._record(stages.COLLATE, batch, running_stage)

    def on_per_batch_transform(self, batch: Any, running_stage: RunningStage) -> None:
        self._record(stages.PER_BATCH, batch, running_stage)

    def on_per_sample_transform_on_device(self, sample: Any, running_stage: RunningStage) -> None:
        self._record(stages.PER_SAMPLE_ON_DEVICE, sample, running_stage)

    def on_per_batch_transform_on_device(self, batch: Any, running_stage: RunningStage) -> None:
        self._record(stages.PER_BATCH_ON_DEVICE, batch, running_stage)
