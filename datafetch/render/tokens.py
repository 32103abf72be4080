"""What the model is trained on: a few rows of tokens as text, and the lengths and shares of all that were kept."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np
from rich.cells import chop_cells
from rich.text import Text

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, batches_of
from datafetch.analysis.signals.text.lengths import LengthProfile
from datafetch.analysis.signals.text.sequences import Sequences, Task, sequences_of
from datafetch.analysis.signals.text.token_history import sample_of
from datafetch.records.selection import Selection
from datafetch.records.vocabulary import Vocabulary
from datafetch.render import words
from datafetch.render.flags import spelt
from datafetch.render.table.content import Sheet
from datafetch.render.table.field_lines import FieldLine
from datafetch.values.fields.roles import has_word
from datafetch.values.walk import name_of

_ROWS_SHOWN, _MOST_FIELDS, _MOST_COUNTED = 3, 4, 512
# A run of more tokens than this, or a row of more runs, is folded in the middle.
_LONGEST_RUN, _MOST_RUNS = 64, 10
_STYLES = {"trained": "green", "ignored": "yellow", "padding": "dim", "input": ""}
_LABEL_WIDTH = 11
_TOKEN_WORDS = {"id", "token", "label"}


class Span(NamedTuple):
    """A run of tokens of one kind: "trained", "ignored", "padding", or "input" where there are no labels."""

    kind: str
    text: str


class Passage(NamedTuple):
    """One row of tokens."""

    title: str
    spans: list[Span]


class TokenView(NamedTuple):
    """All that is shown of one loader's tokens."""

    passages: list[Passage]
    shares: dict[str, str]  # by the name of a field
    fields: frozenset[str]  # those for which a mean and a spread say nothing
    hint: str


class _Counts:
    def __init__(self) -> None:
        self.profile, self.lengths = LengthProfile(), list[int]()
        self.positions = self.trained = 0
        self.has_labels = False

    def add(self, sequences: Sequences) -> None:
        self.profile.add(sequences)
        self.lengths += [len(row.ids) for row in sequences.rows]
        self.positions += sequences.ids.size
        self.trained += int(sequences.scored.sum())
        self.has_labels |= sequences.task is not Task.NONE

    def text(self) -> str:
        lengths, rows = self.lengths or [0], max(1, len(self.lengths))
        parts = [f"{words.span(min(lengths), max(lengths))} tokens"]
        parts += [f"{self.trained / self.positions:.0%} trained"] if self.has_labels else []
        parts += [f"{1 - sum(lengths) / self.positions:.0%} padded"]
        cut = self.profile.cut_rows() if self.lengths else 0
        return ", ".join([*parts, f"{cut / rows:.0%} of {words.count(len(self.lengths), 'row')} cut"])


def token_view(selection: Selection, loader: LoaderKey, roles: Mapping[str, str], *, full: bool = False) -> TokenView:
    """Read the first batches of a loader whose values were kept. With `full`, all rows are shown whole."""
    counts: dict[str, _Counts] = {}
    passages: list[tuple[int, Passage]] = []
    fields, is_spelt, seen = set(), True, 0
    for parts in batches_of(selection.records):
        if parts[0][0].origin[:2] != loader or not any(log.values for log, _ in parts):
            continue
        batch = BatchTrace(parts, roles)
        found = [one for one in sequences_of(batch, selection.store.run) if one.fields.is_named or one.vocabulary.name]
        for one in (one for one in found if full or one.name in counts or len(counts) < _MOST_FIELDS):
            known = counts.setdefault(one.name, _Counts())
            shown = enumerate(
                one.rows[: None if full else max(0, _ROWS_SHOWN - len(known.lengths))], len(known.lengths)
            )
            passages += [(at, _passage(one, row.number, full)) for at, row in shown]
            known.add(one)
            fields |= {name_of(path) for path in one.fields[:-1] if isinstance(path, tuple)}
            is_spelt &= bool(one.vocabulary.name)
        batch.release()
        seen += len(batch.samples) or 1
        if not (counts and full) and (not found or seen >= _MOST_COUNTED):
            break
    hint = "" if is_spelt else spelt("No tokenizer was found. Pass tokenizer= to read the ids as text.")
    in_order = [passage for _, passage in sorted(passages, key=lambda pair: pair[0])]
    return TokenView(in_order, {name: one.text() for name, one in counts.items()}, frozenset(fields), hint)


