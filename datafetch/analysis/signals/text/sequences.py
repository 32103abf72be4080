"""The token sequences that the model gets, with which of their tokens are real and which are trained."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.run import Run
from datafetch.records.vocabulary import UNKNOWN, Vocabulary
from datafetch.values.fields.tokens import IGNORED, TokenFields, key_of, side_of
from datafetch.values.walk import Path, name_of

# Labels are copies of the ids, at some offset, if this share of them are equal. Noise and replaced tokens are the rest.
_COPIED = 0.9
# A padding value that no tokenizer vouches for is rarer than this inside the sequences.
_RARE = 0.05
# Labels that all lie below this are tags, and not the tokens of another text.
MOST_TAGS = 200
_MOST_COUNTED = 256


class Task(enum.Enum):
    """How the labels relate to the ids."""

    NONE = enum.auto()  # there are no labels
    CAUSAL = enum.auto()  # they are the ids, perhaps shifted
    DECODER = enum.auto()  # they are a sequence of their own
    OTHER = enum.auto()  # they are the masked tokens, or a tag for each token


class TokenRow(NamedTuple):
    """One sequence without its padding."""

    number: int
    ids: np.ndarray
    trained: np.ndarray
    left: int  # how much padding stood before it


class Sequences:
    """One field of token ids with its labels and masks, as arrays of rows.

    Attributes:
        ids: For a decoder's labels these are the labels, in which the ignore index is the padding.
        real: Where the rows are not padding.
        scored: Where the loss counts a label.
        shift: How far ahead of the ids the labels are, if they are copies of them.
    """

    def __init__(self, trace: SampleTrace, fields: TokenFields, vocabulary: Vocabulary) -> None:
        self.trace, self.fields, self.vocabulary = trace, fields, vocabulary
        ids = self._rows_of(fields.ids)
        assert ids is not None
        self.ids, self.labels = ids.astype(np.int64), self._rows_of(fields.labels)
        self.loss_mask, self.positions = self._rows_of(fields.loss_mask), self._rows_of(fields.positions)
        self.attention = self._attention()
        self.pad = self._pad()
        self.real = self._unpadded() if self.attention is None else self.attention
        self.scored = np.zeros(ids.shape, bool) if self.labels is None else self.labels >= 0
        if self.loss_mask is not None:
            self.scored = (self.loss_mask > 0) & (self.scored if self.labels is not None else True)
        self.shift = self._shift()

    @property
    def name(self) -> str:
        return name_of(self.fields.ids) or "the tokens"

    @property
    def labels_name(self) -> str:
        return name_of(self.target) or "the labels"

    @property
    def target(self) -> Path:
        """The field that says what is trained."""
        return next(path for path in (self.fields.loss_mask, self.fields.labels, self.fields.ids) if path is not None)

    @property
    def task(self) -> Task:
        if self.fields.labels == self.fields.ids:
            return Task.DECODER
        if self.shift is not None:
            return Task.CAUSAL
        return Task.NONE if self.labels is None else Task.OTHER

    @cached_property
    def trained(self) -> np.ndarray:
        """Which of the ids the model learns to predict. Without labels, none."""
        if not self.shift:
            return self.scored
        moved = np.roll(self.scored, self.shift, axis=1)
        moved[:, slice(None, self.shift) if self.shift > 0 else slice(self.shift, None)] = False
        return moved

    @cached_property
    def rows(self) -> list[TokenRow]:
        """The rows that have any real token."""
        width = self.ids.shape[1]
        spans = zip(
            self.real.argmax(axis=1).tolist(), (width - self.real[:, ::-1].argmax(axis=1)).tolist(), strict=True
        )
        filled = self.real.sum(axis=1) > 0
        return [
            TokenRow(at, self.ids[at, start:stop], self.trained[at, start:stop], start)
            for at, (start, stop) in enumerate(spans)
            if filled[at]
        ]

    @cached_property
    def is_packed(self) -> bool:
        """Whether positions or the attention mask say that rows hold several samples."""
        if self.positions is not None and ((self.positions[:, 1:] == 0) & self.real[:, 1:] & self.real[:, :-1]).any():
            return True
        attention = self._rows_of(self.fields.attention)
        return attention is not None and bool(attention.max() > 1)

    @property
    def is_end_hidden(self) -> bool:
        """Whether an end token cannot be told from the padding after it."""
        return self.attention is None and self.pad in self.vocabulary.ends

    def has_labels_of_their_own(self) -> bool:
        """Whether the labels are another text, which only happens to be padded to the width of the ids."""
        if self.task is not Task.OTHER or self.labels is None or self.labels.max() < MOST_TAGS:
            return False
        is_text = self.labels >= 0
        is_one_run = is_text.any(axis=1).all() and (_inside(is_text) == is_text).all()
        if not is_one_run or not (is_text[:, 0] | (self.real[:, -1] & ~self.real[:, 0]).any()).all():
            return False
        return not self.has_mask_token() and is_text.sum(axis=1).max() > 1 and not self.copied_elsewhere().any()

    def copied_elsewhere(self) -> np.ndarray:
        """The rows whose labels are the end of their ids, but do not stand beside those."""
        found = np.zeros(len(self.ids), bool)
        for row in self.rows if self.labels is not None else ():
            assert self.labels is not None
            labels, scored = self.labels[row.number], self.scored[row.number]
            tail = labels[scored]
            is_copy = len(tail) > 2 and np.array_equal(tail, row.ids[-len(tail) :])
            is_beside = np.array_equal(tail, self.ids[row.number, scored])
            found[row.number] = is_copy and not is_beside and (row.left > 0 or not scored[0])
        return found

    def has_mask_token(self) -> bool:
        return self.vocabulary.mask is not None and self.vocabulary.mask in self.ids

    def version(self, path: Path | None = None) -> FieldVersion:
        return self.trace.final[self.fields.ids if path is None else path]

    def _rows_of(self, path: Path | None) -> np.ndarray | None:
        return None if path is None else self.trace.final[path].rows

    def _attention(self) -> np.ndarray | None:
        """Where a mask says that the tokens are real. Torch's padding masks are the other way round."""
        named = self._rows_of(self.fields.attention)
        mask = self._rows_of(self.fields.flags) if named is None else named
        if mask is None:
            return None
        is_on: np.ndarray = mask == 0 if mask.min() < 0 else mask != 0
        for real in (is_on, ~is_on):
            if real.any() and len(np.unique(self.ids[~real])) == 1 and not (_inside(real) & ~real).any():
                return real
        return is_on if named is not None and is_on.any() else None

    def _pad(self) -> int | None:
        if self.attention is not None:
            padding = self.ids[~self.attention]
            return int(padding[0]) if padding.size else self.vocabulary.pad
        if self.fields.labels == self.fields.ids and self.ids.min() == IGNORED:
            return IGNORED
        if self.vocabulary.pad is not None and (self.ids[:, [0, -1]] == self.vocabulary.pad).any():
            return self.vocabulary.pad
        return _edge_value(self.ids, self.vocabulary)

    def _unpadded(self) -> np.ndarray:
        real = _inside(self.ids != self.pad)
        if self.pad in (*self.vocabulary.starts, *self.vocabulary.ends) and not _are_padded_in_front(real):
            real[:, 0] |= real.any(axis=1)
        if self.pad in self.vocabulary.ends:
            real[:, 1:] |= real[:, :-1].copy()  # The first of the padding stands where the end token would.
        return real

    def _shift(self) -> int | None:
        if self.labels is None:
            return None if self.loss_mask is None else 0
        best, shares = None, _COPIED
        for shift in (0, 1, 2, -1):
            counted = np.roll(self.real, -shift, axis=1) & self.real & (self.labels >= 0)
            if shift:
                counted[:, slice(-shift, None) if shift > 0 else slice(None, -shift)] = False
            # Some pipelines ignore a label by setting it to 0, or to the padding.
            counted &= (self.labels != 0) & (self.labels != self.pad)
            equal = (self.labels == np.roll(self.ids, -shift, axis=1))[counted]
            if equal.size and equal.mean() > shares:
                best, shares = shift, equal.mean()
        return None if best == 0 and self.has_mask_token() else best


