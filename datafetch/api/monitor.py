"""One callback that records a Trainer's data, logs what it waits for, and reports at the end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from datafetch.api.monitor_base import Monitor
from datafetch.hooks.callback import FlashCallback
from datafetch.integrations.lightning import loops
from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation
from datafetch.integrations.lightning.packages import callback_class
from datafetch.integrations.lightning.pulling import PulledBatches
from datafetch.integrations.lightning.trainer import instrumented_trainer
from datafetch.integrations.tokenizers.finding import note_tokenizer
from datafetch.pickling import public
from datafetch.session.callbacks import Event
from datafetch.session.observers import Observers
from datafetch.session.settings import DEFAULT_BUDGET, DEFAULT_STALL

_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


@public
class DataMonitor(Monitor, FlashCallback):
    """A Lightning callback that records a Trainer's data: `Trainer(callbacks=[DataMonitor()])` is the whole set-up.

    It warns at once of a batch that is not finite, logs the share of time spent waiting for data, and prints the
    findings and the profile at the end. `level`, `budget`, `every`, `to`, `lines` and `stall` are those of
    `BaseDataFetcher.enable`. The level is "auto" by default, or "light" with `every`. `callbacks` get the hooks of the
    stages and of the loop.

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
        # Not in __new__, whose signature LightningCLI would take for that of the options.
        self.__class__ = callback_class(type(self))
        self._configure(callbacks, level=level, budget=budget, every=every, to=to, lines=lines, stall=stall)

    def __getstate__(self) -> dict[str, Any]:
        of_the_run = ("_instrumentation", "_run", "_is_running", "_pulled", "_backpropagated")
        return {name: item for name, item in vars(self).items() if name not in of_the_run}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Lightning may make its iterators before any later hook.
        run, self._stage = self._start(), getattr(stage, "value", stage)
        run.note_model(pl_module)
        run.guarded(note_tokenizer, run.session.store.run, pl_module, loops.active_datamodule(trainer))
        self._logged: dict[str, int] = {}  # the latest step of each split
        guests = [self.data_fetcher, self, *self._observers]
        if instrumentation := getattr(loops.active_datamodule(trainer), "_datafetch_instrumentation", None):
            run.enter_context(instrumentation.sink.hosting(guests))
        else:
            instrumentation = DataModuleInstrumentation(Observers(self.data_fetcher, guests))
            run.guarded(run.enter_context, instrumented_trainer(trainer, pl_module, instrumentation))
        self._instrumentation, self._pulled = instrumentation, PulledBatches(instrumentation.transfers)
        self._backpropagated: tuple[Any, int] | None = None
        self._is_in_step = False
        if not pl_module.automatic_optimization:
            run.enter_context(run.scaling.watching())

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.begin_training(is_resumed=trainer.ckpt_path is not None)
        if trainer.ckpt_path is None:
            self._run.begin_at(loops.logger_step(trainer), pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._is_running:
            self._run.add_checkpoint(loops.logger_step(trainer), pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path is not None:
            self._run.begin_at(loops.logger_step(trainer), pl_module)
        # A resumed run may validate before it takes a step.
        self._run.set_step([], max(0, loops.logger_step(trainer) - 1))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(trainer, pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._is_running and isinstance(exception, KeyboardInterrupt):
            self._emit("on_keyboard_interrupt", trainer)
        if self._is_running and self._is_in_step:
            origins = self._pulled.end_step(trainer) or self._instrumentation.transfers.current
            self._run.step_failed(origins, exception)
        self._end(trainer)

    def _end(self, trainer: Any, model: Any = None) -> None:
        if self._is_running:
            if self._stage == "fit":
                # The program may save a checkpoint after this. After an exception, the device may not answer.
                self._run.add_checkpoint(loops.logger_step(trainer), model)
            self._stop_and_report(_SPLITS[self._stage], is_first_rank=trainer.is_global_zero)

    def _emit(self, name: str, trainer: Any, batch: int | None = None, loss: Any = None) -> None:
        self._run.emit(Event(name, "train", trainer.current_epoch, batch, loss))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._emit("on_epoch_start", trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The Trainer has already counted the last step, at which it logs the metrics of the epoch.
        self._log(trainer, "train", steps_back=1)
        self._emit("on_epoch_end", trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batch, self._backpropagated, self._is_in_step = batch_idx, None, True
        if not self._pulled.begin_step(trainer):
            self._run.set_step(self._instrumentation.transfers.current, loops.logger_step(trainer))
            self._run.warn_early(self._instrumentation.transfers.current)
        self._emit("on_train_step_start", trainer, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._backpropagated is None and not pl_module.automatic_optimization:
            self._backpropagated = self._run.scaling.unscaled(loss)
            self._run.scaling.count_batch()
        self._emit("before_backward_pass", trainer, getattr(self, "_batch", None), loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run, origins, self._is_in_step = self._run, self._pulled.end_step(trainer), False
        if origins is None:
            origins = self._instrumentation.transfers.current
        else:
            run.set_step(origins, loops.logger_step(trainer))
            run.warn_early(origins)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is None and self._backpropagated is not None:
            run.scaling.add(origins, *self._backpropagated)
            loss = run.scaling.undivided(*self._backpropagated)
        else:
            if loss is not None and pl_module.automatic_optimization and trainer.accumulate_grad_batches > 1:
                loss = loss * trainer.accumulate_grad_batches  # Lightning hands on the loss that it has divided
            run.add_loss(origins, loss)
        self._emit("on_train_step_end", trainer, batch_idx, loss)
        if loops.logs_this_step(trainer):
            self._log(trainer, "train")

    def on_validation_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._run.warn_early(self._instrumentation.transfers.current)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, "val")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, "test")

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, "predict")

    def _log(self, trainer: Any, split: str, steps_back: int = 0) -> None:
        step = max(0, loops.logger_step(trainer) - steps_back)
        # An epoch may end on the step that was just logged.
        if trainer.loggers and trainer.is_global_zero and self._reports and self._logged.get(split) != step:
            self._logged[split] = step
            self._run.guarded(self._log_recent, trainer, split, step)

    def _log_recent(self, trainer: Any, split: str, step: int) -> None:
        if metrics := self._recent_metrics(split, "data" if split == "train" else f"data/{split}"):
            # Straight to the loggers: self.log would add to the metrics that checkpoints and callbacks see.
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)
