"""Look at a few batches."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from torch.utils.data import IterableDataset

from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.capture import Capture
from datafetch.hooks.fetcher import DEFAULT_BUDGET, BaseDataFetcher
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.recording.request import RecordRequest
from datafetch.records.store import parse_budget


class _FirstBatches(BaseDataFetcher):
    """Spares the workers from copying batches that they prefetch and nobody will take."""

    limit: int | None = None

    def _request(self, batch: int) -> RecordRequest:
        return RecordRequest() if self.limit is not None and batch >= self.limit else super()._request(batch)


def peek(
    source: Any, split: str | None = None, batches: int = 1, *, model: Any = None, budget: int | str = DEFAULT_BUDGET
) -> Capture:
    """Record the first batches of each split of a datamodule, loader or dataset, with their values.

    `prepare_data`, `setup` and the ops really run; generators and samplers are put back afterwards.
    `model` is a `LightningModule` whose transfer hooks should run too. The splits share `budget` evenly.
    """
    checked_batches(batches)
    fetcher, budget, taken = _FirstBatches(), parse_budget(budget), Counter[str]()
    with DryRun("peek", source, split, model, fetcher) as dry_run:
        splits = dry_run.splits()
        for number, name in enumerate(splits, 1):
            loaders = dry_run.loaders(name)
            fetcher.limit = batches if all(_is_ordered(loader) for _, loader in each_loader(loaders)) else None
            with (
                fetcher.enable(budget=budget * number // len(splits)),
                closing(dry_run.epoch(name, loaders, 0, batches)) as steps,
            ):
                taken[name] = sum(1 for _ in steps)
    require_data(fetcher, source, taken)
    return fetcher.capture


def _is_ordered(loader: Any) -> bool:
    """Whether the first batches to be asked for are the first to arrive."""
    return getattr(loader, "in_order", True) and not isinstance(getattr(loader, "dataset", None), IterableDataset)


def require_data(fetcher: BaseDataFetcher, source: object, taken: Counter[str]) -> None:
    empty = [split for split, count in taken.items() if not count]
    if len(empty) == len(taken):
        raise ValueError(
            f"{type(source).__name__} has no data: its {' and '.join(empty)} loader gave no batch. "
            "Check that the dataset is not empty, and that drop_last does not drop its only batch."
        )
    if not (fetcher._store.logs or fetcher._store.dropped):
        raise ValueError(
            " ".join([f"Nothing could be recorded of {type(source).__name__}.", *fetcher._store.run.notes])
        )
    fetcher._store.run.notes.update(dict.fromkeys(f"The {split} split gave no batch." for split in empty))