def _passage(sequences: Sequences, row: int, full: bool) -> Passage:
    ids, trained, real = sequences.ids[row], sequences.trained[row], sequences.real[row]
    plain = "input" if sequences.task is Task.NONE else "ignored"
    kinds = np.where(trained, "trained", np.where(real, plain, "padding")).tolist()
    if sequences.task is Task.OTHER and sequences.labels is not None:
        spans = list(_labelled_spans(sequences, row, full))
    else:
        runs = groupby(zip(kinds, ids.tolist(), strict=True), lambda pair: pair[0])
        spans = [Span(kind, run_text([one for _, one in run], sequences.vocabulary, full)) for kind, run in runs]
    if len(spans) > _MOST_RUNS and not full:
        half = _MOST_RUNS // 2
        spans[half:-half] = [Span("", f"… {len(spans) - 2 * half:,} more runs …")]
    index = sample_of(sequences, row).index
    title = f"{sequences.name} of {f'row {row}' if index is None else f'#{index}'}, {int(real.sum()):,} tokens"
    return Passage(words.safe(title), spans)


def _labelled_spans(sequences: Sequences, row: int, full: bool) -> Iterator[Span]:
    """A row whose labels are tags or masked tokens: its text, and then each trained token with its label."""
    assert sequences.labels is not None
    vocabulary, ids, real = sequences.vocabulary, sequences.ids[row], sequences.real[row]
    yield Span("input", run_text(ids[real].tolist(), vocabulary, full))
    pairs = []
    for at in np.flatnonzero(sequences.scored[row]).tolist():
        label = int(sequences.labels[row, at])
        target = run_text([label], vocabulary).strip() if sequences.has_mask_token() else label
        pairs.append(f"{run_text([int(ids[at])], vocabulary).strip()}={target}")
    if len(pairs) > _LONGEST_RUN // 2 and not full:
        kept = _LONGEST_RUN // 4
        pairs[kept:-kept] = [f"… {len(pairs) - 2 * kept:,} more …"]
    yield Span("trained", " ".join(pairs) or "nothing")
    if not real.all():
        yield Span("padding", run_text(ids[~real].tolist(), vocabulary, full))


def run_text(ids: list[int], vocabulary: Vocabulary, full: bool = False) -> str:
    """Tokens as text, to their end. One that repeats is counted, and an id with no text stays a number."""
    items = []
    for token, run in groupby(ids):
        text, count = vocabulary.text_of(token), len(list(run))
        text = text or (f"<id {token}>" if vocabulary.name and token >= 0 else f" {token}").encode()
        items += [(text + f" ×{count} ".encode(), count)] if count > 3 else [(text, 1)] * count
    if len(items) > _LONGEST_RUN and not full:
        kept = _LONGEST_RUN * 3 // 8
        items[kept:-kept] = [(f" … {sum(count for _, count in items[kept:-kept]):,} tokens … ".encode(), 0)]
    joined = words.safe(b"".join(text for text, _ in items).decode(errors="backslashreplace"))
    return joined.strip(" ") or f"({words.count(len(ids), 'space')})"


def with_shares(sheet: Sheet, view: TokenView) -> Sheet:
    """The sheet with lengths and shares in the place of the mean and spread of token ids."""
    stages = [at for at, step in enumerate(sheet.steps) if step.is_stage and step.lines]

    def changed(line: FieldLine, is_last: bool) -> FieldLine:
        is_whole = "int" in line.cells["dtype"] and line.cells["shape"] not in ("", "scalar")
        if not (line.name in view.fields or has_word(line.name, _TOKEN_WORDS)) or not is_whole:
            return line
        notes = [view.shares[line.name]] if is_last and line.name in view.shares else []
        return line._replace(cells=line.cells | {"mean": "", "std": ""}, notes=[*line.notes, *notes])

    steps = [
        step._replace(lines=[changed(line, at == stages[-1]) for line in step.lines])
        for at, step in enumerate(sheet.steps if view.shares and stages else ())
    ]
    return sheet._replace(steps=steps or sheet.steps)


def passage_lines(view: TokenView, width: int) -> Iterator[Text]:
    """The passages for a terminal. Each run has its own lines and is named, so that it reads without colour."""
    if view.passages:
        yield from (Text("What the model gets", "bold"), *([Text(view.hint, "dim")] if view.hint else []))
    for passage in view.passages:
        yield Text(passage.title, "cyan")
        for span in passage.spans:
            for at, line in enumerate(_wrapped(span.text, max(8, width - _LABEL_WIDTH))):
                label = f"  {'' if at else span.kind}".ljust(_LABEL_WIDTH)
                yield Text.assemble((label, "dim"), (line, _STYLES.get(span.kind, "dim")))
    if view.passages:
        yield Text()


def _wrapped(text: str, width: int) -> Iterator[str]:
    for line in textwrap.wrap(text, width, break_on_hyphens=False):
        yield from chop_cells(line, width)  # wide characters take two cells
