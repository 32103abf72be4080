"""Assertions about a pipeline, for a test suite."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from datafetch.analysis.diff.channels import CHANNELS_FACT, channel_means
from datafetch.api.peek import peek
from datafetch.api.rewind import Rewind
from datafetch.api.scan import scan
from datafetch.capture import Capture, load
from datafetch.records.store import Store
from datafetch.values.generators import seed_all
from datafetch.values.statistics import text_fingerprint

__all__ = ["assert_healthy", "assert_matches"]


def assert_healthy(
    source: Any,
    ignore: str | Iterable[str] = (),
    *,
    split: str | None = None,
    batches: int | None = None,
    model: Any = None,
) -> None:
    """Scan a source, and fail if any finding is a warning or an error.

    Args:
        source: Anything that `scan` takes, or a `Capture` to check as it is.
        ignore: A code, or several, whose findings do not count.
        split: The one split to scan. By default all are scanned.
        batches: The largest number of batches to read from each loader. By default all are read.
        model: Any `nn.Module`, to check the batches against. A `LightningModule`'s transfer hooks run too.

    Raises:
        AssertionError: If there is such a finding. The message is the table of findings.
    """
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
    """Peek at a source, and fail if it differs from a saved baseline.

    The baseline holds summaries and none of the data, so it can be committed. The number of samples is compared, and
    so is each sample's summary, within 1% of its spread.

    Args:
        source: Anything that `peek` takes.
        path: The baseline's file.
        update: Whether to rewrite the baseline instead. `DATAFETCH_UPDATE=1` in the environment does the same.
        split: The one split to compare. By default all are compared.
        batches: The number of batches to read from each loader.
        model: Any `nn.Module`. A `LightningModule`'s transfer hooks run too.

    Raises:
        AssertionError: If the source differs, with the differences as its message. Also if the baseline was missing
            and has now been written, because a test that compared nothing must not pass.
    """
    __tracebackhide__ = True
    path = Path(path)
    look = functools.partial(_seeded_peek, source, split, batches, model)
    capture = look()
    update, is_missing = update or os.environ.get("DATAFETCH_UPDATE") == "1", not path.exists()
    if update or is_missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        capture.save(path)
        if not update:
            raise AssertionError(f"There was no baseline, so {path} was written. Look at it, commit it, and run again.")
        return
    baseline = load(path)
    diff = baseline.diff(capture)
    if diff and not inspect.isgenerator(source) and capture.diff(look()):
        # It does not repeat itself from the same seeds, so its samples cannot be compared one by one.
        for log in capture._selection.store.logs:
            log.generators = {}
        diff = baseline.diff(capture)
    if diff:
        raise AssertionError(
            f"The pipeline differs from {path}. If that is meant, run with DATAFETCH_UPDATE=1.\n{diff}"
        )


def _seeded_peek(source: Any, split: str | None, batches: int, model: Any) -> Capture:
    with Rewind():
        seed_all(0)
        return _without_values(peek(source, split, batches, model=model, lines=False))


def _without_values(capture: Capture) -> Capture:
    """Return a copy of a capture without values or generator states, small enough to commit."""
    source = capture._selection.store
    store = Store(source.budget)
    store.run = source.run
    for loader, steps in channel_means(capture._selection).items():
        store.run.facts.setdefault(loader, {})[CHANNELS_FACT] = steps
    for log in source.logs:
        # A hash of each state is enough to tell whether two runs made the same draws.
        log.generators = {name: b"%x" % text_fingerprint(state) for name, state in log.generators.items()}
        log.files = []
        store.add(log, with_values=False)
    return Capture(store)
