"""What all results of an analysis share: they print, show in a notebook, and become JSON."""

from __future__ import annotations

from typing import Any


class Result:
    """The display methods of findings, profiles and diffs."""

    def show(self) -> None:
        """Print it to the terminal."""
        from datafetch.render.terminal import show

        show(self)

    def __rich__(self) -> Any:
        from datafetch.render.results import Blocks

        return Blocks(self)

    def _repr_html_(self) -> str:
        from datafetch.render.report.page import result_html

        return result_html(self)

    def __str__(self) -> str:
        from datafetch.render.terminal import as_text

        return as_text(self)
