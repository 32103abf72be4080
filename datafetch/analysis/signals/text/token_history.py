"""Where a row of tokens came from: its sample, the step that made it, and its earlier and longer forms."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, Maker
from datafetch.analysis.signals.text.sequences import Sequences, TokenRow
from datafetch.values.fields.tokens import is_whole
from datafetch.values.walk import Path

# A shorter string is a name or a class, and may turn up in any text by chance.
_SHORTEST_TEXT = 8


class Text(NamedTuple):
    """A string that a sample had at some step."""

    start: str  # as much as its summary holds
    length: int


def sample_of(sequences: Sequences, row: int) -> SampleTrace:
    """The sample that a row was made from, or the whole batch if that cannot be told."""
    trace = sequences.trace
    samples = [sample for sample in trace.samples if sample.output]
    if not samples or sequences.is_packed or len(sequences.ids) % len(samples):
        return trace
    # A collator may sort its samples by length.
    real = sequences.ids[row][sequences.real[row]]
    guess = samples[
        row // (len(sequences.ids) // len(samples)) if len(sequences.version().shape) > 2 else row % len(samples)
    ]
    for sample in (guess, *samples) if _token_rows(guess.final.values()) else ():
        if any(np.array_equal(real, one.numbers) for one in _token_rows(sample.final.values())):  # type: ignore[arg-type]
            return sample
    return guess


def _token_rows(versions: Iterable[FieldVersion]) -> list[FieldVersion]:
    is_row = (one for one in versions if is_whole(one.field) and one.shape and one.field.size == one.shape[-1] > 1)
    return [one for one in is_row if one.numbers is not None]


def earlier_rows(
    sequences: Sequences, row: int, *, with_temporaries: bool = False
) -> Iterator[tuple[FieldVersion, np.ndarray]]:
    """Each row of whole numbers that the row's sample held at some step."""
    sample = sample_of(sequences, row)
    if sample.sample is None:
        return
    for version in _token_rows(sample.versions if with_temporaries else sample.made):
        assert version.numbers is not None
        yield version, version.numbers.reshape(-1)


def texts_of(sample: SampleTrace) -> list[Text]:
    """The strings that a sample held at some step."""
    summaries = (entry.summary for entry in (*sample.statements, *sample.entries) if entry.summary)
    given = (entry.given for entry in sample.entries if entry.given)
    fields = (field for summary in (*summaries, *given) for field in summary.fields if field.type == "str")
    found = (
        Text(field.text if len(field.text) == field.shape[0] else field.text.removesuffix("..."), field.shape[0])
        for field in fields
        if field.text and field.shape and field.shape[0] >= _SHORTEST_TEXT
    )
    return list(dict.fromkeys(found)) if sample.sample is not None else []


def spelt(sequences: Sequences, row: TokenRow) -> list[str] | None:
    """The text of each of a row's tokens, if all are known. A character of several tokens goes with its last."""
    texts = list(map(sequences.vocabulary.text_of, row.ids.tolist()))
    if None in texts:
        return None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(text or b"") for text in texts]


def first_step(sequences: Sequences, path: Path, row: int, holds: Callable[[np.ndarray], bool]) -> Maker:
    """The step since which a test has held for one row of a field."""
    version: FieldVersion | None = sequences.version(path)
    step, sample = sequences.version(path).step, sample_of(sequences, row)
    while version is not None:
        if version.members:
            own = set(sample.made)
            version = next((one for one in version.members if one in own), None)
            continue
        rows = version.rows
        if rows is None or not holds(rows[row if len(rows) == len(sequences.ids) else 0]):
            break
        step, version = version.step, version.parent
    return step


def step_of_labels(sequences: Sequences, row: int) -> Maker:
    """The last step that changed which labels of a row count, or what they are."""
    rows = sequences.version(sequences.target).rows
    assert rows is not None
    lowest = 0 if sequences.fields.loss_mask is None else 1
    counted = rows[row][rows[row] >= lowest]
    return first_step(sequences, sequences.target, row, lambda one: np.array_equal(one[one >= lowest], counted))


def step_of_ids(sequences: Sequences, row: TokenRow) -> Maker:
    """The last step that changed a row's tokens, other than by padding them."""

    def unpadded(ids: np.ndarray) -> np.ndarray:
        kept: np.ndarray = ids[(ids >= 0) & (ids != sequences.pad)]
        return kept

    final = unpadded(row.ids)
    return first_step(sequences, sequences.fields.ids, row.number, lambda one: np.array_equal(unpadded(one), final))
