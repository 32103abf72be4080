"""What the hooks of the loop and of starting up are given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from datafetch.pickling import stored


@stored
@dataclass(frozen=True)
class Event:
    """The one argument of every hook that is not a stage's. What does not apply is `None`.

    Attributes:
        name: The hook's name, such as `on_epoch_start`.
        split: The split that is running.
        epoch: The number of the epoch.
        batch: The number of the batch within it.
        loss: The loss of the step.
        subject: The datamodule or loader that is starting up.
        seconds: How long that phase took, in the event at its end.
    """

    name: str
    split: str | None = None
    epoch: int | None = None
    batch: int | None = None
    loss: Any = None
    subject: Any = None
    seconds: float | None = None
