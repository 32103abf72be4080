"""What is known of a tokenizer, as plain values: its special tokens, and the text of each id."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from datafetch.pickling import stored

RAW_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BRACKETED = re.compile(r"<[|｜]?([^\s<>]+?)[|｜]?>|\[([A-Za-z_]+)\]|_*(PAD|SOS|BOS|EOS|UNK)_*")
STARTS = re.compile(r"s|bos|sos|cls|start|go|(start|begin)_?of_?(text|sentence)")
ENDS = re.compile(r"/s|eos|sep|end|stop|return|im_end|eo[tm](_id)?|end_?of_?(text|turn|sentence|utterance)")


def special_name(token: str) -> str | None:
    """`eos` for `<eos>`, `[EOS]` or `<|eos|>`, and `None` for a token that does not look special."""
    found = None if RAW_BYTE.fullmatch(token) else _BRACKETED.fullmatch(token)
    return next(filter(None, found.groups())).lower().replace("▁", "_") if found else None


@stored
@dataclass
class Vocabulary:
    """A tokenizer's facts. A live run can spell every id, and a capture file only those that its values hold."""

    name: str
    size: int | None = None
    starts: tuple[int, ...] = ()  # the ids that open a sequence
    ends: tuple[int, ...] = ()  # those that close a sequence or a turn, the tokenizer's own end token first
    special: tuple[int, ...] = ()
    pad: int | None = None
    mask: int | None = None
    decoder_start: int | None = None  # an id that the model itself puts before a decoder's labels
    is_transformers: bool = False
    fingerprint: int = 0  # of all its tokens
    side: str | None = field(
        default=None, compare=False
    )  # "source" or "target", if the attribute that holds it is named so
    texts: dict[int, bytes] = field(default_factory=dict, compare=False, repr=False)
    speller: Callable[[int], bytes | None] | None = field(default=None, compare=False, repr=False)

    def text_of(self, token: int) -> bytes | None:
        """The token's text with the space before it. It is bytes, since a token may hold a part of a character."""
        if token not in self.texts and self.speller is not None and (text := self.speller(token)) is not None:
            self.texts[token] = text
        return self.texts.get(token)

    def texts_of(self, tokens: Iterable[int]) -> dict[int, bytes]:
        """The texts of those tokens that have one."""
        return {token: text for token in tokens if (text := self.text_of(token)) is not None}

    @property
    def unknown(self) -> int | None:
        """The token for text that it has no other for."""
        texts = ((token, (self.text_of(token) or b"").decode(errors="replace").strip()) for token in self.special)
        return next((token for token, text in texts if special_name(text) in ("unk", "unknown", "oov")), None)

    def name_of(self, token: int) -> str:
        """The token for a message: `</s> (2)`."""
        text = self.text_of(token)
        return f"{text.decode(errors='replace').strip()} ({token})" if text else str(token)


# A vocabulary, with the split and number of the loader that holds it, or `None` if the user gave it.
Held = tuple[tuple[str, int | None] | None, Vocabulary]
# Stands in where no tokenizer was found.
UNKNOWN = Vocabulary("")
