"""Decide which file a run writes: a new one, or one that it goes on with."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from datafetch.files import rows
from datafetch.files.claim import Claim
from datafetch.files.container import CaptureFileError, UnreadableError, repair, unpacked
from datafetch.files.journal import heads_in
from datafetch.files.names import numbered_file, numbered_files
from datafetch.files.reader import Reader
from datafetch.files.writing import checked_target
from datafetch.records.journal.pages import NONE
from datafetch.records.run import Run

# Of the files that were set aside, a resumed run looks for its journal in the latest few.
_MOST_SEARCHED = 16


class Checkpoint(NamedTuple):
    """A state from which a trainer may go on. We add nothing to its file, so it is known by its weights."""

    step: int  # the next one, in the journal's numbers
    weights: str | None  # a fingerprint, where they could be read

    def is_among(self, others: Iterable[Checkpoint]) -> bool:
        # Lightning may count a checkpoint's last step only once it has resumed from it.
        return any(
            self.weights == weights and abs(self.step - step) <= 1 if weights else self.step == step
            for step, weights in others
        )


class Stored(NamedTuple):
    """What a capture file says of the run that wrote it."""

    run: Run
    run_id: str | None
    writer_id: str | None
    checkpoints: list[Checkpoint]
    has_journal: bool
    last_step: int


def stored_in(path: Path) -> Stored | None:
    """What a file says, or `None` if it is missing or is no whole capture."""
    try:
        with closing(Reader(path)) as reader:
            return reader.read(_stored)
    except UnreadableError:
        raise
    except (CaptureFileError, FileNotFoundError):
        return None


def _stored(connection: sqlite3.Connection) -> Stored:
    run, _, _, about = rows.run_from(unpacked(connection.execute("SELECT data FROM run").fetchone()[0])["about"])
    heads, checkpoints = heads_in(connection), [Checkpoint(*one) for one in about.get("checkpoints", ())]
    last = max((head.last for head in heads if head.split == "train"), default=NONE)
    return Stored(run, about.get("run_id"), about.get("writer_id"), checkpoints, bool(heads), last)


def claim_beside(path: Path, like: Path | None, patience: float) -> tuple[Path, Claim]:
    """A path with the claim on it: this one or, if another run goes on writing there, the first free number."""
    deadline = time.monotonic() + patience
    while (claim := Claim.take(path, like=like, may_wait=True)) is None:
        if time.monotonic() >= deadline:
            return _free_number(path)
        time.sleep(0.1)
    return path, claim


def _free_number(path: Path) -> tuple[Path, Claim]:
    names = (numbered_file(path, number) for number in count(1))
    while True:
        if not (free := next(names)).exists() and (claim := Claim.take(free, like=path)):
            if not free.exists():
                return free, claim
            claim.close()


def set_aside(path: Path) -> None:
    """Rename an earlier run's capture to the first free number. The caller must hold the claim on `path`."""
    if checked_target(path).exists() and path.stat().st_size:
        with suppress(sqlite3.Error):
            repair(path)
        free, claim = _free_number(path)
        with closing(claim):
            path.rename(free)


def file_to_continue(path: Path, run_id: str, start: Checkpoint | None, *, is_resumed: bool) -> Stored | None:
    """What `path` holds if this run is to add to it. The caller must hold the claim on it.

    `start` is where a trainer has just begun. If the file that knows this checkpoint was set aside meanwhile, as by a
    restart that looked at a batch and then failed, it gets its name back.
    """
    with suppress(sqlite3.Error):
        repair(path)
    here = stored_in(path)
    if here and start and (is_resumed or here.run_id == run_id) and start.is_among(here.checkpoints):
        return here
    for other in numbered_files(path)[:_MOST_SEARCHED] if start and is_resumed else ():
        with suppress(OSError, sqlite3.Error):  # It may be another user's.
            if start and (claim := Claim.take(other)):
                with closing(claim):
                    repair(other)
                    if (there := stored_in(other)) and start.is_among(there.checkpoints):
                        set_aside(path)
                        other.replace(path)
                        return there
    if here is None or here.run_id is None:
        return None
    if start is None:
        # A trainer that has resumed, and never got as far as a step, hides nothing.
        return here if here.run_id == run_id or (is_resumed and here.has_journal) else None
    if here.run.losses and start.step <= here.last_step:
        return None  # It would hide steps that another model has taken.
    if here.run_id == run_id:
        return here
    # The checkpoint may have been saved once the recording had ended.
    is_next = start.step == here.last_step + 1 and all(one.step != start.step for one in here.checkpoints)
    return here if is_resumed and here.has_journal and is_next else None
