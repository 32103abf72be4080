"""Time a source's loaders, with no model."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

from datafetch.api.dry_run import DryRun, checked_batches
from datafetch.api.peek import require_data
from datafetch.capture import Capture
from datafetch.recording.session import Session, Settings


def timed(source: Any, split: str | None, batches: int, *, lines: bool = True) -> Capture:
    checked_batches(batches)
    session, taken = Session(Settings("light", lines=lines)), Counter[str]()
    with DryRun("profile", source, split, None, session) as dry_run:
        for name in dry_run.splits():
            with closing(dry_run.epoch(name, dry_run.loaders_if_any(name), 0, batches)) as steps:
                taken[name] = sum(1 for _ in steps)
    require_data(session, source, taken, dry_run.errors)
    return Capture(session.store)
