"""The ways in which a job trains, saves and resumes. Each runs in a fork, so it may change the source at will."""

from __future__ import annotations

import importlib
import inspect
import itertools
import pickle
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from datafetch.api.audit.trial import Plan, Trial, TrialPolicy
from datafetch.api.dry_run import DryRun, loaders_in
from datafetch.api.monitor import DataMonitor
from datafetch.api.sources import has_splits, loader_of, splits_of
from datafetch.api.transformers_monitor import TransformersMonitor
from datafetch.integrations import transformers
from datafetch.integrations.iterables.instrument import unwrapped
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.integrations.lightning.packages import PACKAGES, is_datamodule
from datafetch.integrations.models import own_code
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.distributed import global_rank, world_size
from datafetch.interrupts import ignoring


def _fabric(source: Any, is_in_our_group: bool) -> Any:
    """Sets the loaders up for their rank as Lightning would, unless the source does that itself."""
    if not is_in_our_group or transformers.is_trainer(source):
        return None
    fabric = importlib.import_module("lightning.fabric").Fabric(accelerator="cpu", devices=world_size(), strategy="ddp")
    fabric.launch()
    return fabric


def read_through(source: Any, epochs: int, seconds: float, *, is_in_our_group: bool) -> Trial:
    """Read each split with no trainer, for at most so many seconds in all. Only training gets several epochs."""
    policy = TrialPolicy()
    if transformers.is_trainer(source):
        transformers.make_trivial(source)
    with DryRun("audit", source, None, None, policy.fetcher()._session, fabric=_fabric(source, is_in_our_group)) as run:
        splits = [split for split in run.splits() if split != "predict"]
        for split in splits:
            loaders, deadline = run.loaders_if_any(split), None
            for epoch in range(epochs if split == "train" else 1):
                with closing(run.epoch(split, loaders, epoch, None)) as steps:
                    for _ in steps:
                        policy.take_all(epoch)
                        deadline = deadline or time.monotonic() + seconds / len(splits)
                        if time.monotonic() > deadline:
                            break
                if deadline and time.monotonic() > deadline:
                    break
        trial = policy.result()
    if transformers.is_trainer(source) and world_size() > 1:
        asked = source.accelerator.dispatch_batches
        trial.is_dispatched = any(facts["stream"] for facts in trial.facts.values()) if asked is None else asked
    return trial


def _lightning_of(*objects: Any) -> Any:
    """The package of the first that is a datamodule or a `LightningModule`, if any is."""
    classes = (cls for one in objects for cls in type(one).__mro__)
    modules = (cls.__module__ for cls in classes if cls.__name__ in ("LightningDataModule", "LightningModule"))
    return next((importlib.import_module(name) for one in modules for name in PACKAGES if one.startswith(name)), None)


def way_of(source: Any, model: Any) -> tuple[str, Callable[..., Trial]]:
    """The name and the function of the way in which a source resumes."""
    if _lightning_of(source, model):
        return "Lightning's Trainer", _under_lightning
    if transformers.is_trainer(source):
        return "transformers' Trainer", _under_transformers
    return "state_dict", _by_state_dict


class NoState(Exception):
    """Neither the loader nor its dataset has a `state_dict`."""


