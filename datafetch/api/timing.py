"""Time a source's loaders, with no model."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.api.peek import require_data
from datafetch.capture import Capture
from datafetch.records.log import LIGHT
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import Settings


def timed(source: Any, split: str | None, batches: int, *, lines: bool = True) -> Capture:
    checked_batches(batches)
    session, taken = Session(Policy(Archive(Settings("light", lines=lines)), LIGHT, keeps_values=False)), Counter[str]()
    with DryRun("profile", source, split, None, session) as dry_run:
        for name in dry_run.splits():
            with closing(dry_run.epoch(name, dry_run.loaders_if_any(name), 0, batches)) as steps:
                taken[name] = sum(1 for _ in steps)
    require_data(session, source, taken, dry_run.errors)
    return Capture(session.store)
