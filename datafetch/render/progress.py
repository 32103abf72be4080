"""A progress bar on standard error, where someone is there to see it."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

from datafetch.render.report.page import in_notebook


def progress(name: str, total: int | None, *, shown: bool) -> Any:
    is_watched = in_notebook() or getattr(sys.stderr, "isatty", bool)()
    return tqdm(
        desc=name, total=total, unit=" batches", leave=False, file=sys.stderr, disable=not (shown and is_watched)
    )
