"""What is known of a tokenizer, as plain values: its special tokens, and the text of each id."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from datafetch.pickling import stored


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

    def name_of(self, token: int) -> str:
        """The token for a message: `</s> (2)`."""
        text = self.text_of(token)
        return f"{text.decode(errors='replace').strip()} ({token})" if text else str(token)


# A vocabulary, with the split and number of the loader that holds it, or `None` if the user gave it.
Held = tuple[tuple[str, int | None] | None, Vocabulary]
# Stands in where no tokenizer was found.
UNKNOWN = Vocabulary("")
