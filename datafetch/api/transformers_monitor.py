"""The monitor for transformers' `Trainer`, and so for TRL's trainers."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from datafetch.api.monitor_base import Monitor
from datafetch.integrations import transformers
from datafetch.integrations.logged_losses import trainer_factor
from datafetch.integrations.tokenizers.finding import note_tokenizer
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.iterator import instrumentation_of
from datafetch.integrations.torch.loader import instrument_in_place
from datafetch.integrations.wrappers import torch_loader
from datafetch.pickling import public
from datafetch.records.log import Origin
from datafetch.session.arrivals import MOST_WAITING, Arrival
from datafetch.session.callbacks import Event
from datafetch.session.observers import Observers
from datafetch.session.settings import DEFAULT_BUDGET, DEFAULT_STALL
from datafetch.training.run import TrainingRun

# The Trainer's methods that begin a run, with the splits that each reads.
_SPLITS = {"train": ("train", "val"), "evaluate": ("val",), "predict": ("predict",)}
# The Trainer's loggers file a name under "eval/" or "train/" by how it begins.
_PREFIXES = {"train": "data", "val": "eval_data"}

Method = Callable[..., Any]


@public
class TransformersMonitor(Monitor):
    """`DataMonitor` for transformers: `Trainer(..., callbacks=[TransformersMonitor()])` is the whole set-up.

    It warns at once of a batch that is not finite, adds the share of time spent waiting for data to the Trainer's
    logs, and prints the findings and the profile at the end of `train`, `evaluate` or `predict`. `level`, `budget`,
    `every`, `to`, `lines` and `stall` are as for `DataMonitor`, and so is `callbacks`. An instance is a
    `TrainerCallback`.

    Attributes:
        data_fetcher: The fetcher that holds the records.
    """

    def __init__(
        self,
        level: str | None = None,
        *,
        budget: int | str = DEFAULT_BUDGET,
        every: int = 1,
        to: str | os.PathLike[str] | None = None,
        lines: bool | None = None,
        stall: float = DEFAULT_STALL,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self.__class__ = transformers.as_callback(type(self))
        self._configure(callbacks, level=level, budget=budget, every=every, to=to, lines=lines, stall=stall)

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_loop", "_run", "_is_running")}

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Attach to the Trainer that is being made."""
        self._attach(transformers.calling_trainer())

    def on_train_begin(self, *args: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        """Begin to record the training loader."""
        # The monitor may have been added after the Trainer was made.
        trainer = transformers.calling_trainer()
        self._attach(trainer)
        if not self._is_running:
            self._begin(trainer, "train")
        self._loop.begin_training(transformers.running_train_loader() if train_dataloader is None else train_dataloader)

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        """Tell the callbacks that an epoch begins."""
        if self._is_running:
            self._loop.begin_epoch()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        """Tell the callbacks that an epoch has ended."""
        if self._is_running:
            self._loop.end_epoch()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Stop recording, and report."""
        self._end()

    def _attach(self, trainer: Any) -> None:
        """Callbacks hear nothing of an exception, nor of the start of an evaluation, so the methods are wrapped."""
        for name in _SPLITS:
            around = getattr(vars(trainer).get(name), "func", None)
            if getattr(getattr(around, "func", None), "__self__", None) is not self:
                transformers.intercept(trainer, name, functools.partial(self._supervised, trainer, name))

    def _supervised(self, trainer: Any, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or not any(one is self for one in trainer.callback_handler.callbacks):
            return method(*args, **kwargs)
        self._begin(trainer, name)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if self._is_running:
                self._loop.ended_by(error)
            raise
        except KeyboardInterrupt:
            if self._is_running:
                self._loop.emit("on_keyboard_interrupt")
            raise
        finally:
            self._end()

    def _begin(self, trainer: Any, name: str) -> None:
        run = self._start()
        observers = Observers(self.data_fetcher, self._observers)
        self._splits, self._loop = _SPLITS[name], _TrainerLoop(trainer, run, observers, self._recent_metrics)
        run.guarded(note_tokenizer, run.session.store.run, trainer)
        run.note_model(trainer.model)

    def _end(self) -> None:
        if self._is_running:
            trainer = vars(self).pop("_loop").trainer
            self._stop_and_report(self._splits, is_first_rank=trainer.is_world_process_zero())


class _TrainerLoop:
    """Follows one call of a Trainer, until its run closes.

    The Trainer fetches all the batches of an accumulation before it runs the first, and then runs them in order. So
    each step takes the oldest batch that has arrived.
    """

    def __init__(
        self,
        trainer: Any,
        run: TrainingRun,
        observers: Observers,
        metrics: Callable[[str, str], dict[str, float]],
    ) -> None:
        self.trainer, self._run, self._observers, self._metrics = trainer, run, observers, metrics
        self._loaders: dict[tuple[str, object], LoaderInstrumentation] = {}  # by split and dataset
        self._waiting: deque[Origin] = deque(maxlen=MOST_WAITING)
        self._epoch = 0
        self._batch: int | None = None  # of the step that is running
        self._latest_split = "train"
        self._step: tuple[Any, Any] | None = None  # the running step's inputs and count of tokens
        self._factor: Any = None  # and what its loss is to be multiplied by
        self._failure: tuple[int, list[Origin]] | None = None  # the id of a step's exception, which may yet be caught
        self._has_begun = False
        run.follow(self)
        for name, around in (
            ("get_eval_dataloader", functools.partial(self._get_loader, "val")),
            ("get_test_dataloader", functools.partial(self._get_loader, "predict")),
            ("get_resumed_dataloader", functools.partial(self._get_loader, "train")),
            ("training_step", self._training_step),
            ("log", self._log),
            (transformers.SAVE_CHECKPOINT, self._save_checkpoint),
        ):
            run.callback(transformers.intercept(trainer, name, around))

    def begin_training(self, loader: Any) -> None:
        self._epoch = int(self.trainer.state.epoch or 0)
        done = self.trainer.state.global_step
        self._run.begin_training(is_resumed=done > 0)
        self._run.begin_at(transformers.logged_step(self.trainer), self.trainer.model)
        self._run.set_step([], done)
        self._run.guarded(self._instrument, loader, "train", None)
        # With `auto_find_batch_size`, one call of `train` may begin several times.
        if not self._has_begun:
            self._has_begun = True
            self._run.callback(transformers.intercept(self.trainer.accelerator, "backward", self._backward))

    def begin_epoch(self) -> None:
        self._waiting.clear()
        if instrumentation := self._loaders.get(("train", None)):
            instrumentation.epochs = self._epoch
        self.emit("on_epoch_start")

    def end_epoch(self) -> None:
        self.emit("on_epoch_end")
        self._epoch += 1

    def emit(self, name: str, loss: Any = None) -> None:
        self._run.emit(Event(name, "train", self._epoch, self._batch, loss))

    def arrived(self, arrival: Arrival) -> None:
        origin = arrival.origin
        self._latest_split = origin.split
        self._run.warn_early([origin])
        if origin.split == "train" and arrival.is_for_this_rank:
            self._epoch = origin.epoch
            self._waiting.append(origin)

    def ended(self, origin: Origin, *, is_ahead: bool) -> None:
        """The Trainer itself says when an epoch ends."""

    def _get_loader(self, split: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        loader = method(*args, **kwargs)
        # Of a dict of evaluation sets, each is asked for by its name.
        name = next((one for one in (*args, *kwargs.values()) if isinstance(one, str)), None)
        self._run.guarded(self._instrument, loader, split, name)
        return loader

    def _instrument(self, loader: Any, split: str, name: str | None) -> None:
        inner = torch_loader(loader)
        if inner is None:
            self._observers.note(f"Nothing was seen of the {split} loader: a {type(loader).__name__} is no DataLoader.")
            return
        earlier = instrumentation_of(inner)
        if (split, name) not in self._loaders:
            sink = self._observers if earlier is None else earlier.sink.merged(self._observers)
            number = sum(known == split for known, _ in self._loaders)
            self._loaders[split, name] = LoaderInstrumentation(sink, split, number)
        if earlier is not self._loaders[split, name]:
            self._run.callback(instrument_in_place(inner, self._loaders[split, name]))

    def _training_step(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        origins = [self._waiting.popleft()] if self._waiting else []
        self._batch, self._latest_split = origins[0].batch if origins else None, "train"
        self._run.set_step(origins, transformers.logged_step(self.trainer))
        self.emit("on_train_step_start")
        given = dict(zip(("model", "inputs", "num_items_in_batch"), args, strict=False)) | kwargs
        self._step, self._factor = (given.get("inputs"), given.get("num_items_in_batch")), None
        try:
            divided = method(*args, **kwargs)
        except Exception as error:
            self._failure = id(error), origins
            if not self.trainer.args.auto_find_batch_size:
                self.ended_by(error)
            raise
        finally:
            self._step = None
        loss = divided * (trainer_factor(self.trainer, None, None, None) if self._factor is None else self._factor)
        if origins:
            self._run.add_loss(origins, loss)
        self.emit("on_train_step_end", loss)
        self._batch = None
        return divided

    def _backward(self, method: Method, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if self._step is not None:
            self._run.guarded(self._weigh, loss, *self._step)
        self.emit("before_backward_pass", loss)
        return method(loss, *args, **kwargs)

    def _weigh(self, loss: Any, inputs: Any, items: Any) -> None:
        self._factor = trainer_factor(self.trainer, loss, inputs, items)

    def ended_by(self, error: Exception) -> None:
        """Report an exception that the Trainer will not catch, if a step raised it."""
        failure, self._failure = self._failure, None
        if failure is not None and failure[0] == id(error):
            self._run.step_failed(failure[1], error)

    def _log(self, method: Method, /, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        split = "train" if "loss" in logs else self._latest_split
        ours: dict[str, float] = {}
        if "loss" in logs or (split == "val" and "train_runtime" not in logs):
            self._run.guarded(lambda: ours.update(self._metrics(split, _PREFIXES[split])))
        # The same dict is what `evaluate` returns, and the Trainer adds to it here.
        logs.update(ours)
        try:
            return method(logs, *args, **kwargs)
        finally:
            for name in ours:
                logs.pop(name, None)

    def _save_checkpoint(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Save a checkpoint that is the same as without us."""
        self._run.add_checkpoint(transformers.logged_step(self.trainer), self.trainer.model)
        ours = tuple(f"{prefix}/{name}" for prefix in _PREFIXES.values() for name in ("wait_share", "share/"))
        with transformers.history_without(self.trainer, lambda name: name.startswith(ours)):
            return method(*args, **kwargs)
