"""Phrases that the messages of findings share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

from datafetch.records.log import BatchLog
from datafetch.values.walk import Path, name_of


def sample_name(index: Any, source: str | None, folders: int) -> str:
    """`#5 cats/5.jpg`: the index, and the file with so many of its folders."""
    return f"#{index} {short_path(source or '', folders)}".strip()


def short_path(file: str, folders: int) -> str:
    return "/".join(re.split(r"[/\\]", file)[-1 - folders :])


def folders_to_name(logs: Iterable[BatchLog], loader: tuple[str, int | None], more: Iterable[str | None] = ()) -> int:
    """How many folders tell a loader's files apart, as two do in `drive_5/data/1.png`. `more` are further files."""
    own = [log for log in logs if log.origin[:2] == loader]
    files = chain(more, *(log.sources for log in own), *(files for log in own for files in log.files))
    folders = {file.replace("\\", "/").rpartition("/")[0] for file in files if file}
    paths = [tuple(folder.split("/")) for folder in folders]
    return next(depth for depth in count(1) if len({path[-depth:] for path in paths}) == len(paths))


def loader_name(split: str, loader: int | None) -> str:
    """`val`, or `val loader 1` for any but the first of a split."""
    return f"{split} loader {loader}" if loader else split


def first_few(names: Sequence[str], most: int, total: int | None = None) -> str:
    """`a, b, c and 4 more`. The `total` is for a list that does not hold all that there are."""
    more = (len(names) if total is None else total) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def field_name(path: Path, otherwise: str = "the sample") -> str:
    return f"the field {name_of(path)}" if path else otherwise


def span(low: float | None, high: float | None) -> str:
    return f"{low or 0:.3g}..{high or 0:.3g}"


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