def count_token(counts: Counter[int], token: int) -> None:
    """Count a token, in memory that does not grow: those that come late and are new only add to the total."""
    counts[token if token in counts or len(counts) < _MOST_COUNTED else -1 - token % _MOST_COUNTED] += 1


def _inside(marked: np.ndarray) -> np.ndarray:
    """The positions from the first to the last marked one of each row."""
    inside: np.ndarray = np.logical_or.accumulate(marked, axis=1)
    inside &= np.logical_or.accumulate(marked[:, ::-1], axis=1)[:, ::-1]
    return inside


def _are_padded_in_front(real: np.ndarray) -> bool:
    """Whether any row begins with two tokens that may be padding. A single one is as likely a start token."""
    return bool(real.argmax(axis=1).max() > 1)


def _edge_value(ids: np.ndarray, vocabulary: Vocabulary) -> int | None:
    """The value that makes runs of different lengths at one end of the rows, and is rare inside them."""
    for column in (-1, 0):
        values, counts = np.unique(ids[:, column], return_counts=True)
        value = int(values[counts.argmax()])
        inside = _inside(ids != value)
        if not column and not _are_padded_in_front(inside):
            continue
        runs = (~inside).sum(axis=1)
        # A packed row may end on any special token, so it takes two of one to look like padding.
        is_usual = value == 0 and value not in vocabulary.starts
        is_likely = is_usual or value in vocabulary.ends or (value in vocabulary.special and runs.max() > 1)
        is_ragged = runs.max() > 2 or (runs.min() < runs.max() and is_likely)
        if is_ragged and inside.any() and (value in vocabulary.special or (ids[inside] == value).mean() < _RARE):
            return value
    return None


def sequences_of(batch: BatchTrace, run: Run) -> Iterator[Sequences]:
    """The sequences of what the model gets, as far as their values were kept."""
    for end in batch.ends if batch.has_values else ():
        for fields in end.token_fields:
            paths = [path for path in fields[:-1] if isinstance(path, tuple)]
            if any(end.final[path].numbers is None for path in paths):
                continue
            vocabularies = run.vocabularies_of(batch.loader)
            both = Sequences(end, fields, vocabulary_for(fields.ids, vocabularies))
            if fields.labels is None or not both.has_labels_of_their_own():
                yield both
                continue
            yield Sequences(end, fields._replace(labels=None, loss_mask=None), both.vocabulary)
            alone = TokenFields(fields.labels, fields.labels, loss_mask=fields.loss_mask, is_named=fields.is_named)
            yield Sequences(end, alone, vocabulary_for(fields.labels, vocabularies))


def vocabulary_for(path: Path, vocabularies: Sequence[Vocabulary]) -> Vocabulary:
    """The vocabulary of a field. Of two, the source's is for the first of a tuple, and the target's for the second."""
    if len(vocabularies) == 1:
        return vocabularies[0]
    side = side_of(key_of(path)) or ("target" if path[-1:] == (1,) else "source")
    fitting = [one for one in vocabularies if one.side == side] or [one for one in vocabularies if one.side is None]
    return fitting[0] if len(fitting) == 1 else UNKNOWN
