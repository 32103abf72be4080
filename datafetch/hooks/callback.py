"""The base class of callbacks."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback

from datafetch.pickling import public
from datafetch.records.stages import RunningStage
from datafetch.session.callbacks import Listener


@public
class FlashCallback(Listener, Callback):
    """A Lightning callback that also sees a copy of each stage's output, in the consuming process."""

    def on_load_sample(self, sample: Any, running_stage: RunningStage) -> None:
        """A sample was loaded."""

    def on_per_sample_transform(self, sample: Any, running_stage: RunningStage) -> None:
        """A sample was transformed."""

    def on_collate(self, batch: Any, running_stage: RunningStage) -> None:
        """Samples were collated."""

    def on_per_batch_transform(self, batch: Any, running_stage: RunningStage) -> None:
        """A batch is ready to move to the device."""

    def on_per_sample_transform_on_device(self, sample: Any, running_stage: RunningStage) -> None:
        """A sample was transformed on the device."""

    def on_per_batch_transform_on_device(self, batch: Any, running_stage: RunningStage) -> None:
        """A batch is ready for the model."""
