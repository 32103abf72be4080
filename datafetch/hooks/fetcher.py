"""The callback that keeps records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple, Self

from datafetch.capture import Capture
from datafetch.hooks.callback import FlashCallback
from datafetch.records import stages
from datafetch.records.log import LIGHT, STATS, BatchLog, Origin
from datafetch.records.stages import SPLITS, RunningStage, split_of, unknown
from datafetch.records.store import Store, parse_budget
from datafetch.tap.order import Order
from datafetch.tap.plan import Plan
from datafetch.tap.recorder import Recorder

DEFAULT_BUDGET = "256MiB"
_DEPTHS = {"light": LIGHT, "stats": STATS, "values": STATS}

# True while hooks fire for records that the fetchers have already received.
dispatching: ContextVar[bool] = ContextVar("dispatching", default=False)


class _Settings(NamedTuple):
    level: str = "values"
    budget: int = parse_budget(DEFAULT_BUDGET)
    every: int = 1


class BaseDataFetcher(FlashCallback):
    """Records each stage and op while enabled, and asks for nothing while it is not."""

    enabled: bool = False
    _settings = _Settings()

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled

    def enable(
        self, level: str = "values", *, budget: int | str = DEFAULT_BUDGET, every: int = 1
    ) -> AbstractContextManager[Self]:
        """Record inside a `with` block: one batch in `every`, within `budget` bytes."""
        if level not in _DEPTHS:
            raise ValueError(unknown("level", level, _DEPTHS))
        if isinstance(every, bool) or not isinstance(every, int) or every < 1:
            raise ValueError(f"every={every!r} must be a whole number from 1 up: one batch in so many is recorded.")
        return self._enabled(_Settings(level, parse_budget(budget), every))

    @contextmanager
    def _enabled(self, settings: _Settings) -> Iterator[Self]:
        before = self.enabled, self._settings
        self.enabled, self._settings = True, settings
        try:
            yield self
        finally:
            self.enabled, self._settings = before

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

    def _order(self, batch: int) -> Order:
        level, budget, every = self._settings
        if batch > 0 and batch % every:
            return Order()
        self._store.set_budget(budget)
        return Order(_DEPTHS[level], self._store.room_for_values if level == "values" else 0)

    def _receive(self, log: BatchLog) -> None:
        self._store.set_budget(self._settings.budget)
        self._store.add(log, with_values=self._settings.level == "values")

    def _record(self, stage: str, value: Any, running_stage: RunningStage) -> None:
        """Record a value that someone hands to a hook, outside any tapped loader."""
        if self.enabled and not dispatching.get():
            recorder = Recorder(self._order(0), Plan())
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
