"""Instrument whatever loaders and transfer hooks a Trainer is about to use, wherever they are defined."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datafetch.integrations.lightning.datamodule import DataModuleInstrumentation
from datafetch.integrations.lightning.loops import active_datamodule
from datafetch.integrations.lightning.transfer import BEFORE, is_default


@contextmanager
def instrumented_trainer(trainer: Any, model: Any, instrumentation: DataModuleInstrumentation) -> Iterator[None]:
    loops = (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
        trainer.predict_loop,
    )
    instrumentation.transfers.own_before = not is_default(getattr(active_datamodule(trainer), BEFORE, None))
    with ExitStack() as stack:
        stack.callback(instrumentation.transfers.end)
        for loop, split in zip(loops, ("train", "val", "val", "test", "predict"), strict=True):
            source = loop._data_source
            vars(source)["dataloader"] = _Shim(
                source, "dataloader", functools.partial(_loaders, instrumentation, split)
            )
            stack.callback(vars(source).pop, "dataloader", None)
        vars(model)["_call_batch_hook"] = _Shim(
            model, "_call_batch_hook", functools.partial(_batch_hook, instrumentation, trainer, model)
        )
        stack.callback(vars(model).pop, "_call_batch_hook", None)
        yield


class _Shim:
    """Stands for a method of one object. A copy of that object, such as a weight average, gets the method itself."""

    def __init__(self, owner: Any, name: str, around: Any) -> None:
        self._plain, self._around = functools.partial(getattr(type(owner), name), owner), around

    def __call__(self, *args: Any) -> Any:
        return self._around(self._plain, *args)

    def __reduce__(self) -> Any:
        return functools.partial, (self._plain.func, *self._plain.args)


def _loaders(instrumentation: DataModuleInstrumentation, split: str, plain: Any) -> Any:
    with instrumentation.sink.phase("loader_init", None):
        loaders = plain()
    return instrumentation.instrument_loaders(loaders, split)


def _batch_hook(
    instrumentation: DataModuleInstrumentation, trainer: Any, model: Any, plain: Any, name: str, *args: Any
) -> Any:
    datamodule = active_datamodule(trainer)
    owner = model if is_default(getattr(datamodule, name, None)) else datamodule
    hook = getattr(owner, name)
    # Through Lightning, for its profiler and its warnings; a default is told from an override by the hook itself.
    call = hook if is_default(hook) else functools.partial(plain, name)
    return instrumentation.transfers.run(trainer, name, owner, call, None, *args)
