"""Record every loader and datamodule of a program that knows nothing of datafetch, for `datafetch run`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import Subset, get_worker_info

from datafetch.api.monitor import DataMonitor
from datafetch.api.script_loaders import GivenSplits, is_in_order
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.hooks.group import CallbackGroup
from datafetch.integrations import accelerate, transformers
from datafetch.integrations.patching import patch_before, patch_lightning, patch_loader_states, patch_loaders
from datafetch.integrations.tokenizers.finding import note_tokenizer
from datafetch.integrations.torch.distributed import world_size
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import instrumentation_of
from datafetch.session.observers import Observers, phase
from datafetch.training.loader_uses import LoaderUses
from datafetch.training.no_loader import NoLoader
from datafetch.training.plain_loop import following
from datafetch.training.run import TrainingRun

_MOST_DATASETS = 16


class _SilentMonitor(DataMonitor):
    """Sees a Trainer's transfer hooks and losses for the program's fetcher, and neither logs nor prints."""

    _reports = False

    def __init__(self, fetcher: BaseDataFetcher) -> None:
        super().__init__()
        self.data_fetcher, self._options = fetcher, {}  # with no options, its runs keep the fetcher's settings


class _Loaders:
    """Gives each loader of the program a split and a number."""

    def __init__(self, fetcher: BaseDataFetcher, stack: ExitStack, given: GivenSplits) -> None:
        self._stack, self._trainer_classes, self._given = stack, set[type](), given
        self.uses = LoaderUses(fetcher._session.store.run)
        self._session, self._observers = fetcher._session, Observers(fetcher)
        # By the types of dataset and sampler, and by split: each instrumentation with a weak reference to its dataset.
        self._known: dict[tuple[type, type, str], dict[LoaderInstrumentation, Callable[[], Any]]] = {}
        self._of_loader: weakref.WeakKeyDictionary[Any, LoaderInstrumentation] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # states yet to start from
        self._has_shuffled = False
        self._trainer_state: Callable[[], Any] = lambda: None
        self._trained_on: list[Callable[[], Any]] = []  # the datasets of the latest shuffled training loaders

    def instrumentation_for(self, loader: Any) -> LoaderInstrumentation | None:
        self._note_trainer()
        if instrumentation_of(loader) or get_worker_info() is not None or not hasattr(loader, "dataset"):
            return None
        sampler, in_order = (accelerate.samplers_of(loader) or [None])[-1], is_in_order(loader)
        # The guess until its use is seen: evaluation runs without gradients, or in order after shuffled training.
        is_evaluation = in_order and self._has_shuffled and not self._is_resumed(loader)
        split = "val" if is_evaluation or not torch.is_grad_enabled() else "train"
        self._has_shuffled |= not in_order
        if split == "train" and not in_order:
            self._trained_on = [*self._trained_on[-_MOST_DATASETS:], _weakly(loader.dataset)]
        given = self._given.split_of(loader) or ("val" if transformers.is_evaluating() else None)
        state = self._loaded.pop(loader, None)
        # A loader that was given a state goes on with training, whatever its order.
        split = "train" if state is not None and torch.is_grad_enabled() else split
        found = self._of_loader[loader] = self._for_dataset(loader.dataset, type(sampler), given or split, given)
        found.loaded_state = found.loaded_state if state is None else state
        return found

    def state_taken(self, loader: Any, state: Any) -> None:
        if instrumentation := self._of_loader.get(loader):
            instrumentation.state_taken(state)

    def state_loaded(self, loader: Any, state: Any) -> None:
        self._loaded[loader] = state

    def for_no_loader(self) -> LoaderInstrumentation:
        return self._for_dataset(None, type(None), "train", "train")

    def _note_trainer(self) -> None:
        """Tell the run if a transformers Trainer has begun to train, which gives it a new state."""
        trainer: Any = transformers.calling_trainer() if get_worker_info() is None else None
        run = self._session.run
        is_new = getattr(trainer, "is_in_train", False) and trainer.state is not self._trainer_state()
        if is_new and isinstance(run, TrainingRun):
            self._trainer_state = _weakly(trainer.state)
            run.note_model(trainer.model)
            run.guarded(note_tokenizer, self._session.store.run, trainer)
            run.begin_training(is_resumed=trainer.state.global_step > 0)
            run.begin_at(transformers.logged_step(trainer), trainer.model)

            def saving(trainer: Any) -> None:
                run.add_checkpoint(transformers.logged_step(trainer), trainer.model)

            if type(trainer) not in self._trainer_classes:
                self._trainer_classes.add(type(trainer))
                patch_before(self._stack, type(trainer), transformers.SAVE_CHECKPOINT, saving)

    def _is_resumed(self, loader: Any) -> bool:
        """Whether a loader goes on with training: it skips batches, or takes the rest of the training set in order."""
        dataset = loader.dataset
        whole = dataset.dataset if isinstance(dataset, Subset) else None
        is_rest = whole is not None and any(held() is whole for held in self._trained_on)
        return is_rest or accelerate.skipped_batches(loader) > 0

    def _for_dataset(self, dataset: Any, sampler: type, split: str, given: str | None) -> LoaderInstrumentation:
        """Some programs make a new loader for each epoch, or even a new dataset. It carries on the old one's count."""
        known = self._known.setdefault((type(dataset), sampler, split), {})
        found = next((one for wanted in (dataset, None) for one, held in known.items() if held() is wanted), None)
        if found is None:
            found = LoaderInstrumentation(self._observers, split, self._session.number_loader(split))
            found.is_automatic = True
            self.uses.add((split, found.number), dataset, given)
        known[found] = _weakly(dataset)
        return found


def _weakly(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:
        return lambda: None  # a list cannot be referred to weakly, and must not be kept alive


@contextmanager
def everywhere(fetcher: BaseDataFetcher, run: TrainingRun, given: GivenSplits | None = None) -> Iterator[None]:
    """Inside this block, every loader, Trainer and plain loop reports to `fetcher`, which `run` has enabled."""
    group = CallbackGroup.get_instance()

    def group_phase(name: str, subject: object) -> Any:
        # A rank may get its batches from another rank's loader.
        if name == "loader_init" and world_size() > 1:
            no_loader.stop()
        return phase(name, subject, group._callbacks)

    def on_trainer(trainer: Any) -> None:
        no_loader.stop()
        group.attach(trainer)
        trainer.callbacks.insert(0, _SilentMonitor(fetcher))

    with ExitStack() as stack:
        group.register(fetcher)
        stack.callback(group.unregister, fetcher)
        loaders = _Loaders(fetcher, stack, given or GivenSplits({}))
        no_loader = NoLoader(loaders.for_no_loader, run.note_model)
        stack.callback(no_loader.stop)
        patch_loaders(stack, group_phase, loaders.instrumentation_for)
        patch_loader_states(stack, loaders.state_taken, loaders.state_loaded)
        patch_lightning(stack, group_phase, on_trainer)
        stack.enter_context(following(run, loaders.uses, no_loader))
        yield
