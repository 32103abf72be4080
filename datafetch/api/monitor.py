"""One callback that records a Trainer's data, logs what it waits for, and reports at the end."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

from datafetch.analysis.profile import profile_of
from datafetch.capture import Capture
from datafetch.hooks.callback import FlashCallback
from datafetch.hooks.fetcher import DEFAULT_BUDGET, BaseDataFetcher
from datafetch.hooks.names import Event, checked_callbacks
from datafetch.hooks.observers import Observers
from datafetch.hooks.supervisor import Supervisor
from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation
from datafetch.integrations.lightning.trainer import instrumented_trainer
from datafetch.ops.subclass import lookalike, per_class, reduced_as
from datafetch.records.selection import Selection
from datafetch.records.store import Store

_SPLITS = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_TOP_OPS = 3


@per_class
def _in_both_namespaces(cls: Any) -> type:
    import pytorch_lightning

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return reduced_as(super(both, self).__reduce_ex__(protocol), both, _in_both_namespaces_of, cls)

    both: Any = lookalike(cls, {"__reduce_ex__": __reduce_ex__}, after=(pytorch_lightning.Callback,))
    made: type = both
    return made


def _in_both_namespaces_of(cls: type) -> type:
    return _in_both_namespaces(cls)


class DataMonitor(FlashCallback):
    """`Trainer(callbacks=[DataMonitor()])` is the whole set-up. The options are those of `enable`."""

    _reports = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # pytorch_lightning's Trainer takes only subclasses of its own copy of Callback.
        other = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
        kind: Any = cls if other is None or issubclass(cls, other) else _in_both_namespaces(cls)
        monitor: Self = object.__new__(kind)
        return monitor

    def __init__(
        self,
        level: str = "light",
        *,
        budget: int | str = DEFAULT_BUDGET,
        every: int = 1,
        to: str | os.PathLike[str] | None = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self.data_fetcher, self._observers = BaseDataFetcher(), checked_callbacks(callbacks)
        self._options: dict[str, Any] = {"level": level, "budget": budget, "every": every, "to": to}
        self.data_fetcher.enable(**self._options)  # only to refuse bad options now
        self._stack: ExitStack | None = None

    @property
    def capture(self) -> Capture:
        return self.data_fetcher.capture

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_instrumentation", "_supervisor")} | {
            "_stack": None
        }

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning may make its iterators before any later hook."""
        self._detach()
        self._stack, self._stage = ExitStack(), getattr(stage, "value", stage)
        self._supervisor, self._logged = Supervisor(self.data_fetcher), -1
        self._stack.enter_context(self.data_fetcher.enable(**self._options))
        self._stack.callback(self._supervisor.finish)
        guests = [self.data_fetcher, self, *self._observers]
        if instrumentation := getattr(trainer.datamodule, "_datafetch_instrumentation", None):
            instrumentation.sink.guests += guests
            self._stack.callback(instrumentation.sink._begin)
            for guest in guests:
                self._stack.callback(instrumentation.sink.guests.remove, guest)
        else:
            instrumentation = DataModuleInstrumentation(Observers(self.data_fetcher, guests))
            self._supervisor.guarded(
                self._stack.enter_context, instrumented_trainer(trainer, pl_module, instrumentation)
            )
        self._instrumentation = instrumentation
        instrumentation.sink._begin()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._stack is not None and isinstance(exception, KeyboardInterrupt):
            self._emit("on_keyboard_interrupt", trainer)
        self._end(trainer)

    def _end(self, trainer: Any) -> None:
        if self._stack is not None:
            self._detach()
            if self._reports:
                capture = Capture(self.data_fetcher._store, (("split", _SPLITS[self._stage]),))
                self._supervisor.report(capture, only_alarms=not trainer.is_global_zero)

    def _detach(self) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            stack.close()

    def _emit(self, name: str, trainer: Any, batch: int | None = None, loss: Any = None) -> None:
        self._supervisor.emit(Event(name, "train", trainer.current_epoch, batch, loss))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._emit("on_epoch_start", trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, "train")
        self._emit("on_epoch_end", trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batch, self._loss = batch_idx, None
        self._supervisor.inspect(self._instrumentation.transfers.current)
        self._emit("on_train_step_start", trainer, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._loss = loss.detach() if getattr(self, "_loss", None) is None else self._loss
        self._emit("before_backward_pass", trainer, getattr(self, "_batch", None), loss)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        loss = self._loss if loss is None else loss
        self._supervisor.lost(self._instrumentation.transfers.current, loss)
        self._emit("on_train_step_end", trainer, batch_idx, loss)
        if trainer.log_every_n_steps and (batch_idx + 1) % trainer.log_every_n_steps == 0:
            self._log(trainer, "train")

    def on_validation_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._supervisor.inspect(self._instrumentation.transfers.current)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, "val")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, "test")

    def on_predict_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, "predict")

    def _log(self, trainer: Any, split: str) -> None:
        # An epoch may end on the step that was just logged.
        if (
            trainer.loggers
            and trainer.is_global_zero
            and self._reports
            and self._logged != self.data_fetcher._store.version
        ):
            self._logged = self.data_fetcher._store.version
            self._supervisor.guarded(self._log_recent, trainer, split)

    def _log_recent(self, trainer: Any, split: str) -> None:
        store = Store(0)
        store.run, store.logs = (
            self.data_fetcher._store.run,
            [log for log in self.data_fetcher._recent if log.origin.split == split],
        )
        profile = profile_of(Selection(store))
        if profile.ops:
            prefix = "data" if split == "train" else f"data/{split}"
            metrics = {f"{prefix}/share/{_metric_name(row.op)}": row.share for row in profile.ops[:_TOP_OPS]}
            # Straight to the loggers: self.log would add to the metrics that checkpoints and callbacks see.
            for logger in trainer.loggers:
                logger.log_metrics({f"{prefix}/wait_share": profile.wait_share, **metrics}, step=trainer.global_step)


def _metric_name(op: str) -> str:
    """Some loggers allow little more than letters and digits."""
    return re.sub(r"[^\w.]+", "_", op).strip("_")
