"""Tell whether a Lightning Trainer is iterating a loader, and what it is doing."""

from __future__ import annotations

from typing import Any

from datafetch.frames import local_value
from datafetch.integrations.frames import calling_frames, module_of
from datafetch.integrations.lightning.packages import PACKAGES
from datafetch.records.stages import split_of


def driving_trainer() -> tuple[Any, list[Any]]:
    """The Trainer whose loop is calling us, with the loaders of that loop.

    A loader that is passed to `fit` is told nothing, and a datamodule keeps its `trainer` after the run,
    so only the call stack can say.
    """
    loaders = None
    for frame in calling_frames():
        module = module_of(frame)
        if module.startswith(PACKAGES):
            owner = local_value(frame, "self")
            if loaders is None:
                if not module.endswith("combined_loader"):
                    break
                loaders = getattr(owner, "iterables", None)
            elif ".loops." in module and hasattr(owner, "trainer"):
                return getattr(owner, "trainer", None), list(loaders)
    return None, []


def next_position(trainer: Any) -> tuple[int, int]:
    """The epoch and the `batch_idx` that the Trainer will give to the next training batch."""
    loop = trainer.fit_loop
    progress, epoch = loop.epoch_loop.batch_progress, trainer.current_epoch
    # The epoch's loop hands the fetcher its profiler once it has reset its counts.
    if getattr(getattr(loop._data_fetcher, "_start_profiler", None), "__self__", None) is loop.epoch_loop:
        return epoch, progress.current.ready
    # A batch that is fetched before that finds the counts of the last epoch, or of the checkpoint.
    epochs, batches = loop.epoch_progress.current, progress.current
    if not loop.epoch_loop.restarting:
        return max(epoch, epochs.processed), 0
    if progress.is_last_batch and batches.processed == batches.ready:
        # Lightning goes on to the next epoch, but counts from 0 again only if it knows the loader's length.
        is_counted_on = loop._data_fetcher.length is None and batches.completed < batches.processed
        return max(epoch, epochs.started), batches.processed if is_counted_on else 0
    return epoch, batches.processed


def logger_step(trainer: Any) -> int:
    """The step at which the Trainer's loggers show what is logged now. Unlike `global_step`, it ignores optimizers."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def logs_this_step(trainer: Any) -> bool:
    """Whether the Trainer sends the metrics of this training batch to its loggers."""
    return bool(trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate())


def pulled_batches(trainer: Any) -> int | None:
    """How many batches a `training_step(dataloader_iter)` has pulled this epoch. `None` for any other step."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.fetched if type(fetcher).__name__ == "_DataLoaderIterDataFetcher" else None


def active_datamodule(trainer: Any) -> Any:
    """The datamodule of this call of the Trainer, if any. `trainer.datamodule` may be left from an earlier call."""
    return getattr(trainer._data_connector._datahook_selector, "datamodule", None)


def running_split(trainer: Any) -> str | None:
    """The split that a Trainer is running, if any."""
    stage = getattr(getattr(trainer, "state", None), "stage", None)
    return None if stage is None else split_of(stage)
