"""Line plots, histograms, small tables and token strips, as data for the template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datafetch.analysis.signals.text.sequences import MOST_TAGS, vocabulary_for
from datafetch.records.vocabulary import UNKNOWN, Vocabulary
from datafetch.render import words
from datafetch.render.report.parts import Drawable
from datafetch.values.fields.roles import Kind
from datafetch.values.fields.tokens import IGNORED

_WIDTH, _HEIGHT, _BINS = 128, 48, 24
_MOST_TOKENS, _MOST_ROWS, _MOST_COLUMNS = 48, 8, 12


class Plot(NamedTuple):
    """SVG path data in a box of 128 × 48."""

    line: str
    marks: str
    caption: str


class Token(NamedTuple):
    text: str
    kind: str  # "token", "pad", "ignored" or "more"


def line_plots(numbers: np.ndarray) -> list[Plot]:
    rows = np.atleast_2d(numbers)
    return [_line_plot(row.astype(np.float64)) for row in (rows.T if len(rows) > rows.shape[1] else rows)[:4]]


def _line_plot(row: np.ndarray) -> Plot:
    finite = row[np.isfinite(row)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    # Each column's lowest and highest value: plain subsampling would alias a tone into another.
    columns, points, marks = np.array_split(row, min(_WIDTH, len(row))), [], []
    for at, column in enumerate(columns):
        x, good = round(at * _WIDTH / max(1, len(columns) - 1), 1), column[np.isfinite(column)]
        if good.size < column.size:
            marks.append(f"M{x:g} 0V{_HEIGHT}")
        for y in dict.fromkeys((good.min(), good.max())) if good.size else ():
            share = (y / 2 - low / 2) / (high / 2 - low / 2) if high > low else 0.5
            points.append(f"{x:g} {round(_HEIGHT - 1 - share * (_HEIGHT - 2))}")
    return Plot("M" + "L".join(points) if points else "", "".join(marks), "NaN and inf in magenta" if marks else "")


def histogram(numbers: np.ndarray) -> Plot | None:
    flat = numbers.reshape(-1)
    flat = flat[:: max(1, flat.size // 100_000) | 1].astype(np.float64)
    flat = flat[np.isfinite(flat)]
    if flat.size < 2:
        return None
    low, high = float(flat.min()), float(flat.max())
    shares = (flat / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    counts = np.bincount(np.minimum((shares * _BINS).astype(int), _BINS - 1), minlength=_BINS)
    tops = _HEIGHT - np.ceil(counts / counts.max() * _HEIGHT).astype(int)
    steps = "".join(f"V{top}H{(at + 1) * _WIDTH / _BINS:.0f}" for at, top in enumerate(tops))
    return Plot(f"M0 {_HEIGHT}{steps}V{_HEIGHT}Z", "", words.span(low, high))


def small_table(numbers: np.ndarray, columns: int = 4) -> list[list[str]]:
    if numbers.ndim < 2:
        cells = [words.number(float(one)) for one in numbers.reshape(-1)[:32]]
        return [cells[at : at + columns] for at in range(0, len(cells), columns)]
    rows = numbers.reshape(len(numbers), -1)
    more = ["…"] if rows.shape[1] > _MOST_COLUMNS else []
    shown = [[*(words.number(float(one)) for one in row[:_MOST_COLUMNS]), *more] for row in rows[:_MOST_ROWS]]
    return shown + ([[f"… {len(rows) - _MOST_ROWS:,} more"]] if len(rows) > _MOST_ROWS else [])


def token_rows(part: Drawable, siblings: list[Drawable], vocabularies: Sequence[Vocabulary]) -> list[list[Token]]:
    vocabulary = vocabulary_for(part.path, vocabularies)
    ids = np.atleast_2d(part.numbers)
    attention = next(
        (one.numbers for one in siblings if one.kind is Kind.ATTENTION and one.numbers.shape == part.numbers.shape),
        None,
    )
    # Small labels are classes or tags, and a row of zeros and ones is a mask, whatever it is called.
    is_tags = part.kind is Kind.LABEL and ids.max(initial=0) < min(MOST_TAGS, (vocabulary.size or MOST_TAGS * 4) // 4)
    is_flag = part.kind in (Kind.ATTENTION, Kind.POSITIONS) or is_tags or ids.max(initial=0) <= 1
    if attention is not None:
        padding = np.atleast_2d(attention == 0 if attention.min() >= 0 else attention < 0)
    else:
        pad = vocabulary.pad or 0
        padding = np.logical_and.accumulate((ids == pad)[:, ::-1], axis=1)[:, ::-1]
    rows = [
        _tokens(row, pads, UNKNOWN if is_flag else vocabulary)
        for row, pads in zip(ids[:_MOST_ROWS], padding, strict=False)
    ]
    return rows + ([[Token(f"… {len(ids) - _MOST_ROWS:,} more rows", "more")]] if len(ids) > _MOST_ROWS else [])


def _tokens(ids: np.ndarray, padding: np.ndarray, vocabulary: Vocabulary) -> list[Token]:
    """One row as tokens. Runs of padding and of ignored labels become a count, so that a long row shows its end."""
    kinds = np.where(ids == IGNORED, "ignored", np.where(padding, "pad", "token"))
    starts = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1)]
    tokens: list[Token] = []
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        if kinds[start] == "token":
            tokens += [Token(str(int(one)), "token") for one in ids[start:end].tolist()]
        else:
            tokens.append(Token(f"{kinds[start]} ×{end - start}", str(kinds[start])))
    if len(tokens) > _MOST_TOKENS:
        half = _MOST_TOKENS // 2
        tokens[half:-half] = [Token(f"… {len(tokens) - 2 * half:,} more …", "more")]
    return [one._replace(text=_spelt(int(one.text), vocabulary)) if one.kind == "token" else one for one in tokens]


def _spelt(token: int, vocabulary: Vocabulary) -> str:
    """An id outside the vocabulary stays a number, which is just what one would want to see."""
    text = (vocabulary.text_of(token) or b"").decode(errors="backslashreplace")
    return words.safe(text.removeprefix(" ") or text or token)