def _holder_of_state(loader: Any) -> Any:
    holders = (loader, unwrapped(loader), *(one.dataset for one in loaders_in(loader)))
    found = next((one for one in holders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")), None)
    if found is None:
        raise NoState("neither the loader nor its dataset has a state_dict")
    return found


def _by_state_dict(source: Any, model: Any, plan: Plan, *, is_in_our_group: bool) -> Trial:
    policy, resumes = TrialPolicy(), plan.resumes
    fabric = _fabric(source, is_in_our_group)
    with DryRun("audit", source, "train", None, policy.fetcher()._session, fabric=fabric) as run:
        (_, loader), *_ = each_loader(run.loaders("train"))
        holder, first, lengths = _holder_of_state(loader), 0, {}

        def save(epoch: int, batches: int | None) -> None:
            for stop in (one for one in plan.saves if one[:2] == (epoch, batches)):
                plan.checkpoint(stop).with_suffix(f".{global_rank()}").write_bytes(pickle.dumps(holder.state_dict()))
                policy.saved(stop)

        if resumes:
            # The fork before this one wrote it.
            holder.load_state_dict(pickle.loads(plan.checkpoint(resumes).with_suffix(f".{global_rank()}").read_bytes()))
            first = resumes.epoch + (resumes.batches is None)
        for epoch in range(first, plan.epochs):
            run.trainer.current_epoch = epoch
            for inner in loaders_in(loader):
                driving.set_epoch(inner, epoch, epoch)
            getattr(loader, "set_epoch", lambda epoch: None)(epoch)
            done = (resumes.batches or 0) if resumes and epoch == resumes.epoch else 0
            # A faulty resume may run on for a whole epoch, and must still end.
            most = plan.length - done if plan.is_cut else 2 * plan.length + 2
            iterator, count = iter(loader), 0
            for count, _ in enumerate(itertools.islice(iterator, most), 1):
                policy.take_all(epoch)
                save(epoch, count)
            save(epoch, None)
            driving.close_iterator(loader, iterator)
            lengths["train", 0, epoch, global_rank()] = count, count < most
        trial = policy.result()
    trial.lengths = lengths
    return trial


def _silent(monitor: Any, policy: TrialPolicy) -> Any:
    monitor._reports, monitor._options, monitor.data_fetcher = False, {}, policy.fetcher()
    return monitor


def _under_lightning(source: Any, model: Any, plan: Plan, *, is_in_our_group: bool) -> Trial:
    lightning: Any = _lightning_of(source, model)
    policy = TrialPolicy()
    if has_splits(source):
        loaders = splits_of("audit", source, lambda note: None).get("train", list)()
        source = loaders[0] if len(loaders) == 1 else loaders
    elif not is_datamodule(source):
        source = loader_of("audit", source)

    def users_hook(name: str) -> Callable[..., None]:
        """A module may tell its loader the epoch, or save its state, in these."""

        def hook(self: Any, *args: Any) -> None:
            with ignoring():  # It may need the real model's outputs.
                model.trainer = self.trainer
                getattr(model, name)(*args)

        return hook

    class Stand(lightning.LightningModule):  # type: ignore[misc]
        on_train_epoch_start = users_hook("on_train_epoch_start")
        on_save_checkpoint = users_hook("on_save_checkpoint")
        on_load_checkpoint = users_hook("on_load_checkpoint")

        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, *args: Any) -> Any:
            return self.weight * 0

        def configure_optimizers(self) -> Any:
            # Asking for this makes the loader before the checkpoint's state is there.
            if model is not None and own_code.mentions(model, "estimated_stepping_batches"):
                _ = self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    class Saver(lightning.callbacks.Checkpoint):  # type: ignore[misc]
        def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
            self.save(trainer, args[-1] + 1)

        def on_train_epoch_end(self, trainer: Any, *args: Any) -> None:
            self.save(trainer, None)

        def save(self, trainer: Any, batches: int | None) -> None:
            for stop in (one for one in plan.saves if one[:2] == (trainer.current_epoch, batches)):
                trainer.save_checkpoint(plan.checkpoint(stop))
                policy.saved(stop)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy="ddp" if is_in_our_group else "auto",
        max_epochs=plan.epochs,
        limit_train_batches=plan.length if plan.is_cut else None,
        limit_val_batches=0,
        callbacks=[_silent(DataMonitor(), policy), Saver()],
        default_root_dir=plan.folder,
        **quiet,
    )
    # The checkpoint is our own, and a datamodule may put any object into it.
    options = {"weights_only": False} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
    trainer.fit(Stand(), source, ckpt_path=plan.resumes and plan.checkpoint(plan.resumes), **options)
    return policy.result()


def _under_transformers(trainer: Any, model: Any, plan: Plan, *, is_in_our_group: bool) -> Trial:
    policy, arguments = TrialPolicy(), trainer.args
    transformers.make_trivial(trainer)
    steps = -(-plan.length // arguments.gradient_accumulation_steps)
    has_epochs = not plan.is_cut and hasattr(trainer.train_dataset, "__len__")
    arguments.num_train_epochs, arguments.max_steps = plan.epochs, -1 if has_epochs else steps * plan.epochs
    arguments.output_dir = str(plan.folder)

    class Saver(importlib.import_module("transformers").TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            for stop in plan.saves:
                within = min(-(-(stop.batches or plan.length) // args.gradient_accumulation_steps), steps)
                if state.global_step == stop.epoch * steps + within:
                    control.should_save = True
                    policy.saved(stop)
                    plan.checkpoint(stop).write_text(f"checkpoint-{state.global_step}")

    trainer.add_callback(Saver())
    trainer.add_callback(_silent(TransformersMonitor(), policy))
    trainer.train(plan.resumes and str(plan.folder / plan.checkpoint(plan.resumes).read_text()))
    return policy.result()
