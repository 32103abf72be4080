"""Drive a `DataLoader` as a training loop would, for `peek`, `scan` and `replay`."""

from __future__ import annotations

from typing import Any


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader's samplers the epoch, as a Trainer does."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = {id(one): one for one in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))}
    for sampler in samplers.values():
        if callable(tell := getattr(sampler, "set_epoch", None)):
            tell(epoch)


def close_iterator(loader: Any, iterator: Any) -> None:
    """End an iterator's workers, unless they are persistent, or close it if it is a generator."""
    if not getattr(loader, "persistent_workers", False):
        getattr(iterator, "_shutdown_workers", getattr(iterator, "close", lambda: None))()


def stop_persistent_workers(loader: Any) -> None:
    getattr(getattr(loader, "_iterator", None), "_shutdown_workers", lambda: None)()


def is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind)


def use_worker(loader: Any, worker: int | None) -> None:
    """Set a detached loader up so that it has this worker, or none, and delivers in order."""
    attributes = vars(loader)
    attributes.update(in_order=True, persistent_workers=False, pin_memory=False)
    if worker is None:
        attributes.update(num_workers=0, timeout=0)
    elif loader.num_workers <= worker:
        attributes.update(num_workers=worker + 1, prefetch_factor=2)


def repeat_batch(loader: Any, indices: list[Any], times: int) -> None:
    """Set a detached loader up so that it gives nothing but this batch, so many times."""
    if loader.batch_sampler is None:
        vars(loader)["sampler"] = [indices[0]] * times
    else:
        vars(loader)["batch_sampler"] = [indices] * times
