"""Read all of the data, and judge it as it goes by."""

from __future__ import annotations

import functools
import math
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch

from datafetch.analysis.checks.given_roles import checked_roles, require_fields
from datafetch.api.dry_run import DryRun, checked_batches, loaders_in
from datafetch.api.fabric_config import FabricConfig
from datafetch.api.peek import require_data
from datafetch.api.scan_policy import Rereading, ScanPolicy
from datafetch.capture import Capture
from datafetch.integrations.iterables.contents import counts_its_own_epochs
from datafetch.integrations.iterables.instrument import unwrapped
from datafetch.integrations.lightning.datamodule import each_loader
from datafetch.integrations.tokenizers.reading import given_vocabularies
from datafetch.integrations.torch.iteration import START, seeding_generators
from datafetch.records.log import BatchLog
from datafetch.records.stages import unknown
from datafetch.records.store import parse_budget
from datafetch.records.vocabulary import Held
from datafetch.render.progress import Progress
from datafetch.render.words import count as count_of
from datafetch.session.archive import Archive
from datafetch.session.session import Session
from datafetch.session.settings import DEFAULT_BUDGET, DEFAULT_STALL, Settings, checked_stall
from datafetch.values.generators import get_states, global_generators, restore_states

DETAILS = ("auto", "all")
# Of a split's part of the budget: what values may take, and what the first epoch may.
_VALUE_SHARE, _FIRST_EPOCH_SHARE = 0.5, 0.9
# Enough of a second epoch to compare orders, draws and outputs.
_SECOND_EPOCH_SAMPLES, _SECOND_EPOCH_BATCHES = 64, 4
# The copies that are on their way to the rules may take this many bytes, or so many budgets if that is more.
_IN_FLIGHT, _BUDGETS_IN_FLIGHT = 2 << 30, 8


def scan(
    source: Any,
    split: str | None = None,
    batches: int | None = None,
    *,
    model: Any = None,
    budget: int | str = DEFAULT_BUDGET,
    fabric: FabricConfig | None = None,
    roles: Mapping[Any, str] | None = None,
    tokenizer: Any = None,
    lines: bool = True,
    stall: float = DEFAULT_STALL,
    detail: str = "auto",
) -> Capture:
    """Read every split through its real loader and judge every sample. `check()` on the result gives the findings.

    Every sample is screened. About the first 1,000 of each loader, a few later ones and any that stand out are also
    recorded op by op and line by line. It reads the start of a second epoch too, and goes on past samples and batches
    that raise. Ctrl-C returns what it has.

    Args:
        source: A `LightningDataModule`, a `DataLoader`, any other iterable of batches, a dataset, a dict of the last
            three by split, or transformers' `Trainer`.
        split: The one split to read. For a loader or a dataset, the split that it is.
        batches: The most batches to take of each loader.
        model: Any `nn.Module`, to check the batches against. A `LightningModule`'s transfer hooks run too.
        budget: The most memory that the kept records may take. Samples past it are judged, and then dropped.
        fabric: With it, each rank reads what it would under a Trainer, and the ranks share `budget`.
        roles: What fields are, as for `Capture.check`. The capture keeps them.
        tokenizer: A tokenizer or processor, as for `Capture.check`, in the place of the one that is found.
        lines: Whether to record each statement of your own code too, so that findings can name the line.
        stall: Report a `stall` once a batch has been awaited for this many seconds.
        detail: With "all", every sample is recorded in detail. That takes several times as long.
    """
    checked_batches(batches)
    if detail not in DETAILS:
        raise ValueError(unknown("detail", detail, DETAILS))
    given = checked_roles(roles)
    settings = Settings(lines=bool(lines), stall=checked_stall(stall))
    held = given_vocabularies(tokenizer)
    job = functools.partial(
        _scan, source, split, batches, model, parse_budget(budget), given, settings, held, detail == "auto"
    )
    if fabric is None:
        capture = job(None)
    else:
        # What can be refused is refused before any process starts.
        DryRun("scan", source, split, model, Session()).splits()
        from datafetch.api.ranks import on_ranks  # It imports Lightning, which takes seconds.

        capture = on_ranks(fabric, job)
    store = capture._selection.store
    if fabric and not (capture.records or store.dropped or store.run.interrupted):
        raise ValueError(f"{type(source).__name__} has no data: no rank's loader gave a batch.")
    if not store.run.interrupted:
        require_fields(given, store)
    return capture


def _scan(
    source: Any,
    split: str | None,
    batches: int | None,
    model: Any,
    budget: int,
    roles: dict[str, str],
    settings: Settings,
    vocabularies: tuple[Held, ...],
    screens: bool,
    fabric: Any,
) -> Capture:
    budget //= fabric.world_size if fabric else 1
    archive, taken = Archive(settings), Counter[str]()
    store = archive.store
    store.run.take_hints(roles, vocabularies)
    session = Session(policy := ScanPolicy(archive))
    in_flight = max(_IN_FLIGHT, _BUDGETS_IN_FLIGHT * budget)
    try:
        with DryRun("scan", source, split, model, session, tolerant=True, fabric=fabric) as dry_run:
            splits = dry_run.splits()
            for number, name in enumerate(splits):
                share = (budget - store.used) // (len(splits) - number)
                taken[name] = _scan_split(dry_run, policy, name, batches, share, in_flight, screens=screens)
        if fabric is None:
            require_data(session, source, taken, dry_run.errors)
    except KeyboardInterrupt:
        session.note("The scan was interrupted, so it covers only a part of the data.")
        store.run.interrupted = True
    policy.judge.finish()
    # Values for some samples only is the plan here, not a shortage.
    store.budget, store.values_spent = budget, False
    return Capture(store)


