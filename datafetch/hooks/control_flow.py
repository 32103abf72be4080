"""Fan each hook out to a list of callbacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from datafetch.hooks.callback import FlashCallback
from datafetch.hooks.names import checked_callbacks, hook_of, without_repeats
from datafetch.pickling import public
from datafetch.records.stages import RunningStage
from datafetch.training.events import Event


@public
class ControlFlow(FlashCallback):
    """Calls each of its callbacks in order. A callback is any object with some of the hooks, or a dict of them."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self._callbacks = checked_callbacks(callbacks)

    def run_for_all_callbacks(self, *args: Any, method_name: str, **kwargs: Any) -> None:
        """Call the hook `method_name` with the other arguments, on each callback that has it."""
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

    def on_epoch_start(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="on_epoch_start")

    def on_epoch_end(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="on_epoch_end")

    def on_train_step_start(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="on_train_step_start")

    def on_train_step_end(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="on_train_step_end")

    def before_backward_pass(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="before_backward_pass")

    def on_keyboard_interrupt(self, event: Event) -> None:
        """Pass the event on to each callback that has this hook."""
        self.run_for_all_callbacks(event, method_name="on_keyboard_interrupt")


def flattened(callbacks: Iterable[Any]) -> Iterator[Any]:
    for callback in callbacks:
        yield callback
        if isinstance(callback, ControlFlow):
            yield from flattened(callback._callbacks)


def emit(callbacks: Iterable[Any], event: Event) -> None:
    """Each callback gets the event once, however many control flows it is in."""
    for callback in without_repeats(flattened(callbacks)):
        hook = hook_of(callback, event.name)
        if hook and getattr(hook, "__func__", None) is not vars(ControlFlow).get(event.name, ...):
            hook(event)
