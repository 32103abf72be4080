"""Numbers, sizes and users' strings as short, safe text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any


def safe(text: object) -> str:
    """The text with control characters spelt out, so that no escape code or line break of the user's takes effect."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def code(text: str) -> str:
    """A statement as one safe line."""
    return safe(re.sub(r"\s*\n\s*", " ", text))


def short_files(files: Iterable[str]) -> dict[str, str]:
    """A short name for each source file: its own, with as many folders as tell it from the others."""
    parts = {file: re.split(r"[/\\]", file) for file in files}
    found = {}
    for file, own in parts.items():
        others = [other for other in parts.values() if other != own]
        length = next((n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others)), len(own))
        # IPython keeps the code of each cell under a name that means nothing to its author.
        is_cell = re.search(r"ipykernel_\d+[/\\]\d+\.py$|^<ipython-input-", file)
        found[file] = "cell" if is_cell else "/".join(own[-length:])
    return found


def number(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return str(value)
    value = float(f"{value:.9g}")  # sums in another order must not round the other way
    if abs(value) < 1e6 and (value == int(value) or abs(value) >= 100):
        return str(round(value))
    return f"{value + 0:.3g}".replace("e+0", "e").replace("e-0", "e-").replace("e+", "e")


def span(low: float | None, high: float | None) -> str:
    return number(low) if low == high else f"{number(low)}..{number(high)}"


def size(nbytes: float | None) -> str:
    if nbytes is None:
        return ""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def duration(seconds: float) -> str:
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{2 if seconds < 10 else 0}f} s"


def shape(axes: Iterable[int | tuple[int, int]]) -> str:
    """`3×224×224`, with a range in brackets where sizes differ."""
    pairs = [axis if isinstance(axis, tuple) else (axis, axis) for axis in axes]
    sizes = [str(low) if low == high else f"{low}..{high}" for low, high in pairs]
    return "×".join(f"({one})" if ".." in one and len(sizes) > 1 else one for one in sizes) or "scalar"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"


def anomalies(nan: int | None, inf: int | None) -> str:
    return ", ".join(f"{amount:,} {name}" for amount, name in ((nan, "NaN"), (inf, "inf")) if amount)


def assignments(values: Mapping[str, Any]) -> str:
    """`size=(224, 224), p=0.5`, without what is unset."""
    return safe(", ".join(f"{key}={_short(value)}" for key, value in values.items() if value is not None))


def _short(value: Any) -> str:
    if isinstance(value, float):
        return number(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_short, value))})"
    return f"{{{assignments(value)}}}" if isinstance(value, dict) else str(value)