def _scan_split(
    dry_run: DryRun, policy: ScanPolicy, split: str, batches: int | None, share: int, in_flight: int, *, screens: bool
) -> int:
    """Read a split within its `share` of the budget, and return the number of batches in its first epoch."""
    store, loaders = policy.archive.store, dry_run.loaders_if_any(split)
    if loaders is None:
        return 0
    flat = [inner for _, loader in each_loader(loaders) for inner in loaders_in(loader)] or [None]
    workers = [getattr(loader, "num_workers", 0) for loader in flat]
    prefetched = sum(
        count * (getattr(one, "prefetch_factor", 0) or 0) for count, one in zip(workers, flat, strict=True)
    )
    # Besides the prefetched batches, one is being received and one judged.
    policy.begin_epoch(room := in_flight // (prefetched + 2), screens=screens)
    start = store.used
    store.budget, store.values_spent = start + int(share * _FIRST_EPOCH_SHARE), False
    store.value_ceiling = start + int(share * _VALUE_SHARE)
    taken = _run(dry_run, policy, split, loaders, 0, batches)
    if any(dry_run.tells_epoch(one) for _, one in each_loader(loaders)):
        for facts in (facts for loader, facts in store.run.facts.items() if loader[0] == split):
            facts["told_epoch"] = True
    if not taken or any(counts_its_own_epochs(unwrapped(one)) for _, one in each_loader(loaders)):
        return taken
    store.budget = start + share
    if split != "predict":
        per_batch = max(1, policy.samples // max(1, policy.batches))
        more = max(_SECOND_EPOCH_BATCHES, 2 * max(workers), math.ceil(_SECOND_EPOCH_SAMPLES / per_batch))
        policy.begin_epoch(0, screens=False)
        # A model draws between epochs, so a generator that is back where it was has been reseeded.
        torch.rand(()), np.random.random(), random.random()
        _run(dry_run, policy, split, loaders, 1, min(more, batches or more))
    for loader in dict.fromkeys(origin[:2] for origin in policy.judge.suspects if origin.split == split):
        _read_again(dry_run, policy, policy.firsts[loader], room)
    return taken


def _run(dry_run: DryRun, policy: ScanPolicy, split: str, loaders: Any, epoch: int, batches: int | None) -> int:
    count, total = 0, _length([loader for _, loader in each_loader(loaders)], batches)
    with (
        Progress(f"{split}, second epoch" if epoch else split, total, shown=dry_run.trainer.is_global_zero) as bar,
        closing(dry_run.epoch(split, loaders, epoch, batches)) as steps,
    ):
        for _ in steps:
            policy.judge.end_step()
            count += 1
            bar.advance(policy.judge.errors)
    policy.judge.end_epoch()
    return count


def _read_again(dry_run: DryRun, policy: ScanPolicy, first: BatchLog, room: int) -> None:
    """Make the batches of a stream that stood out again, in detail. It can only be read from its start."""
    origin, judge, run = first.origin, policy.judge, policy.archive.store.run
    suspects = {one: logs for one, logs in judge.suspects.items() if one[:2] == origin[:2]}
    again = policy.again = Rereading(first, suspects, policy.detailed(room))
    lengths, states = dict(run.lengths), get_states(global_generators())
    try:
        number, outer, inner = dry_run.loader_of(origin)
        restore_states(seeding_generators(inner), first.generators, START)
        told = origin.epoch if dry_run.tells_epoch(outer) else None
        with (
            Progress(f"{origin.split}, suspects", again.last + 1, shown=dry_run.trainer.is_global_zero) as bar,
            closing(dry_run.make_again(origin, number, outer, again.last, lambda: bool(again.made), told)) as steps,
        ):
            for is_made in steps:
                if is_made:
                    made, again.made = again.made, []
                    judge.replace(made)
                if again.has_strayed or suspects.keys().isdisjoint(judge.suspects):
                    break
                bar.advance([])
    finally:
        policy.again, run.lengths = None, lengths
        restore_states(global_generators(), states)
    if left := len(suspects.keys() & judge.suspects.keys()):
        policy.archive.note(
            f"The {origin.split} stream gave other samples when it was read again, so {count_of(left, 'batch')} that "
            "stood out in the screen could not be seen in detail. detail='all' needs no second reading."
        )


def _length(loaders: list[Any], batches: int | None) -> int | None:
    try:
        return sum(min(len(loader), batches or len(loader)) for loader in loaders)
    except (TypeError, NotImplementedError):
        return batches and batches * len(loaders)
