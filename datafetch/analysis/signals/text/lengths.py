"""Tell which rows of tokens were cut by a length limit."""

from __future__ import annotations

import enum
from collections import Counter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow, count_token
from datafetch.analysis.signals.text.token_history import earlier_rows, sample_of, spelt, texts_of
from datafetch.values.fields.roles import has_word
from datafetch.values.fields.tokens import is_whole, key_of

# Rows that are all shorter than this reach their greatest length by nature.
_LOWEST_LIMIT = 8
# A limit piles up so many times more rows on itself than on each of the lengths just below.
_PILED, _JUST_BELOW, _FEWEST_PILED = 4, 3, 3
# Lengths that vary by nature reach down to this share of the limit.
_SHORT = 0.9
# This share of rows makes a way to begin or to end the usual one.
_USUAL = 0.6
# So many texts do not have one length by chance.
_FEWEST_TEXTS = 16
# A tokenizer may squeeze spaces, so a text counts as cut only if it is this much longer than its row.
_LONGER, _MORE_CHARACTERS = 1.1, 8
_WINDOW_WORDS = {"overflow", "overflowing", "chunk", "window", "stride", "start"}
_SENTENCE_ENDS = (b".", b"!", b"?", b'"', "。".encode())


class Shortening(enum.Enum):
    """What one of the longest rows shows."""

    SEEN = enum.auto()  # its sample held more
    POSSIBLE = enum.auto()  # only the other rows can tell
    WHOLE = enum.auto()


class LengthProfile:
    """The lengths of one field's rows, and how those at the greatest length differ from the shorter ones."""

    def __init__(self) -> None:
        self.limit = 0
        self._lengths: Counter[int] = Counter()
        self._cuts: Counter[Shortening] = Counter()  # of the rows at the limit
        self._full_ends: Counter[int] = Counter()  # the last ordinary tokens of the rows at the limit
        self._short_ends: Counter[int] = Counter()
        self._first_tokens: Counter[int] = Counter()
        self._opening = self._packed = 0  # rows that begin as a sample does, and rows that hold several
        self._broken_off = 0  # rows of words that end within a sentence
        self._open_answers = 0  # rows that follow a masked prompt and have no end token
        self._is_stream_like = self._is_windowed = False  # whether the task is one that blocks or windows are made for
        # By worker, the tokens that followed its last row. A stream may carry them over to the next.
        self._rests: dict[int | None, np.ndarray] = {}
        self._carried: Counter[bool] = Counter()

    def add(self, sequences: Sequences) -> list[tuple[TokenRow, Shortening]]:
        """Count some rows, and give those that are as long as any so far."""
        rows = sequences.rows
        longest = max((len(row.ids) for row in rows), default=0)
        if longest > self.limit:
            self.limit, self._cuts = longest, Counter()
            self._short_ends += self._full_ends
            self._full_ends = Counter()
        keys = [key_of(path) for path in sequences.trace.final]
        self._is_windowed |= any(has_word(key, _WINDOW_WORDS) for key in keys)
        has_class = sequences.trace.reading.class_label is not None
        has_decoder = "labels" in keys and sequences.fields.labels is None
        self._is_stream_like |= not (has_class or has_decoder or sequences.task is Task.DECODER)
        found, worker = [], sequences.trace.batch.worker
        for row in rows:
            self._count(sequences, row)
            if (rest := self._rests.pop(worker, None)) is not None:
                self._carried[_place_of(rest, row.ids) is not None] += 1
            if len(row.ids) == self.limit >= _LOWEST_LIMIT:
                found.append((row, _cut_of(sequences, row)))
                self._cuts[found[-1][1]] += 1
                if found[-1][1] is Shortening.SEEN and (rest := _rest_of(sequences, row)) is not None:
                    self._rests[worker] = rest
        return found

    def _count(self, sequences: Sequences, row: TokenRow) -> None:
        vocabulary, ids = sequences.vocabulary, row.ids.tolist()
        self._lengths[len(ids)] += 1
        words = [token for token in ids if token not in vocabulary.special] if vocabulary.special else ids
        if not words:
            return
        count_token(self._full_ends if len(ids) == self.limit else self._short_ends, words[-1])
        count_token(self._first_tokens, words[0])
        has_prompt = sequences.task is Task.CAUSAL and not row.trained[:3].any()
        is_open = vocabulary.is_transformers and not any(one in vocabulary.ends for one in ids[-3:])
        starts = sum((vocabulary.text_of(token) or b"").startswith(b" ") for token in words[1:_LOWEST_LIMIT])
        is_prose = starts > 1 and len(words) >= len(ids) - 2
        self._broken_off += is_prose and not (vocabulary.text_of(words[-1]) or b"").rstrip().endswith(_SENTENCE_ENDS)
        self._open_answers += has_prompt and is_open
        self._opening += has_prompt or (vocabulary.text_of(words[0]) or b"").lstrip()[:1].isupper()
        # Documents that are packed into one row have end tokens between them, as do the turns of a chat.
        has_turns = has_prompt or (ids[0] in vocabulary.starts and ids[0] not in vocabulary.ends)
        self._packed += sequences.is_packed or (not has_turns and any(one in vocabulary.ends[:1] for one in ids[1:-1]))

    @property
    def rows(self) -> int:
        return self._lengths.total()

    @property
    def has_one_length(self) -> bool:
        return len(self._lengths) == 1

    def cuts(self) -> tuple[Shortening, ...]:
        """The kinds of rows at the limit that count as cut."""
        if self._packed > 0.2 * self.rows or self._is_windowed or self._carried[True] > self._carried[False]:
            return ()
        if self._is_limit():
            return Shortening.SEEN, Shortening.POSSIBLE
        # Of windows from anywhere in a text, a few begin at its start by chance.
        if self.has_one_length and self._cuts[Shortening.SEEN] < _USUAL * self.rows:
            return ()
        return (Shortening.SEEN,)

    def cut_rows(self) -> int:
        return sum(self._cuts[cut] for cut in self.cuts())

    def _is_limit(self) -> bool:
        """Whether the rows at the greatest length were cut to it, by the look of all the rows."""
        full, shortest = self._lengths[self.limit], min(self._lengths)
        below = max(self._lengths[self.limit - step] for step in range(1, _JUST_BELOW + 1))
        if full < max(_FEWEST_PILED, _PILED * below):
            return False
        # Blocks of a stream of text are all full too, but they begin anywhere.
        usual_first = max(self._first_tokens.values(), default=0)
        begin_alike = max(self._opening, usual_first) >= _USUAL * self.rows
        if self._is_stream_like and not begin_alike:
            return False
        if shortest > _SHORT * self.limit:
            # With no shorter rows to compare, texts of one length that break off show the limit.
            if (
                self.has_one_length
                and not self._is_stream_like
                and self._broken_off >= max(_FEWEST_TEXTS, _USUAL * self.rows)
            ):
                return begin_alike
            # So do answers that stop open at a round length.
            return self._open_answers >= _USUAL * self.rows and not (self.limit % 8 and self.limit % 10)
        # Rows that end as the shorter ones do were cut at their start, or in the first text of a pair.
        return not any(self._full_ends[token] >= _USUAL * full for token, _ in self._short_ends.most_common(1))


