"""Fan each hook out to a list of callbacks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from datafetch.hooks.callback import FlashCallback
from datafetch.hooks.names import checked_callbacks, hook_of
from datafetch.records.stages import RunningStage


class ControlFlow(FlashCallback):
    """Calls each of its callbacks in order. A callback is any object with some of the hooks, or a dict of them."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self._callbacks = checked_callbacks(callbacks)

    def run_for_all_callbacks(self, *args: Any, method_name: str, **kwargs: Any) -> None:
        for callback in self._callbacks:
            if hook := hook_of(callback, method_name):
                hook(*args, **kwargs)

    def on_load_sample(self, sample: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(sample, running_stage, method_name="on_load_sample")

    def on_per_sample_transform(self, sample: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(sample, running_stage, method_name="on_per_sample_transform")

    def on_collate(self, batch: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(batch, running_stage, method_name="on_collate")

    def on_per_batch_transform(self, batch: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(batch, running_stage, method_name="on_per_batch_transform")

    def on_per_sample_transform_on_device(self, sample: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(sample, running_stage, method_name="on_per_sample_transform_on_device")

    def on_per_batch_transform_on_device(self, batch: Any, running_stage: RunningStage) -> None:
        self.run_for_all_callbacks(batch, running_stage, method_name="on_per_batch_transform_on_device")
