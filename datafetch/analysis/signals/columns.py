"""Name the columns of a row of features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def column_names(declared: Mapping[str, Sequence[str]], width: int) -> Sequence[str] | None:
    """The dataset's list of so many names, unless it has none or several that differ."""
    fitting = {tuple(names) for names in declared.values() if len(names) == width}
    return fitting.pop() if len(fitting) == 1 else None
