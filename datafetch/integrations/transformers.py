"""transformers' `Trainer`, which hands its callbacks neither a step's batch nor its loss."""

from __future__ import annotations

import sys

from datafetch.integrations.frames import calling_frames, module_of

_MODULE = "transformers.trainer"


def running_accumulation() -> int | None:
    """How many batches the calling Trainer is accumulating. `None` outside a Trainer's training step.

    The Trainer logs the sum of their losses, each divided by the number of batches or of all their tokens. So a
    backpropagated loss times this number is on the scale of the logged one.
    """
    for frame in calling_frames() if _MODULE in sys.modules else ():
        if frame.f_code.co_name == "training_step" and module_of(frame) == _MODULE:
            trainer = frame.f_locals["self"]
            batches = getattr(trainer, "current_gradient_accumulation_steps", None)
            if batches is None:
                return int(trainer.args.gradient_accumulation_steps)
            return int(batches * trainer.accelerator.gradient_accumulation_steps)
    return None
