"""Read all of the data, with what the checks need."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np
import torch

from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.api.fabric_config import FabricConfig
from datafetch.api.peek import require_data
from datafetch.api.ranks import on_ranks
from datafetch.capture import Capture
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.recording.request import RecordRequest
from datafetch.recording.session import DEFAULT_BUDGET, Session
from datafetch.records.identity import Ledger
from datafetch.records.log import PROBE, BatchLog
from datafetch.records.store import parse_budget
from datafetch.render.progress import progress

_SAMPLES_WITH_VALUES = 256
# Of a split's part of the budget: what values may take, and what the first epoch may.
_VALUE_SHARE, _FIRST_EPOCH_SHARE = 0.5, 0.9
# Enough of a second epoch to compare orders, draws and outputs.
_SECOND_EPOCH_SAMPLES, _SECOND_EPOCH_BATCHES = 64, 4


class _ScanSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self.store.ledger, self.store.run.is_scan = Ledger(), True
        self.samples = self.batches_seen = 0
        self.wants_values, self.batch_size = True, 1

    def request(self, batch: int) -> RecordRequest:
        wanted = self.wants_values and max(self.samples, batch * self.batch_size) < _SAMPLES_WITH_VALUES
        return RecordRequest(PROBE, self.store.room_for_values if wanted else 0, tolerant=True)

    def receive(self, log: BatchLog) -> None:
        if not log.follows:
            self.samples, self.batches_seen = self.samples + max(1, len(log.indices)), self.batches_seen + 1
        self.store.add(log, with_values=bool(log.values))


def scan(
    source: Any,
    split: str | None = None,
    batches: int | None = None,
    *,
    model: Any = None,
    budget: int | str = DEFAULT_BUDGET,
    fabric: FabricConfig | None = None,
) -> Capture:
    """Read every split through its real loader, and the start of a second epoch, for `check()`.

    It goes on past samples and batches that raise. Ctrl-C returns what it has. `batches` bounds each loader.
    With `fabric`, each rank reads what it would under a Trainer, and the ranks share `budget`.
    """
    checked_batches(batches)
    job = functools.partial(_scan, source, split, batches, model, parse_budget(budget))
    if fabric is None:
        return job(None)
    # What can be refused is refused before any process starts.
    DryRun("scan", source, split, model, Session()).splits()
    capture = on_ranks(fabric, job)
    if not capture.records and not capture._selection.store.run.interrupted:
        raise ValueError(f"{type(source).__name__} has no data: no rank's loader gave a batch.")
    return capture


def _scan(source: Any, split: str | None, batches: int | None, model: Any, budget: int, fabric: Any) -> Capture:
    session, taken = _ScanSession(), Counter[str]()
    store, budget = session.store, budget // (fabric.world_size if fabric else 1)
    try:
        with DryRun("scan", source, split, model, session, tolerant=True, fabric=fabric) as dry_run:
            splits = dry_run.splits()
            for number, name in enumerate(splits):
                share = (budget - store.used) // (len(splits) - number)
                _scan_split(dry_run, session, name, batches, share, taken)
        if fabric is None:
            require_data(session, source, taken)
    except KeyboardInterrupt:
        store.run.notes["The scan was interrupted, so it covers only a part of the data."] = None
        store.run.interrupted = True
    # Values for some samples only is the plan here, not a shortage.
    store.budget, store.values_spent = budget, False
    return Capture(store)


def _scan_split(
    dry_run: DryRun, session: _ScanSession, split: str, batches: int | None, share: int, taken: Counter[str]
) -> None:
    store, loaders = session.store, dry_run.loaders(split)
    flat = [loader for _, loader in each_loader(loaders)]
    start, session.samples, session.batches_seen, session.wants_values = store.used, 0, 0, True
    session.batch_size = min(getattr(loader, "batch_size", None) or 1 for loader in flat)
    store.budget, store.values_spent = start + int(share * _FIRST_EPOCH_SHARE), False
    store.value_ceiling = start + int(share * _VALUE_SHARE)
    taken[split] = _run(dry_run, split, loaders, 0, batches, _length(flat, batches))
    if split == "predict" or not taken[split]:
        return
    store.budget, session.wants_values = start + share, False
    per_batch = max(1, session.samples // max(1, session.batches_seen))
    workers = max(getattr(loader, "num_workers", 0) for loader in flat)
    more = max(_SECOND_EPOCH_BATCHES, 2 * workers, math.ceil(_SECOND_EPOCH_SAMPLES / per_batch))
    # A model draws between epochs, so a generator that is back where it was has been reseeded.
    torch.rand(()), np.random.random(), random.random()
    _run(dry_run, split, loaders, 1, min(more, batches or more), _length(flat, min(more, batches or more)))


def _run(dry_run: DryRun, split: str, loaders: Any, epoch: int, batches: int | None, total: int | None) -> int:
    count = 0
    with (
        progress(f"{split}, second epoch" if epoch else split, total, shown=dry_run.trainer.is_global_zero) as bar,
        closing(dry_run.epoch(split, loaders, epoch, batches)) as steps,
    ):
        for _ in steps:
            count += 1
            bar.update()
    return count


def _length(loaders: list[Any], batches: int | None) -> int | None:
    try:
        return sum(min(len(loader), batches or len(loader)) for loader in loaders)
    except (TypeError, NotImplementedError):
        return batches and batches * len(loaders)
