"""transformers' `Trainer`, which hands its callbacks neither a step's batch nor its loss."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datafetch.frames import local_value
from datafetch.integrations.frames import calling_frames, module_of
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.subclass import per_class, with_base
from datafetch.pickling import stored
from datafetch.values.packages import is_from

_MODULE = "transformers.trainer"
# The private method that writes a checkpoint, with the history of the logs in it.
SAVE_CHECKPOINT = "_save_checkpoint"


def is_trainer(source: object) -> bool:
    return any(cls.__module__ == _MODULE and cls.__name__ == "Trainer" for cls in type(source).__mro__)


def loaders_by_split(trainer: Any) -> dict[str, Callable[[], list[Any]]]:
    """For each split that a Trainer has data for, the function that makes its loaders as the Trainer does."""

    def evaluation() -> list[Any]:
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
        return [trainer.get_eval_dataloader(name) for name in names]

    def is_defined(kind: str) -> bool:
        getter = getattr(trainer, f"get_{kind}_dataloader")
        is_own = not is_from(getter, "transformers", "trl")
        return is_own or getattr(trainer, f"{kind}_dataset") is not None

    found = {"train": ("train", lambda: [trainer.get_train_dataloader()]), "val": ("eval", evaluation)}
    return {
        split: functools.partial(_unnoticed, trainer, make) for split, (kind, make) in found.items() if is_defined(kind)
    }


def _unnoticed(trainer: Any, make: Callable[[], list[Any]]) -> list[Any]:
    """Make loaders that neither the Trainer nor its accelerator keeps, and that are not those which it keeps."""
    prepared, kept = list(trainer.accelerator._dataloaders), vars(trainer).pop("_eval_dataloaders", None)
    try:
        # Accelerate's part of a loader only moves the batches, and would tell the accelerator of our iterating.
        return [loader if (inner := torch_loader(loader)) is None else inner for loader in make()]
    finally:
        trainer.accelerator._dataloaders[:] = prepared
        vars(trainer).pop("_eval_dataloaders", None)
        vars(trainer).update({} if kept is None else {"_eval_dataloaders": kept})


def data_of(trainer: Any) -> list[Any]:
    """The objects of a Trainer that reading its data may change."""
    return [trainer.train_dataset, trainer.eval_dataset, trainer.data_collator]


def make_trivial(trainer: Any) -> None:
    """Have a Trainer load its data and resume as ever, on the CPU, with no real model, callback or evaluation.

    This cannot be undone, so it is for a forked process.
    """
    import torch

    trainer._set_signature_columns_if_needed()
    arguments, stand_in = trainer.args, torch.nn.Linear(1, 1)
    off = "fp16 bf16 torch_compile gradient_checkpointing push_to_hub load_best_model_at_end eval_on_start"
    off += " dataloader_pin_memory auto_find_batch_size include_num_input_tokens_seen average_tokens_across_devices"
    vars(arguments).update({name: False for name in off.split() if vars(arguments).get(name) is True})
    vars(arguments).update(use_cpu=True, optim="sgd", mixed_precision="no", save_total_limit=None, report_to=[])
    vars(arguments).update(
        dict.fromkeys(("deepspeed", "deepspeed_plugin", "neftune_noise_alpha", "metric_for_best_model"))
    )
    vars(arguments).update({f"{what}_strategy": "no" for what in ("save", "eval", "logging")}, fsdp=[])
    # The batches stay as large as all of this process's GPUs make them.
    arguments.per_device_train_batch_size = arguments.train_batch_size
    sys.modules["accelerate.state"].AcceleratorState._reset_state(reset_partial_state=True)
    vars(arguments).pop("_setup_devices", None)
    _ = arguments.device
    trainer.model = trainer.model_wrapped = stand_in
    trainer.model_init = trainer.optimizer = trainer.lr_scheduler = trainer.neftune_noise_alpha = None
    trainer.create_accelerator_and_postprocess()
    optimizer = torch.optim.SGD(stand_in.parameters(), 0.1)
    flow = importlib.import_module("transformers.trainer_callback").DefaultFlowCallback
    trainer.callback_handler.callbacks[:] = [flow()]
    skipped = "save_model _save_optimizer_and_scheduler _load_from_checkpoint _load_optimizer_and_scheduler"
    vars(trainer).update(dict.fromkeys(skipped.split(), lambda *args, **kwargs: None))
    vars(trainer)["create_optimizer"] = lambda *args: vars(trainer).update(optimizer=optimizer) or optimizer
    vars(trainer)["training_step"] = lambda *args, **kwargs: torch.zeros(())
    vars(trainer)["floating_point_ops"] = lambda *args: 0


def calling_trainer() -> Any:
    """The Trainer that is calling a callback, which it does not pass itself to. `None` if there is none."""
    frames = calling_frames() if _MODULE in sys.modules else ()
    owners = (local_value(frame, "self") for frame in frames if "self" in frame.f_code.co_varnames[:1])
    return next(filter(is_trainer, owners), None)


def is_evaluating() -> bool:
    """Whether a Trainer's evaluation is among the callers."""
    frames = calling_frames() if _MODULE in sys.modules else ()
    return any(frame.f_code.co_name == "evaluation_loop" and module_of(frame) == _MODULE for frame in frames)


def running_train_loader() -> Any:
    """The training loader of the calling Trainer. Version 4.49 does not pass it to callbacks."""
    loaders = (local_value(frame, "train_dataloader") for frame in calling_frames() if module_of(frame) == _MODULE)
    return next((one for one in loaders if one is not None), None)


@stored
@per_class
def as_callback(cls: type) -> type:
    """A subclass that is a `TrainerCallback` too. Only this imports transformers."""
    callback = importlib.import_module("transformers.trainer_callback").TrainerCallback
    return cls if issubclass(cls, callback) else with_base(cls, callback, as_callback)


def intercept(trainer: Any, name: str, around: Callable[..., Any]) -> Callable[[], Any]:
    """Make one Trainer's method call `around(method, ...)`, and return the function that undoes this."""
    attributes = vars(trainer)
    if not hasattr(trainer, name):
        return lambda: None
    own = attributes.get(name)
    # Not the bound method, which pickle would look up by name, and so find the replacement.
    attributes[name] = functools.partial(around, own or functools.partial(getattr(type(trainer), name), trainer))
    return functools.partial(attributes.__setitem__, name, own) if own else functools.partial(attributes.pop, name)


@contextmanager
def history_without(trainer: Any, is_left_out: Callable[[str], bool]) -> Iterator[None]:
    """Hide some keys of the Trainer's `log_history` inside a block."""
    history = trainer.state.log_history
    trainer.state.log_history = [{key: one[key] for key in one if not is_left_out(key)} for one in history]
    try:
        yield
    finally:
        trainer.state.log_history = history


def running_step(error: BaseException | None = None) -> int | None:
    """The step at which the calling Trainer will log its training step. `None` outside one.

    With an `error`, it is the step which that came from.
    """
    frames = calling_frames() if error is None else (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for frame in frames if _MODULE in sys.modules else ():
        if frame.f_code.co_name == "training_step" and module_of(frame) == _MODULE:
            return logged_step(local_value(frame, "self"))
    return None


def logged_step(trainer: Any) -> int:
    """The step at which a Trainer will log the optimizer step that it is working on."""
    return int(trainer.state.global_step) + 1
