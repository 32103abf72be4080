"""The callback that keeps records."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self

from datafetch.analysis.checks.checking import judge_values
from datafetch.capture import Capture
from datafetch.hooks.callback import FlashCallback
from datafetch.incidents import watchdog
from datafetch.ops.graph import OpGraph
from datafetch.pickling import old_names, public
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import FOLLOW_UP
from datafetch.records import stages
from datafetch.records.log import Origin
from datafetch.records.stages import SPLITS, RunningStage, split_of
from datafetch.session.arrivals import Training
from datafetch.session.callbacks import Event, emit
from datafetch.session.observers import Fetcher, dispatching
from datafetch.session.session import Session
from datafetch.session.settings import DEFAULT_BUDGET, DEFAULT_STALL, Settings, checked_settings
from datafetch.training.plain_loop import watching


@public
class BaseDataFetcher(Fetcher, FlashCallback):
    """Records each stage and op of its sources while it is enabled, and costs next to nothing while it is not.

    Attributes:
        enabled: Whether it records. `enable` sets this for the length of a block.
    """

    enabled: bool = False

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._session = Session()  # now, so that ranks which are forked later share its run id

    def enable(
        self,
        level: str = "values",
        *,
        budget: int | str = DEFAULT_BUDGET,
        every: int = 1,
        to: str | os.PathLike[str] | None = None,
        lines: bool | None = None,
        stall: float = DEFAULT_STALL,
    ) -> AbstractContextManager[Self]:
        """Record inside a `with` block. Blocks may nest, and the records of several add up until `reset`.

        Args:
            level: "light" records types, shapes and times, "stats" adds ranges, means and NaN counts, and "values"
                adds a copy of each value. "auto" is for a whole run: it keeps a journal of every batch in
                `capture.steps`, judges the values of each loader's first batches, and records a few with statistics
                and lines.
            budget: The most memory that the records may take, as bytes or as text such as "1GiB".
            every: Record one batch in so many.
            to: A capture file to write while the run goes on.
            lines: Whether to record each statement of your own code, in `capture.lines`. Left out, only level
                "auto" does. With `False` the capture holds none of your code, also where an inner block leaves it out.
            stall: Report a `stall` once the loop has waited this many seconds for a batch. It never ends the run.
        """
        return self._enabled(checked_settings(level, budget=budget, every=every, to=to, lines=lines, stall=stall))

    @contextmanager
    def _enabled(self, settings: Settings | None, run: Training | None = None) -> Iterator[Self]:
        """Record inside a block. With no `settings`, that is as now if the fetcher is enabled, and else at `auto`."""
        settings = settings or (self._session.settings if self.enabled else Settings("auto"))
        self._session.archive.judge_with(judge_values)
        # For each open block, what `enabled` goes back to. If an outer one ends first, the next takes that over.
        blocks: dict[int, bool] = vars(self).setdefault("_was_enabled", {})
        blocks[key := max(blocks, default=0) + 1] = self.enabled
        with self._session.configured(settings, run):
            try:
                self.enabled = True
                watchdog.wake()
                yield self
            finally:
                try:
                    watchdog.settle()
                finally:
                    if later := [one for one in blocks if one > key]:
                        blocks[later[0]] = blocks.pop(key)
                    else:
                        self.enabled = blocks.pop(key)

    def _emit(self, event: Event, listeners: Sequence[Any]) -> None:
        """Give an event to this fetcher, to the callbacks of the sources that it records, and to `listeners`."""
        emit([self, *self._session.sinks, *listeners], event)

    def watch(self, model: Any = None, criterion: Any = None, optimizer: Any = None) -> AbstractContextManager[Self]:
        """Follow a plain training loop inside a `with` block, at level "auto" unless the fetcher is enabled.

        It ties each loss to its batch, warns at once of a batch that is not finite, and reports at the end. Each
        argument is optional, and gets the loop's events if it has their hooks.
        """
        return watching(self, model, criterion, optimizer)

    @property
    def capture(self) -> Capture:
        """Everything recorded since the last `reset()`."""
        return Capture(self._session.store)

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
        self._session.reset()

    def attach_to_input_transform(self, input_transform: Any) -> None:
        """Record the datamodules that use this `InputTransform`."""
        input_transform.add_callbacks([self])

    @cached_property
    def _session(self) -> Session:  # type: ignore[override]
        """Made on first use, since a subclass need not call our constructor."""
        session = Session()
        if "_store" in vars(self):  # A fetcher that version 0.1 pickled holds its settings and its store itself.
            session.__setstate__(
                {"settings": vars(self).pop("_settings", Settings()), "store": vars(self).pop("_store")}
            )
        return session

    def _record(self, stage: str, value: Any, running_stage: RunningStage) -> None:
        """Record a value that someone hands to a hook, outside any instrumented loader."""
        if self.enabled and not dispatching.get():
            recorder = Recorder(self._session.request(FOLLOW_UP), OpGraph())
            recorder.repeat(stage, None, value)
            origin = Origin(split_of(running_stage), sanity=running_stage == RunningStage.SANITY_CHECKING)
            self._session.policy.receive(recorder.finish(origin=origin, follows=stage != stages.COLLATE))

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


__getattr__ = old_names(__name__)
