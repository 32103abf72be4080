"""The options of `enable`, and how they are checked."""

from __future__ import annotations

import os
from numbers import Real
from pathlib import Path
from typing import NamedTuple

from datafetch.files.writing import checked_live_target
from datafetch.pickling import stored
from datafetch.records.stages import unknown
from datafetch.records.store import parse_budget

DEFAULT_BUDGET = "256MiB"
DEFAULT_STALL = 60.0
LEVELS = ("light", "stats", "values", "auto")


@stored
class Settings(NamedTuple):
    """The options of `enable`."""

    level: str = "values"
    budget: int = parse_budget(DEFAULT_BUDGET)
    every: int = 1
    to: Path | None = None
    lines: bool | None = None  # `None` leaves it to the level
    stall: float = DEFAULT_STALL


def checked_settings(
    level: str | None,
    *,
    budget: int | str = DEFAULT_BUDGET,
    every: int = 1,
    to: str | os.PathLike[str] | None = None,
    lines: bool | None = None,
    stall: float = DEFAULT_STALL,
) -> Settings:
    """A `level` of `None` is that of a whole run: `auto`, or `light` where `every` chooses the batches."""
    level = ("auto" if every == 1 else "light") if level is None else level
    if level not in LEVELS:
        raise ValueError(unknown("level", level, LEVELS))
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every={every!r} must be a whole number from 1 up: one batch in so many is recorded.")
    if level == "auto" and every != 1:
        raise ValueError(f"every={every} does not go with level 'auto', which chooses the batches to record itself.")
    target = None if to is None else checked_live_target(to)
    lines = None if lines is None else bool(lines)
    return Settings(level, parse_budget(budget), every, target, lines, checked_stall(stall))


def checked_stall(stall: object) -> float:
    if isinstance(stall, bool) or not isinstance(stall, Real) or not float(stall) > 0:
        raise ValueError(f"stall={stall!r} must be a number of seconds above 0, or inf to report no stall.")
    return float(stall)
