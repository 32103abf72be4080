"""A batch's loss on the scale of the log, where transformers' `Trainer` or DeepSpeed has scaled it.

The Trainer logs the sum of an accumulation's losses. Each is divided by the number of batches or, for a language model,
is the sum over its tokens divided by the number of all the step's tokens.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch

from datafetch.frames import local_value, local_values
from datafetch.integrations.frames import calling_frames, module_of
from datafetch.interrupts import faults
from datafetch.values.fields.tokens import IGNORED

_TRAINER, _DEEPSPEED = "transformers.trainer", "deepspeed.runtime.engine"
# The nodes of a graph through which a loss passes after it has been averaged. Their first input leads on.
_AFTER_AVERAGING = ("MulBackward", "DivBackward", "AddBackward", "ToCopyBackward", "CloneBackward", "ViewBackward")


def trainer_factor(trainer: Any, loss: Any, inputs: Any, items: Any) -> Any:
    """What to multiply the loss of a Trainer's step by. Call this before the backward pass, which frees its graph.

    `items` is the step's `num_items_in_batch`. The result may be a tensor, which is not read, as that may wait.
    """
    tokens = None if items is None or not _is_divided_by(loss, items, trainer) else _tokens_in(inputs, trainer)
    if tokens is None:
        return getattr(trainer, "current_gradient_accumulation_steps", None) or trainer.args.gradient_accumulation_steps
    if not trainer.args.average_tokens_across_devices:
        share = max(1, trainer.args.n_gpu)
    else:
        # The count is then that of all ranks with data of their own, and the loss has been multiplied by their number.
        sizes = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
        share = math.prod(sizes) / trainer.accelerator.num_processes
    items = items.flatten()[0] if isinstance(items, torch.Tensor) else items
    return items * share / tokens.clamp(min=1).to(loss.device, non_blocking=not loss.is_cpu)


def _tokens_in(inputs: Any, trainer: Any) -> torch.Tensor | None:
    """The labels of one batch, counted as the Trainer counts them. Its own method would gather from all ranks."""
    labels = inputs.get("shift_labels", inputs.get("labels")) if isinstance(inputs, Mapping) else None
    if not isinstance(labels, torch.Tensor):
        return None
    is_shifted = "shift_labels" not in inputs and getattr(trainer, "_loss_shifts_labels", False)
    return (labels[..., 1:] if is_shifted else labels).ne(IGNORED).sum()


def _is_divided_by(loss: Any, items: Any, trainer: Any) -> bool:
    """Whether a loss was divided by the step's count of tokens. A user's own `compute_loss` often ignores that."""
    node = getattr(loss, "grad_fn", None)
    while node is not None and node.name().startswith(_AFTER_AVERAGING):
        if node.name() == "DivBackward0" and (divisor := saved_operand(node)) is not None and _is_same(divisor, items):
            return True
        node = node.next_functions[0][0]
    # The graph of a compiled, fused or gathered loss does not show it, so there the Trainer's belief holds.
    is_hidden = isinstance(node, torch.autograd.function.BackwardCFunction) or trainer.args.n_gpu > 1
    return bool(is_hidden and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func))


def saved_operand(node: Any) -> torch.Tensor | None:
    """What a node of a graph multiplies or divides by, if that is a constant which can still be read."""
    # Reading a tensor that checkpointing has packed would run the forward pass again.
    if node.next_functions[1][0] is not None or getattr(node._raw_saved_other, "unpack_hook", None):
        return None
    try:
        return node._saved_other  # type: ignore[no-any-return]
    except faults(RuntimeError):  # an earlier backward pass has freed it
        return None


def _is_same(divisor: torch.Tensor, items: Any) -> bool:
    if divisor.is_cpu and getattr(items, "is_cpu", True):
        return divisor.numel() == 1 and float(divisor) == float(items)
    # A model that is spread over devices has copied the count to its last one.
    return not divisor.is_cpu and (divisor is items or divisor.device != getattr(items, "device", divisor.device))


def logged_loss() -> torch.Tensor | None:
    """The loss of the backward pass that a Trainer or DeepSpeed is calling for. `None` if neither is."""
    loss = _trainer_loss()
    return _deepspeed_loss() if loss is None else loss


def _trainer_loss() -> torch.Tensor | None:
    frames = (
        (frame for frame in calling_frames() if module_of(frame) == _TRAINER) if _TRAINER in sys.modules else iter(())
    )
    if (step := next((frame for frame in frames if frame.f_code.co_name == "training_step"), None)) is None:
        return None
    own = local_values(step, ("self", "loss", "num_items_in_batch"))
    if not isinstance(loss := own.get("loss"), torch.Tensor):
        return None
    # The step has deleted its own name for the batch, but its caller has not.
    inputs = next((local_value(frame, "inputs") for frame in frames), None)
    return loss.detach() * trainer_factor(own["self"], loss, inputs, own.get("num_items_in_batch"))  # type: ignore[no-any-return]


def _deepspeed_loss() -> torch.Tensor | None:
    """The loss that a calling DeepSpeed engine was given, before it divided that and scaled it for half precision."""
    for frame in calling_frames() if _DEEPSPEED in sys.modules else ():
        if frame.f_code.co_name == "backward" and module_of(frame) == _DEEPSPEED:
            own = local_values(frame)
            batches = own["self"].gradient_accumulation_steps() if own.get("scale_wrt_gas", True) else 1
            loss: torch.Tensor = own.get("gas_scaled_loss", own["loss"]).detach() * batches
            return loss
    return None
