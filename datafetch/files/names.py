"""The names beside a capture's own: `run.rank3.db` for a rank, and `run.1.db` for a run that had to make way."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

from datafetch.interrupts import faults


def rank_file(path: Path, rank: int) -> Path:
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}")


def rank_files(path: Path) -> list[Path]:
    return _found(path, "rank")


def numbered_file(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def numbered_files(path: Path) -> list[Path]:
    """Those that exist, from the highest number down."""
    return _found(path, "")[::-1]


def _found(path: Path, word: str) -> list[Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}\.{word}(\d+){re.escape(path.suffix)}")
    matches = (pattern.fullmatch(one.name) for one in path.parent.glob(f"{glob.escape(path.stem)}.{word}[0-9]*"))
    return [path.with_name(match[0]) for match in sorted(filter(None, matches), key=lambda match: int(match[1]))]


def shown(path: Path) -> str:
    """A path as a command would give it."""
    try:
        return os.path.relpath(path)
    except faults(ValueError, OSError):  # It is on another Windows drive, or the working directory is gone.
        return str(path)
