"""A scan's progress bar on standard error, and the errors that it prints while it goes on."""

from __future__ import annotations

import sys
from time import monotonic
from typing import Any, Self

from tqdm import tqdm

from datafetch.render import terminal
from datafetch.render.report.page import in_notebook

# A loader with a known length gets this many seconds to end, so that a short scan does not say everything twice.
_QUIET = 2.0


class Progress:
    """Shows the rate and the time left where someone is there to see them. Errors are printed in any case."""

    def __init__(self, name: str, total: int | None, *, shown: bool, unit: str = "batches") -> None:
        is_watched = shown and (in_notebook() or getattr(sys.stderr, "isatty", bool)())
        self._bar = tqdm(desc=name, total=total, unit=f" {unit}", leave=False, file=sys.stderr, disable=not is_watched)
        self._quiet_until = monotonic() + (_QUIET if total else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def advance(self, errors: list[Any]) -> None:
        """Count a batch. The findings in `errors` are removed as they are printed."""
        self._bar.update()
        while errors and monotonic() >= self._quiet_until:
            with tqdm.external_write_mode(file=sys.stderr):
                terminal.show(errors.pop(0), stderr=True)
