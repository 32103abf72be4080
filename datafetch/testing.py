"""Assertions about a pipeline, for a test suite."""

from __future__ import annotations

import os
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datafetch.api.peek import peek
from datafetch.api.rewind import Rewind
from datafetch.api.scan import scan
from datafetch.capture import Capture, load
from datafetch.records.store import Store

__all__ = ["assert_healthy", "assert_matches"]


def assert_healthy(
    source: Any,
    ignore: str | Iterable[str] = (),
    *,
    split: str | None = None,
    batches: int | None = None,
    model: Any = None,
) -> None:
    """Scan a source, and fail with the findings if any is a warning or an error."""
    __tracebackhide__ = True
    capture = source if isinstance(source, Capture) else scan(source, split, batches, model=model)
    if capture._selection.store.run.interrupted:
        raise KeyboardInterrupt
    findings = capture.check(ignore=ignore)
    if findings.alarms:
        raise AssertionError(f"The pipeline is not healthy.\n{findings}")


def assert_matches(
    source: Any,
    path: str | os.PathLike[str],
    *,
    update: bool = False,
    split: str | None = None,
    batches: int = 4,
    model: Any = None,
) -> None:
    """Fail if a source differs from the baseline at `path`. `update=True` or `DATAFETCH_UPDATE=1` rewrites it.

    A missing baseline is written, and fails once: a test that compared nothing must not pass.
    """
    __tracebackhide__ = True
    path = Path(path)
    with Rewind():
        # The same samples each time make for a sharper comparison.
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        capture = _without_values(peek(source, split, batches, model=model))
    update, is_missing = update or os.environ.get("DATAFETCH_UPDATE") == "1", not path.exists()
    if update or is_missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        capture.save(path)
        if not update:
            raise AssertionError(f"There was no baseline, so {path} was written. Look at it, commit it, and run again.")
    elif diff := load(path).diff(capture):
        raise AssertionError(
            f"The pipeline differs from {path}. If that is meant, run with DATAFETCH_UPDATE=1.\n{diff}"
        )


def _without_values(capture: Capture) -> Capture:
    """A baseline goes into a repository, so it is small and holds none of the data."""
    source = capture._selection.store
    store = Store(source.budget)
    store.run = source.run
    for log in source.logs:
        log.generators = {}
        store.add(log, with_values=False)
    return Capture(store)
