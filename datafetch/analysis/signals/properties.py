"""Exact properties of samples, such as being centred or holding a token, and those that set two splits apart."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from datafetch.analysis.checks.evidence import NO_STEP
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.text.sequences import Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import sample_of, step_of_ids
from datafetch.values.fields.roles import Kind
from datafetch.values.summary import Field
from datafetch.values.walk import name_of

# So many samples of each split are looked at, and it takes at least so many to speak of all and none.
_MOST_SAMPLES, _FEWEST_SAMPLES = 256, 8
# Float32 keeps a property this exactly, in an array of at least so many different numbers.
_EXACT, _FEWEST_NUMBERS = 2e-5, 8
# Rows that begin with the same 4 tokens follow a template.
_OPENING = 4


class Property(NamedTuple):
    field: str
    text: str  # what follows the field's name in a sentence
    sort: str = "number"  # or "token", "end" or "opening"


class Properties:
    """Counts how many of a loader's first samples have each property."""

    def __init__(self) -> None:
        self.samples: Counter[str] = Counter()  # by field
        self.counts: Counter[Property] = Counter()
        self.ever: set[Property] = set()  # those that a sample had at any step
        self.made_by: dict[Property, Maker] = {}
        self.examples: dict[str, tuple[SampleTrace, Maker]] = {}  # by field, a sample and the step that finished it
        self.trained: set[str] = set()  # the fields of tokens that have labels
        self.has_unseen_draws = False  # whether code whose statements were not recorded draws random numbers

    def add_numbers(self, sample: SampleTrace) -> None:
        for path, final in sample.final.items():
            name = name_of(path)
            if not final.is_float or final.field.size < _FEWEST_NUMBERS or self.samples[name] >= _MOST_SAMPLES:
                continue
            if sample.reading.kinds[path] in (Kind.METADATA, Kind.DETAIL, Kind.MASK, Kind.ATTENTION):
                continue
            self.samples[name] += 1
            self.examples.setdefault(name, (sample, final.step))
            self.counts.update(Property(name, text) for text in _exact_properties(final.field))
            for version in _ancestors(final):
                for text in _exact_properties(version.field):
                    self.ever.add(Property(name, text))
                    self.made_by[Property(name, text)] = version.step
        self.has_unseen_draws |= not sample.statements and any(one.draws and not one.op for one in sample.entries)

    def add_tokens(self, sequences: Sequences) -> None:
        name = sequences.name
        if sequences.task in (Task.CAUSAL, Task.DECODER) and sequences.scored.any():
            self.trained.add(name)
        for row in sequences.rows[: _MOST_SAMPLES - self.samples[name]] if sequences.vocabulary.name else ():
            self.samples[name] += 1
            found = {Property(name, *one) for one in _token_properties(sequences, row)}
            self.counts.update(found)
            self.ever |= found
            if name not in self.examples:
                self.examples[name] = sample_of(sequences, row.number), step_of_ids(sequences, row)
                self.made_by |= dict.fromkeys(found, self.examples[name][1])

    def of_all(self) -> list[Property]:
        return [one for one, count in self.counts.items() if count == self.samples[one.field] >= _FEWEST_SAMPLES]


def one_sided(ours: Properties, theirs: Properties) -> Iterator[Property]:
    """What all of our samples have, and none of theirs had at any step. So an augmentation has not undone it."""
    for one in ours.of_all():
        is_compared = theirs.samples[one.field] >= _FEWEST_SAMPLES and not theirs.has_unseen_draws
        # Prompts for generation have no answer, and so no end.
        is_expected = one.sort == "end" and (one.field in ours.trained) != (one.field in theirs.trained)
        if is_compared and one not in theirs.ever and not is_expected:
            yield one


def unshared_line(train: Properties, other: Properties, about: Property) -> Maker:
    """The op or line that gives one split the property, or the last line of either that the other does not run."""
    pairs = [(train, other), (other, train)]
    for ours, theirs in pairs:
        step, (their_sample, _) = ours.made_by.get(about), theirs.examples[about.field]
        if step and step.op and not step.is_statement:
            return step
        if step and step.line and not _is_run_in(their_sample, step):
            return step
    for ours, theirs in pairs:
        (sample, last), wanted = ours.examples[about.field], set[str]()
        for entry in reversed(sample.statements):
            syntax, step = syntax_of(entry.line), Maker.of(entry)
            if entry.line == last.line or syntax.binds & wanted:
                if not _is_run_in(theirs.examples[about.field][0], step) and syntax.reads - {"self", "index", "idx"}:
                    return step
                wanted |= syntax.reads
    return NO_STEP


def _is_run_in(sample: SampleTrace, step: Maker) -> bool:
    return any(one.line and step.line and one.line.text == step.line.text for one in sample.statements)


def _ancestors(final: FieldVersion) -> Iterator[FieldVersion]:
    """A version and all that it was made of, latest first. A mix of two samples has two."""
    waiting, seen = [final], {final}
    for version in waiting:
        yield version
        earlier = {one: None for one in (version.parent, *version.inputs) if one and one not in seen}
        waiting += [one for one in earlier if one.field.size >= _FEWEST_NUMBERS]
        seen.update(earlier)


def _exact_properties(field: Field) -> Iterator[str]:
    if not field.std or field.min is None or field.max is None or field.mean is None:
        return
    if field.distinct is not None and field.distinct < _FEWEST_NUMBERS:
        return
    size, spread = field.size, field.std
    tests = {
        "is centred on 0": abs(field.mean) / spread,
        "has a spread of exactly 1": min(abs(spread * math.sqrt(size / one) - 1) for one in (size, size - 1)),
        "has a length of exactly 1": abs(math.sqrt(size) * math.hypot(spread, field.mean) - 1),
        "sums to exactly 1": abs(size * field.mean - 1),
        # Bytes that are divided by 255 reach 1 by nature.
        "peaks at exactly 1": abs(max(-field.min, field.max) - 1) + (len(field.shape or ()) > 2),
    }
    yield from (text for text, miss in tests.items() if miss < _EXACT)


def _token_properties(sequences: Sequences, row: TokenRow) -> Iterator[tuple[str, str]]:
    vocabulary, ids = sequences.vocabulary, row.ids.tolist()
    for token in set(ids).intersection(vocabulary.special) - {vocabulary.mask, sequences.pad}:
        yield f"holds the token {vocabulary.name_of(token)}", "end" if token in vocabulary.ends else "token"
    words = [vocabulary.text_of(token) for token in ids if token not in vocabulary.special][:_OPENING]
    if len(words) == _OPENING and None not in words:
        yield f"begins with {b''.join(filter(None, words)).decode(errors='replace').strip()!r}", "opening"
