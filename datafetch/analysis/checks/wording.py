"""Phrases that the messages of findings share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from typing import Any

from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.values.summary import Field
from datafetch.values.walk import Path, name_of

# A library may put a whole tensor into an error's message.
_LONGEST_ERROR = 300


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


def type_of(field: Field) -> str:
    """`Tensor with 3 axes`, `PIL RGB` or `a number`."""
    kind = "a number" if field.type in ("int", "float", "bool") else field.type
    return f"{kind} with {len(field.shape)} axes" if field.dtype and field.shape and "PIL" not in kind else kind


def form_of(field: Field) -> str:
    """`Tensor 3×224×224`, or the type of what has no shape."""
    return f"{field.type} {shape_text(field.shape)}" if field.dtype and field.shape else type_of(field)


def error_of(entry: Entry) -> str:
    """The first line of an entry's error, as a sentence."""
    text = (entry.error or "").strip().splitlines()[0][:_LONGEST_ERROR]
    return text if text.endswith(".") else f"{text}."


def column_names(declared: Mapping[str, Sequence[str]], width: int) -> Sequence[str] | None:
    """The dataset's list of so many names, unless it has none or several that differ."""
    fitting = {tuple(names) for names in declared.values() if len(names) == width}
    return fitting.pop() if len(fitting) == 1 else None
