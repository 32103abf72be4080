"""Drive a source as a Trainer would, without one. `peek`, `scan` and `replay` each make such a dry run."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from datafetch.api.rewind import Rewind
from datafetch.api.wrap import instrumentation_in, not_a_source, observers_for
from datafetch.hooks.fetcher import fetcher_for
from datafetch.integrations.lightning.datamodule import (
    DataModuleInstrumentation,
    each_loader,
    instrument_datamodule,
    map_loaders,
    own_hook,
    uncombined,
)
from datafetch.integrations.lightning.fabric import callbacks_of
from datafetch.integrations.lightning.packages import is_datamodule, trainer_states
from datafetch.integrations.lightning.stand_in import StandInTrainer
from datafetch.integrations.lightning.transfer import is_default
from datafetch.integrations.models.reading import note_model
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.loader import instrument_loader
from datafetch.integrations.wrappers import torch_loader
from datafetch.ops.declared import keep_apart
from datafetch.recording.loading import NoBatch
from datafetch.recording.session import Session
from datafetch.records.stages import SPLITS, split_of

# A bare dataset has no batches; this many samples count as one.
_DATASET_BATCH = 8
_END: Any = object()


def checked_batches(batches: object) -> None:
    if batches is not None and (isinstance(batches, bool) or not isinstance(batches, int) or batches < 1):
        raise ValueError(f"batches={batches!r} must be a whole number from 1 up.")


class DryRun(ExitStack):
    """Runs a source's set-up, loaders and transfer hooks into a session, and afterwards puts back what that advanced.

    `caller` is the public function's name, for error messages. With `tolerant`, a transfer hook that raises is
    recorded, and the run goes on.
    """

    def __init__(
        self,
        caller: str,
        source: Any,
        split: str | None,
        model: Any,
        session: Session,
        *,
        tolerant: bool = False,
        fabric: Any = None,
    ) -> None:
        super().__init__()
        self._tolerant, self._fabric = tolerant, fabric
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model= is an nn.Module, such as a LightningModule, but got a {type(model).__name__}.")
        note_model(session.store.run, model)
        # From here on, only a model with transfer hooks takes part.
        model = model if hasattr(model, "on_after_batch_transfer") else None
        self._source, self._model, self._asked = source, model, None if split is None else split_of(split)
        self._set_up: set[str] = set()
        self._session = session
        self._loader: Any = None
        if not is_datamodule(source):
            self._loader = source if torch_loader(source) is not None else _dataset_loader(caller, source)
            self._asked = self._asked or getattr(instrumentation_in(source), "split", None) or "train"
        self._observers = observers_for(source, fetcher_for(session), callbacks_of(fabric))
        self.trainer = StandInTrainer(model, trainer_states(source))
        if fabric is not None:
            self.trainer.join(fabric)
        self.datamodule: Any = None

    def __enter__(self) -> DryRun:
        super().__enter__()
        try:
            self._attach()
        except BaseException:
            self.close()
            raise
        return self

    def _attach(self) -> None:
        self._rewind = Rewind()
        self.callback(self._pass_on_notes)
        self.enter_context(self._rewind)
        self._rewind.remember_device(self.trainer.strategy.root_device)
        self._rewind.remember([self._source, self._model])
        datamodule = self._source
        if self._loader is not None:
            if self._model is None:
                return
            datamodule = LightningDataModule()
            setattr(datamodule, f"{self._asked}_dataloader", lambda: self._loader)
        self.datamodule = self.trainer.datamodule = instrument_datamodule(
            datamodule, DataModuleInstrumentation(self._observers, self.trainer)
        )
        self.callback(setattr, datamodule, "trainer", getattr(datamodule, "trainer", None))
        datamodule.trainer = self.trainer
        self.trainer.attach_model(self)
        self.splits()

    def _pass_on_notes(self) -> None:
        for note in self._rewind.notes:
            self._session.note(note)

    def splits(self) -> list[str]:
        """The split that was asked for, or else all that the source defines."""
        if self._loader is not None:
            return [self._asked or "train"]
        defined = [split for split in SPLITS if self._defines(split)]
        name = type(self._source).__name__
        if not defined:
            raise ValueError(f"{name} has no data: it defines no train_dataloader, nor a loader for another split.")
        if self._asked and self._asked not in defined:
            raise ValueError(f"{name} has no {self._asked} split: it has {', '.join(defined)}.")
        return [self._asked] if self._asked else defined

    def _defines(self, split: str) -> bool:
        return self._loader is None and not is_default(own_hook(self._source, f"{split}_dataloader"))

    def _function(self, split: str) -> str:
        """The Trainer's function that would run this split."""
        return {"train": "fit", "val": "fit" if self._defines("train") else "validate"}.get(split, split)

    @property
    def is_lone(self) -> bool:
        """Whether the source is a loader or a dataset, and not a datamodule."""
        return self._loader is not None

    def loaders(self, split: str, *, set_up_anew: bool = True) -> Any:
        """What the split's hook returns, instrumented, after the `setup` that a Trainer would have called."""
        function = self._function(split)
        self.trainer.current_epoch = 0
        self.trainer.enter(function, split)
        loaders: Any = None
        if self.datamodule is None:
            instrumentation = LoaderInstrumentation(self._observers, split)
            instrumentation.stand_in_trainer = self.trainer
            loaders = instrument_loader(self._loader, instrumentation, detached=True)
        elif not set_up_anew:
            # A second setup might split the data differently, so it runs only if there has been none.
            with suppress(Exception):
                loaders = getattr(self.datamodule, f"{split}_dataloader")()
                loaders = (
                    loaders if all(getattr(one, "dataset", 0) is not None for _, one in each_loader(loaders)) else None
                )
        if loaders is None:
            self._call_setup(function)
            self.trainer.enter(function, split)
            loaders = getattr(self.datamodule, f"{split}_dataloader")()
        loaders = uncombined(loaders)
        if self._fabric is not None:
            loaders = map_loaders(loaders, self._distributed)
        for _, loader in each_loader(loaders):
            inner = torch_loader(loader)
            self._rewind.remember(loader if inner is None else vars(inner))
            self._rewind.remember_samplers(inner)
            self.callback(driving.stop_persistent_workers, inner)
        return loaders

    def _distributed(self, loader: Any) -> Any:
        """The loader as Fabric sets it up, with a distributed sampler and seeded workers."""
        if not issubclass(type(loader), DataLoader):
            return loader
        return torch_loader(self._fabric.setup_dataloaders(loader, move_to_device=False))

    def _call_setup(self, function: str) -> None:
        self.trainer.enter(function, None)
        if not self._set_up:
            per_node = getattr(self.datamodule, "prepare_data_per_node", True)
            if (self.trainer.local_rank if per_node else self.trainer.global_rank) == 0:
                with self._rewind.keeping():
                    self.datamodule.prepare_data()
            self.trainer.strategy.barrier()
        if function not in self._set_up:
            self._set_up.add(function)
            with self._rewind.keeping():
                self.datamodule.setup(stage=self.trainer.state.fn)

    def alone(self, split: str, loader: Any, number: int, epoch: int, batches: int) -> Generator[None, None, None]:
        """Run one loader of a split, and only its last batch through the transfer hooks."""
        self.trainer.current_epoch = epoch
        hooks_run = (
            self.datamodule is not None and split not in self.datamodule._datafetch_instrumentation.transfers.paths
        )
        with self._in_mode(split):
            for step, (_, parts) in enumerate(_zipped([loader], epoch, batches), 1):
                if hooks_run and step == batches and parts[0] is not NoBatch:
                    self.transfer(parts[0], number)
                yield

    def epoch(self, split: str, loaders: Any, epoch: int, batches: int | None) -> Generator[int, None, None]:
        """Run up to `batches` of each loader through the transfer hooks, yielding the loader's number for each."""
        self.trainer.enter(self._function(split), split)
        self.trainer.current_epoch = epoch
        flat = [] if loaders is None else [loader for _, loader in each_loader(loaders)]
        together = self.datamodule is not None and split in self.datamodule._datafetch_instrumentation.transfers.paths
        with self._in_mode(split):
            for group in [list(range(len(flat)))] if together else [[number] for number in range(len(flat))]:
                for fresh, parts in _zipped([flat[number] for number in group], epoch, batches):
                    if self.datamodule is not None and not any(part is NoBatch for part in parts):
                        batch = _combined(loaders, parts) if together else parts[0]
                        self.transfer(batch, 0 if together else group[0])
                    yield from (group[at] for at in fresh)

    def transfer(self, batch: Any, loader: int) -> None:
        try:
            batch = self._fabric.strategy.precision.convert_input(batch) if self._fabric else batch
            batch = self.datamodule.on_before_batch_transfer(batch, loader)
            batch = self.datamodule.transfer_batch_to_device(batch, self.trainer.strategy.root_device, loader)
            self.datamodule.on_after_batch_transfer(batch, loader)
        except Exception as error:
            is_recorded = any(note.startswith("datafetch:") for note in getattr(error, "__notes__", ()))
            if not (self._tolerant and is_recorded):
                raise

    @contextmanager
    def _in_mode(self, split: str) -> Iterator[None]:
        """Run evaluation as a Trainer does: without gradients, and with the model in eval mode."""
        modes = [(module, module.training) for module in self._model.modules()] if self._model is not None else []
        try:
            if modes and split != "train":
                self._model.eval()
            with torch.set_grad_enabled(split == "train" and torch.is_grad_enabled()):
                yield
        finally:
            for module, training in modes:
                module.training = training


