"""Time a source's loaders, with no model."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.api.peek import require_data
from datafetch.capture import Capture
from datafetch.hooks.fetcher import BaseDataFetcher


def timed(source: Any, split: str | None, batches: int) -> Capture:
    checked_batches(batches)
    fetcher, taken = BaseDataFetcher(), Counter[str]()
    with fetcher.enable("light"), DryRun("profile", source, split, None, fetcher) as dry_run:
        for name in dry_run.splits():
            with closing(dry_run.epoch(name, dry_run.loaders(name), 0, batches)) as steps:
                taken[name] = sum(1 for _ in steps)
    require_data(fetcher, source, taken)
    return fetcher.capture
