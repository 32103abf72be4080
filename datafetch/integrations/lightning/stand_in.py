"""What a datamodule or a model finds at `self.trainer` while no Trainer runs."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch

from datafetch.records.stages import running_stage_of


class StandInTrainer:
    """Has the attributes of a Trainer that data code reads.

    A real Trainer would set process-wide state, such as the rank that Lightning's logging goes by. `states` is the
    module with Lightning's enums, or `None` if no code of Lightning's takes part.
    """

    is_stand_in = True

    def __init__(self, model: Any, states: Any) -> None:
        self._states, self.launch_seed = states, os.environ.get("PL_GLOBAL_SEED")
        device = getattr(model, "device", torch.device("cpu"))
        self.lightning_module = self.model = model
        self.datamodule: Any = None
        # Gets a dataset and a batch's indices, just before the batch is made in this process.
        self.before_fetch: Callable[[Any, Any], None] = lambda dataset, indices: None
        self.state = SimpleNamespace(fn=None, stage=None)
        self.current_epoch = self.global_step = self.global_rank = self.local_rank = self.node_rank = 0
        self.world_size = self.num_devices = self.num_nodes = self.accumulate_grad_batches = self.max_epochs = 1
        self.is_global_zero, self.sanity_checking, self.fast_dev_run = True, False, False
        self.max_steps, self.precision, self.reload_dataloaders_every_n_epochs = -1, "32-true", 0
        self.logger = self.ckpt_path = self.distributed_sampler_kwargs = None
        self.loggers: list[Any] = []
        self.callbacks: list[Any] = []
        self.strategy = SimpleNamespace(root_device=device, barrier=lambda *args, **kwargs: None)

    def attach_model(self, stack: ExitStack) -> None:
        """Be the model's `trainer` until `stack` closes."""
        if (model := self.lightning_module) is not None:
            stack.callback(setattr, model, "trainer", model._trainer)
            model.trainer = self

    def join(self, fabric: Any) -> None:
        """Take the ranks and the precision of a launched Fabric."""
        for name in ("global_rank", "local_rank", "node_rank", "world_size", "is_global_zero", "strategy"):
            setattr(self, name, getattr(fabric, name))
        self.num_nodes = getattr(fabric.strategy, "num_nodes", 1)
        self.num_devices, self.precision = self.world_size // self.num_nodes, fabric.strategy.precision.precision
        self.distributed_sampler_kwargs = getattr(fabric.strategy, "distributed_sampler_kwargs", None)

    def enter(self, function: str, split: str | None) -> None:
        """Pretend to run a split within `fit`, `validate`, `test` or `predict`."""
        self.state.fn, self.state.stage = function, split and running_stage_of(split)
        if self._states is not None:
            self.state.fn = self._states.TrainerFn(function)
            self.state.stage = split and self._states.RunningStage(running_stage_of(split).value)
        self.training, self.validating = split == "train", split == "val"
        self.testing, self.predicting = split == "test", split == "predict"
        self.evaluating = self.validating or self.testing

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Your code reads trainer.{name}, but datafetch runs it with a stand-in for the Trainer, which has no "
            f"such attribute. To record under a real Trainer, use datafetch.wrap."
        )