def _dataset_loader(caller: str, dataset: Any) -> DataLoader[Any]:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, type | str | bytes | dict) or not (isinstance(dataset, Dataset) or indexable):
        raise TypeError(not_a_source(caller, dataset, "a LightningDataModule, a DataLoader or a Dataset"))
    if isinstance(dataset, list | tuple) and dataset and torch_loader(dataset[0]) is not None:
        raise TypeError(f"{caller}() takes one loader, but got several. Pass each, or a datamodule that returns them.")
    return DataLoader(dataset, batch_size=_DATASET_BATCH, collate_fn=keep_apart)


def _zipped(loaders: list[Any], epoch: int, batches: int | None) -> Iterator[tuple[list[int], list[Any]]]:
    """Yield which loaders gave a new batch, and a batch of each, until the longest ends. Others repeat their last."""
    iterators = []
    try:
        for loader in loaders:
            driving.set_epoch(torch_loader(loader), epoch)
            iterators.append(iter(loader))
        parts, step = [NoBatch] * len(loaders), 0
        while batches is None or step < batches:
            fetched = {at: part for at, one in enumerate(iterators) if (part := next(one, _END)) is not _END}
            if not fetched:
                return
            parts, step = [fetched.get(at, part) for at, part in enumerate(parts)], step + 1
            yield list(fetched), parts
    finally:
        # Not left to the collector: an exception's traceback would keep the workers alive.
        for loader, iterator in zip(loaders, iterators, strict=False):
            driving.close_iterator(loader, iterator)


def _combined(loaders: Any, parts: list[Any]) -> Any:
    remaining = iter(parts)
    return map_loaders(loaders, lambda _: next(remaining))
