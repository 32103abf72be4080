"""Time a source's loaders, with no model."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from datafetch.capture import Capture
from datafetch.hooks.fetcher import BaseDataFetcher
from datafetch.verbs.peek import require_data
from datafetch.verbs.rehearsal import Rehearsal, checked_batches


def timed(source: Any, split: str | None, batches: int) -> Capture:
    checked_batches(batches)
    fetcher, taken = BaseDataFetcher(), Counter[str]()
    with fetcher.enable("light"), Rehearsal("profile", source, split, None, fetcher) as rehearsal:
        for name in rehearsal.splits():
            with closing(rehearsal.epoch(name, rehearsal.loaders(name), 0, batches)) as steps:
                taken[name] = sum(1 for _ in steps)
    require_data(fetcher, source, taken)
    return fetcher.capture