def _cut_of(sequences: Sequences, row: TokenRow) -> Shortening:
    if _lost_tokens(sequences, row) or _lost_text(sequences, row):
        return Shortening.SEEN
    vocabulary = sequences.vocabulary
    last = next((token for token in row.ids[::-1].tolist() if token not in vocabulary.special), None)
    ends_a_sentence = last is not None and (vocabulary.text_of(last) or b"").rstrip().endswith(_SENTENCE_ENDS)
    return Shortening.WHOLE if ends_a_sentence and row.ids[-1] in vocabulary.ends else Shortening.POSSIBLE


def _lost_tokens(sequences: Sequences, row: TokenRow) -> bool:
    """Whether the row is the start of a longer one that its sample held. A shift takes one token off any row."""
    special = sequences.vocabulary.special
    text = row.ids[int(row.ids[0] in special) : -1]
    for _, earlier in earlier_rows(sequences, row.number):
        for skipped in (0, 1):
            rest = earlier[skipped + len(text) + 1 :]
            is_more = ((rest != sequences.pad) & (rest >= 0)).sum() > 1
            if is_more and np.array_equal(earlier[skipped : skipped + len(text)], text):
                return not _is_in_another_field(sequences, row, rest[:_LOWEST_LIMIT])
    return False


def _rest_of(sequences: Sequences, row: TokenRow) -> np.ndarray | None:
    """Some of the tokens that followed a row's end in its sample, where they can be told from the row's own."""
    # The last token may be an end token that was put on, and a shift gives the next one to the labels alone.
    end = row.ids[-_LOWEST_LIMIT:-1]
    for _, earlier in earlier_rows(sequences, row.number, with_temporaries=True):
        if (at := _place_of(end, earlier)) is not None:
            rest = earlier[at + len(end) + 2 :][:_LOWEST_LIMIT]
            if len(rest) >= _LOWEST_LIMIT // 2 and _place_of(rest, row.ids) is None:
                return rest.copy()
    return None


def _place_of(tokens: np.ndarray, row: np.ndarray) -> int | None:
    """Where some tokens first stand in a row."""
    if len(row) < len(tokens):
        return None
    places = np.flatnonzero((sliding_window_view(row, len(tokens)) == tokens).all(axis=1))
    return int(places[0]) if places.size else None


def _is_in_another_field(sequences: Sequences, row: TokenRow, tokens: np.ndarray) -> bool:
    """Whether tokens reach the model all the same, as the continuation that is to be predicted does."""
    for path, version in sequences.trace.final.items():
        rows = version.rows if path != sequences.fields.ids and is_whole(version.field) else None
        if rows is not None and len(rows) == len(sequences.ids) and _place_of(tokens, rows[row.number]) is not None:
            return True
    return False


def _lost_text(sequences: Sequences, row: TokenRow) -> bool:
    """Whether one of the sample's texts begins in the row, and is longer than all that follows there."""
    texts = texts_of(sample_of(sequences, row.number))
    pieces = spelt(sequences, row) if texts else None
    if pieces is None:
        return False
    special = sequences.vocabulary.special
    whole = "".join(
        piece for piece, token in zip(pieces, row.ids.tolist(), strict=True) if token not in special
    ).lower()
    letters = [at for at, letter in enumerate(whole) if not letter.isspace()]
    squeezed = "".join(whole.split())
    for text in texts:
        start = "".join(text.start.lower().split())[: max(_LOWEST_LIMIT, len(squeezed) // 2)]
        at = squeezed.find(start) if len(start) >= _LOWEST_LIMIT else -1
        if at >= 0 and text.length > _LONGER * (len(whole) - letters[at]) + _MORE_CHARACTERS:
            return True
    return False
