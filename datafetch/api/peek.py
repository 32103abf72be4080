"""Look at a few batches, or time them."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from torch.utils.data import IterableDataset

from datafetch.analysis.checks.given_roles import checked_roles, require_fields
from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.capture import Capture
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.integrations.tokenizers.reading import given_vocabularies
from datafetch.integrations.wrappers import torch_loader
from datafetch.recording.request import RecordRequest
from datafetch.records.log import LIGHT, STATS
from datafetch.records.store import parse_budget
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import DEFAULT_BUDGET, Settings

_MEASURED_BATCHES = 5


class _PeekPolicy(Policy):
    """Records only the batches before `limit`, to spare the workers those that they prefetch and nobody will take."""

    limit: int | None = None

    def request(self, batch: int) -> RecordRequest:
        return RecordRequest() if self.limit is not None and batch >= self.limit else super().request(batch)


def peek(
    source: Any,
    split: str | None = None,
    batches: int = 1,
    *,
    model: Any = None,
    budget: int | str = DEFAULT_BUDGET,
    roles: Mapping[Any, str] | None = None,
    tokenizer: Any = None,
    lines: bool = True,
) -> Capture:
    """Record the first batches of each split of a source, with their values.

    `prepare_data`, `setup` and the ops really run. What the ops, datasets and samplers change is put back afterwards.

    Args:
        source: A `LightningDataModule`, a `DataLoader`, any other iterable of batches, a dataset, a dict of the last
            three by split, or transformers' `Trainer`.
        split: The one split to look at. For a loader or a dataset, the split that it is.
        batches: How many batches to take of each loader.
        model: Any `nn.Module`, to check the batches against. A `LightningModule`'s transfer hooks run too.
        budget: The most memory that the records may take. The splits share it evenly.
        roles: What fields are, as for `Capture.check`. The capture keeps them.
        tokenizer: A tokenizer or processor, as for `Capture.check`, in the place of the one that is found.
        lines: Whether to record each statement of your own code too, in `capture.lines`.
    """
    checked_batches(batches)
    policy, budget, taken = _PeekPolicy(Archive(Settings())), parse_budget(budget), Counter[str]()
    session = Session(policy)
    given = checked_roles(roles)
    session.store.run.take_hints(given, given_vocabularies(tokenizer))
    with DryRun("peek", source, split, model, session) as dry_run:
        splits = dry_run.splits()
        for number, name in enumerate(splits, 1):
            if (loaders := dry_run.loaders_if_any(name)) is None:
                taken[name] = 0
                continue
            policy.limit = batches if all(_is_ordered(loader) for _, loader in each_loader(loaders)) else None
            with (
                session.configured(Settings(budget=budget * number // len(splits), lines=lines)),
                closing(dry_run.epoch(name, loaders, 0, batches)) as steps,
            ):
                taken[name] = sum(1 for _ in steps)
    require_data(session, source, taken, dry_run.errors)
    require_fields(given, session.store)
    return Capture(session.store)


def _is_ordered(loader: Any) -> bool:
    """Whether the first batches to be asked for are the first to arrive."""
    inner = torch_loader(loader)
    return inner is not None and getattr(inner, "in_order", True) and not isinstance(inner.dataset, IterableDataset)


def require_data(session: Session, source: object, taken: Counter[str], errors: dict[str, Exception]) -> None:
    """Refuse a source that gave no batch at all, and note each split that gave none.

    `errors` are those of the splits that could not be set up.
    """
    empty = [split for split, count in taken.items() if not count]
    if len(empty) == len(taken) and errors:
        raise next(iter(errors.values()))
    if len(empty) == len(taken):
        raise ValueError(
            f"{type(source).__name__} has no data: its {' and '.join(empty)} loader gave no batch. "
            "Check that the dataset is not empty, and that drop_last does not drop its only batch."
        )
    if not (session.store.logs or session.store.dropped):
        raise ValueError(" ".join([f"Nothing could be recorded of {type(source).__name__}.", *session.store.run.notes]))
    for split in empty:
        if split not in errors:
            session.note(f"The {split} split gave no batch.")


class _TimingPolicy(Policy):
    """Measures the values of the first batches, which show repeated work and copies, and only times the rest."""

    def request(self, batch: int) -> RecordRequest:
        request = super().request(batch)
        return request._replace(depth=STATS) if 0 <= batch < _MEASURED_BATCHES else request


def timed(source: Any, split: str | None, batches: int, *, lines: bool = True, seconds: float = math.inf) -> Capture:
    """Time up to so many batches of each loader, or for so long."""
    checked_batches(batches)
    policy = _TimingPolicy(Archive(Settings("light", lines=lines)), LIGHT, keeps_values=False)
    session, taken, deadline = Session(policy), Counter[str](), time.monotonic() + seconds
    with DryRun("profile", source, split, None, session) as dry_run:
        for name in dry_run.splits():
            with closing(dry_run.epoch(name, dry_run.loaders_if_any(name), 0, batches)) as steps:
                taken[name] = 0
                for _ in steps:
                    taken[name] += 1
                    if time.monotonic() > deadline:
                        break
    require_data(session, source, taken, dry_run.errors)
    return Capture(session.store)
