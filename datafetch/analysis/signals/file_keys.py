"""What tells the files of one list apart, so that `img_007.jpg` can be matched with `7_mask.png`."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection

Key = tuple[str, ...]

_TOKEN = re.compile(r"\d+|[^\W\d_]+")


def keys_of(files: Collection[str]) -> dict[str, Key]:
    """The words and numbers of each file's path, without those that all of the files have."""
    tokens = {file: _tokens(os.path.splitext(file)[0]) for file in files}
    common = Counter(next(iter(tokens.values()), ()))
    for some in tokens.values():
        common &= Counter(some)
    return {file: _without(some, common) for file, some in tokens.items()}


def _tokens(text: str) -> list[str]:
    return [token.lstrip("0") or "0" if token.isdigit() else token.lower() for token in _TOKEN.findall(text)]


def _without(tokens: list[str], common: Counter[str]) -> Key:
    left = list(tokens)
    for token in common.elements():
        left.remove(token)
    return tuple(left)
