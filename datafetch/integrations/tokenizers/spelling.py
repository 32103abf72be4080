"""Turn a vocabulary's raw tokens, such as `Ġcat`, `▁cat` or `##ing`, into the text that they stand for."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Collection, Mapping
from itertools import accumulate, islice
from typing import Any

from datafetch.interrupts import faults
from datafetch.pickling import stored
from datafetch.records.vocabulary import RAW_BYTE

# Byte-level BPE writes each of these bytes as itself, and the others, in order, as the characters from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_VISIBLE)), 256))
# A mark tells the kind of vocabulary if this share of the tokens that are looked at has it.
_LEAST_MARKED, _MOST_LOOKED_AT = 0.02, 5000


@stored
class TokenTable:
    """Spells ids from a packed copy of a vocabulary, so that no other thread or process needs the tokenizer."""

    def __init__(self, tokens: Mapping[int, str], literal: Collection[int]) -> None:
        """The tokens in `literal` were added to the vocabulary, and are written as they are."""
        in_order = [tokens.get(token, "") for token in range(max(tokens, default=-1) + 1)]
        self._joined, self._starts = "".join(in_order), array("I", accumulate(map(len, in_order), initial=0))
        self._literal, self.fingerprint = frozenset(literal), zlib.crc32(self._joined.encode(errors="replace"))
        ordinary = [text for token, text in enumerate(in_order) if text and token not in self._literal]
        self._mark = _mark_of(ordinary[:: len(ordinary) // _MOST_LOOKED_AT + 1])

    def __call__(self, token: int) -> bytes | None:
        if not 0 <= token < len(self._starts) - 1:
            return None
        raw = self._joined[self._starts[token] : self._starts[token + 1]]
        if token in self._literal:
            return (f" {raw}" if self._mark in ("##", " ") else raw).encode(errors="replace")
        return _spelt(raw, self._mark) if raw else None


def _mark_of(tokens: list[str]) -> str:
    """How the vocabulary marks where words begin: by a mark in its tokens, by a space between all, or not at all."""
    for mark in ("Ġ", "▁", "##", "</w>"):
        if sum(mark in token for token in tokens) > _LEAST_MARKED * len(tokens):
            return mark
    has_spaces = any(token.startswith(" ") for token in tokens)
    return "" if has_spaces or all(len(token) == 1 for token in islice(tokens, _MOST_LOOKED_AT)) else " "


def _spelt(raw: str, mark: str) -> bytes:
    if mark in ("Ġ", "</w>"):
        return raw.replace("</w>", " ").translate(_BYTE_OF).encode("latin-1", errors="backslashreplace")
    if byte := RAW_BYTE.fullmatch(raw):
        return bytes.fromhex(byte[1])
    if mark == "##" and raw.startswith(mark):
        raw = raw.removeprefix(mark)
    elif mark in ("##", " "):
        raw = f" {raw}"
    return raw.replace("▁", " ").encode(errors="replace")


@stored
class Decoding:
    """Spells ids through the `decode(ids)` of a tokenizer whose vocabulary cannot be read."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __call__(self, token: int) -> bytes | None:
        try:
            # One of tiktoken's tokens may be part of a character, which `decode` would replace.
            if hasattr(self._tokenizer, "decode_single_token_bytes"):
                return bytes(self._tokenizer.decode_single_token_bytes(token))
            once, twice = (str(self._tokenizer.decode([token] * count)) for count in (1, 2))
        except faults():
            return None  # An id outside the vocabulary is shown as a number.
        # The space before a word shows only after another token.
        return (twice.removeprefix(once) or once).encode(errors="replace") or None
