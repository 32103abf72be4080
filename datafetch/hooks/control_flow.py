"""Fan each hook out to a list of callbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from datafetch.hooks.callback import FlashCallback
from datafetch.pickling import public
from datafetch.records.stages import RunningStage
from datafetch.session.callbacks import Event, Fanout


def _passing_on(name: str) -> Callable[[ControlFlow, Event], None]:
    def hook(self: ControlFlow, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name=name)

    return hook


@public
class ControlFlow(Fanout, FlashCallback):
    """Calls each of its callbacks in order. A callback is any object with some of the hooks, or a dict of them."""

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

    on_epoch_start = _passing_on("on_epoch_start")
    on_epoch_end = _passing_on("on_epoch_end")
    on_train_step_start = _passing_on("on_train_step_start")
    on_train_step_end = _passing_on("on_train_step_end")
    before_backward_pass = _passing_on("before_backward_pass")
    on_keyboard_interrupt = _passing_on("on_keyboard_interrupt")
