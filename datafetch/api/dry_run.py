"""Drive a source as a Trainer would, without one. `peek`, `scan` and `replay` each make such a dry run."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from datafetch.api.rewind import Rewind
from datafetch.api.sources import (
    Splits,
    as_split,
    has_splits,
    instrument_any,
    instrumentation_in,
    loader_of,
    observers_for,
    splits_of,
)
from datafetch.integrations import accelerate, transformers
from datafetch.integrations.iterables.contents import contents_of
from datafetch.integrations.iterables.instrument import unwrapped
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
from datafetch.integrations.tokenizers.finding import note_tokenizer
from datafetch.integrations.torch import driving
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.wrappers import torch_loader
from datafetch.interrupts import faults, ignoring
from datafetch.recording.loading import NoBatch
from datafetch.records.alerts import reason_for
from datafetch.records.log import Origin
from datafetch.records.stages import SPLITS
from datafetch.session.observers import Fetcher
from datafetch.session.session import Session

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
        self._is_trainer = transformers.is_trainer(source)
        model = source.model if self._is_trainer and model is None else model
        note_model(session.store.run, model)
        if self._is_trainer or is_datamodule(source):
            note_tokenizer(session.store.run, source, model)
        # From here on, only a model with transfer hooks takes part.
        model = model if hasattr(model, "on_after_batch_transfer") else None
        self._source, self._model, self._asked = source, model, as_split(source, split)
        self._set_up: set[str] = set()
        self._session = session
        self._splits: Splits | None = None  # of a source that is no datamodule
        self.is_lone = not (is_datamodule(source) or has_splits(source))  # whether it is one loader or dataset
        if self.is_lone:
            loader = loader_of(caller, source)
            self._asked = self._asked or getattr(instrumentation_in(source), "split", None) or "train"
            self._splits = {self._asked: lambda: [loader]}
        elif not is_datamodule(source):
            self._splits = splits_of(caller, source, session.note)
        self.errors: dict[str, Exception] = {}  # of the splits that could not be set up
        self._observers = observers_for(source, Fetcher(session), callbacks_of(fabric))
        self.trainer = StandInTrainer(
            model, trainer_states(source) if model is not None or is_datamodule(source) else None
        )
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
        self._rewind.remember([transformers.data_of(self._source) if self._is_trainer else self._source, self._model])
        self.trainer.before_fetch = self._rewind.remember_samples
        datamodule = self._source
        if self._splits is not None:
            if self._model is None:
                return
            from lightning.pytorch import LightningDataModule  # A model with transfer hooks has imported it.

            datamodule = LightningDataModule()
            for split in self._splits:
                setattr(datamodule, f"{split}_dataloader", functools.partial(self._own_loaders, split))
        self.datamodule = self.trainer.datamodule = instrument_datamodule(
            datamodule, DataModuleInstrumentation(self._observers, self.trainer)
        )
        self.callback(setattr, datamodule, "trainer", getattr(datamodule, "trainer", None))
        datamodule.trainer = self.trainer
        self.trainer.attach_model(self)
        self.push(self._rewind.put_back)
        self.splits()

    def _pass_on_notes(self) -> None:
        for note in self._rewind.notes:
            self._session.note(note)

    def splits(self) -> list[str]:
        """The split that was asked for, or else all that the source defines."""
        defined = [split for split in SPLITS if self._defines(split)]
        name = type(self._source).__name__
        if not defined and self._is_trainer:
            raise ValueError(f"{name} has no data: it was given neither a train_dataset nor an eval_dataset.")
        if not defined:
            raise ValueError(f"{name} has no data: it defines no train_dataloader, nor a loader for another split.")
        if self._asked and self._asked not in defined:
            raise ValueError(f"{name} has no {self._asked} split: it has {', '.join(defined)}.")
        return [self._asked] if self._asked else defined

    def _defines(self, split: str) -> bool:
        if self._splits is not None:
            return split in self._splits
        return not is_default(own_hook(self._source, f"{split}_dataloader"))

    def tells_epoch(self, loader: Any) -> bool:
        """Whether the dataset of one of the source's loaders is told the epoch when the source itself runs."""
        return self._is_trainer or accelerate.tells_epoch(loader)

    def _function(self, split: str) -> str:
        """The Trainer's function that would run this split."""
        return {"train": "fit", "val": "fit" if self._defines("train") else "validate"}.get(split, split)

    def _own_loaders(self, split: str) -> Any:
        """The loader of a split of a source that is no datamodule, or a list if it has several."""
        assert self._splits is not None
        loaders = self._splits[split]()
        return loaders[0] if len(loaders) == 1 else loaders

    def loaders_if_any(self, split: str) -> Any:
        """As `loaders`, but `None` for one of several splits that cannot be set up. Its exception is in `errors`."""
        try:
            return self.loaders(split)
        except faults() as error:
            if len(self.splits()) == 1:
                raise
            self.errors[split] = error
            self._session.note(f"The {split} split was left out, as it could not be set up: {reason_for(error)}")
            return None

    def loaders(self, split: str, *, set_up_anew: bool = True) -> Any:
        """What the split's hook returns, instrumented, after the `setup` that a Trainer would have called."""
        function = self._function(split)
        self.trainer.current_epoch = 0
        self.trainer.enter(function, split)
        loaders: Any = None
        if self.datamodule is None:
            numbers = itertools.count()
            loaders = map_loaders(self._own_loaders(split), lambda one: self._instrumented(one, split, next(numbers)))
        elif not set_up_anew:
            # A second setup might split the data differently, so it runs only if there has been none.
            with ignoring():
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
            self.callback(driving.stop_persistent_workers, inner)
            for one in loaders_in(loader):
                self._rewind.remember_loader(one)
                if inner is None:
                    self.enter_context(driving.detached(one))
            if inspect.isgenerator(unwrapped(loader)):
                self._session.note(f"The {split} source is a generator, so the batches that were read are used up.")
        return loaders

    def _instrumented(self, loader: Any, split: str, number: int) -> Any:
        observers = self._observers
        if not self.is_lone and (earlier := instrumentation_in(loader)):
            observers = observers.merged(earlier.sink)
        instrumentation = LoaderInstrumentation(observers, split, number)
        instrumentation.stand_in_trainer = self.trainer
        return instrument_any(loader, instrumentation, detached=True)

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
                self._call_hook("prepare_data", function)
            self.trainer.strategy.barrier()
        if function not in self._set_up:
            self._call_hook("setup", function, stage=self.trainer.state.fn)
            self._set_up.add(function)

    def _call_hook(self, name: str, function: str, **arguments: Any) -> None:
        def again() -> None:
            self.trainer.enter(function, None)
            own_hook(self.datamodule, name)(**arguments)

        self._rewind.set_up(self.datamodule, functools.partial(getattr(self.datamodule, name), **arguments), again)

    def loader_of(self, origin: Origin) -> tuple[int, Any, Any]:
        """The number of the loader that made a batch, that loader, and the one `DataLoader` in it if there is one."""
        flat = [one for _, one in each_loader(self.loaders(origin.split, set_up_anew=False))]
        number = 0 if self.is_lone or len(flat) == 1 else origin.loader or 0
        if number >= len(flat):
            raise ValueError(f"The source has no DataLoader number {number} in its {origin.split} split.")
        inside = loaders_in(flat[number])
        return number, flat[number], inside[0] if len(inside) == 1 else None

    def make_again(
        self, origin: Origin, number: int, outer: Any, at: int, is_made: Callable[[], bool], dataset_epoch: int | None
    ) -> Generator[bool, None, None]:
        """Run a loader in the split and epoch of `origin` up to its batch `at`, and yield `is_made()` after each batch.

        Only a batch that `is_made` goes through the transfer hooks. The dataset is told `dataset_epoch` if given.
        """
        # Only a DataLoader's batches are sure to come one for each step.
        loader, batches = (outer, None) if torch_loader(outer) is None else (torch_loader(outer), at + 1)
        split, epoch = origin.split, origin.epoch
        self.trainer.current_epoch = epoch
        hooks_run = (
            self.datamodule is not None and split not in self.datamodule._datafetch_instrumentation.transfers.paths
        )
        self._rewind.remember_data(loaders_in(loader))
        with self._in_mode(split), closing(_zipped([loader], epoch, batches, dataset_epoch)) as steps:
            for _, parts in steps:
                if (is_wanted := is_made()) and hooks_run and parts[0] is not NoBatch:
                    self.transfer(parts[0], number)
                yield is_wanted

    def epoch(self, split: str, loaders: Any, epoch: int, batches: int | None) -> Generator[int, None, None]:
        """Run up to `batches` of each loader through the transfer hooks, yielding the loader's number for each."""
        self.trainer.enter(self._function(split), split)
        self.trainer.current_epoch = epoch
        flat = [] if loaders is None else [loader for _, loader in each_loader(loaders)]
        together = self.datamodule is not None and split in self.datamodule._datafetch_instrumentation.transfers.paths
        told = epoch if self._is_trainer else None
        self._rewind.remember_data([inner for loader in flat for inner in loaders_in(loader) or [None]])
        with self._in_mode(split):
            for group in [list(range(len(flat)))] if together else [[number] for number in range(len(flat))]:
                for fresh, parts in _zipped([flat[number] for number in group], epoch, batches, told):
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


def loaders_in(loader: Any) -> list[Any]:
    """A `DataLoader` itself, or those inside another iterable of batches."""
    inner = torch_loader(loader)
    return contents_of(unwrapped(loader)).loaders if inner is None else [inner]


def _zipped(
    loaders: list[Any], epoch: int, batches: int | None, dataset_epoch: int | None
) -> Generator[tuple[list[int], list[Any]], None, None]:
    """Yield which loaders gave a new batch, and a batch of each, until the longest ends. Others repeat their last."""
    iterators = []
    try:
        for loader in loaders:
            for inner in loaders_in(loader):
                driving.set_epoch(inner, epoch, dataset_epoch)
            if accelerate.tells_epoch(loader):
                loader.set_epoch(epoch)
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
