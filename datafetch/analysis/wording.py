"""Phrases that the messages of findings share."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from datafetch.values.walk import Path, name_of


def sample_name(index: Any, source: str | None) -> str:
    """`#5 cats/5.jpg`: the index, and the file with its folder."""
    return f"#{index} {short_path(source or '')}".strip()


def short_path(file: str) -> str:
    return "/".join(re.split(r"[/\\]", file)[-2:])


def loader_name(split: str, loader: int | None) -> str:
    """`val`, or `val loader 1` for any but the first of a split."""
    return f"{split} loader {loader}" if loader else split


def field_name(path: Path, otherwise: str = "the sample") -> str:
    return f"the field {name_of(path)}" if path else otherwise


def span(low: float | None, high: float | None) -> str:
    return f"{low or 0:.3g}..{high or 0:.3g}"


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
