"""Drive a `DataLoader` as a training loop would, for `peek`, `scan` and `replay`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from datafetch.integrations.accelerate import samplers_of
from datafetch.integrations.torch.loader import LazyIterator, detached_attributes


def set_epoch(loader: Any, epoch: int, dataset_epoch: int | None) -> None:
    """Tell the loader's samplers the epoch, as a Trainer does, and its dataset `dataset_epoch` if there is one."""
    told = [getattr(loader, "sampler", None), *samplers_of(loader)]
    for one in {id(one): one for one in told}.values():
        if callable(tell := getattr(one, "set_epoch", None)):
            tell(epoch)
    if dataset_epoch is not None and callable(tell := getattr(loader.dataset, "set_epoch", None)):
        tell(dataset_epoch)


@contextmanager
def detached(loader: Any) -> Iterator[None]:
    """Give a loader a copy of its attributes, with no workers running, inside a block."""
    own = vars(loader)
    object.__setattr__(loader, "__dict__", detached_attributes(loader, loader))
    try:
        yield
    finally:
        stop_persistent_workers(loader)
        object.__setattr__(loader, "__dict__", own)


def close_iterator(loader: Any, iterator: Any) -> None:
    """End an iterator's workers, unless they are persistent, or close it if it is a generator."""
    if not getattr(loader, "persistent_workers", False):
        getattr(iterator, "_shutdown_workers", getattr(iterator, "close", lambda: None))()


def stop_persistent_workers(loader: Any) -> None:
    """End the workers of the iterators that a detached loader keeps."""
    for kept in list(getattr(loader, "__dict__", {}).values()):
        if issubclass(type(kept), _BaseDataLoaderIter | LazyIterator):
            getattr(kept, "_shutdown_workers", lambda: None)()


def is_stream(loader: Any) -> bool:
    return bool(loader._dataset_kind)


def use_worker(loader: Any, worker: int | None) -> None:
    """Set a detached loader up so that it has this worker, or none, and delivers in order."""
    attributes = vars(loader)
    attributes.update(in_order=True, persistent_workers=False)
    if worker is None:
        attributes.update(num_workers=0, timeout=0)
    elif loader.num_workers <= worker:
        attributes.update(num_workers=worker + 1, prefetch_factor=2)


class _FixedOrder(list[Any]):
    """Stands for a sampler, whose attributes a subclass of `DataLoader` may read."""

    sampler_replaced: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler_replaced, name)


def give_batches(loader: Any, batches: list[list[Any]]) -> None:
    """Set a detached loader up so that it gives nothing but the batches with these indices."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    order = _FixedOrder([indices[0] for indices in batches] if name == "sampler" else batches)
    order.sampler_replaced, vars(loader)[name] = vars(loader)[name], order
