"""Find rows of tokens that do not line up with their tags, their positions or their images."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from datafetch.analysis.lineage.versions import Maker
from datafetch.analysis.signals.invariants import since_its_size
from datafetch.analysis.signals.text.sequences import MOST_TAGS, Sequences, Task, TokenRow
from datafetch.analysis.signals.text.token_history import sample_of, step_of_ids, step_of_labels
from datafetch.records.model import ModelFacts
from datafetch.records.verdicts import SAMPLES
from datafetch.records.vocabulary import special_name
from datafetch.values.fields.tokens import key_of

_PLACEHOLDER = re.compile(r"(image|img|video|audio|vision)(_?(pad|token|soft_token|context|patch))?")
# The rows of an image or a sound are a run of at least so many placeholders.
_SHORTEST_RUN = 4
_PLAIN_FIELDS = {"input_ids", "labels", "attention_mask", "token_type_ids", "position_ids"}

# A row, the step to blame, the share of the samples that must show it, and what the step does.
Misalignment = tuple[int, Maker, float, str]


def placeholders_in(sequences: Sequences, model: ModelFacts | None) -> list[int]:
    """The tokens that stand in runs for the rows of an image or a sound, which the model puts in their place."""
    ids, vocabulary = sequences.ids, sequences.vocabulary
    repeats = ids[:, _SHORTEST_RUN - 1 :][np.logical_and.reduce(_equal_to_earlier(ids))]
    names = {
        token: (vocabulary.text_of(token) or b"").decode(errors="replace") for token in np.unique(repeats).tolist()
    }
    return [
        token
        for token, name in names.items()
        if (model and token in model.placeholder_ids) or _PLACEHOLDER.fullmatch(special_name(name.strip()) or "")
    ]


def _equal_to_earlier(ids: np.ndarray) -> list[np.ndarray]:
    last = ids[:, _SHORTEST_RUN - 1 :]
    return [last == ids[:, back : back + last.shape[1]] for back in range(_SHORTEST_RUN - 1)]


def misalignments(sequences: Sequences, model: ModelFacts | None) -> Iterator[Misalignment]:
    yield from _cut_images(sequences, model)
    # Any further field may say which token each tag is for, or where each sample begins.
    if all(key_of(path) in _PLAIN_FIELDS for path, one in sequences.trace.final.items() if len(one.shape) > 1):
        yield from _tags_of_words(sequences)
        yield from _running_positions(sequences)


def _cut_images(sequences: Sequences, model: ModelFacts | None) -> Iterator[Misalignment]:
    placeholders = placeholders_in(sequences, model) if sequences.task is not Task.DECODER else []
    rows = sequences.rows if placeholders else []
    # A row may end with its image, but then it has as many placeholders as the others.
    others = [np.isin(one.ids, placeholders).sum() for one in rows if one.ids[-1] not in placeholders]
    for row in rows:
        is_short = bool(others) and np.isin(row.ids, placeholders).sum() % max(1, min(others)) > 0
        if row.ids[-1] in placeholders and len(row.ids) == sequences.ids.shape[1] and is_short:
            text = (
                f"cuts {sequences.name} inside the placeholders of an image or a sound, in {SAMPLES}. Their number "
                "no longer fits its features. Cut only the text, or leave long samples out."
            )
            yield row.number, step_of_ids(sequences, row), 0, text


def _tags_of_words(sequences: Sequences) -> Iterator[Misalignment]:
    labels, vocabulary = sequences.labels, sequences.vocabulary
    if sequences.task is not Task.OTHER or labels is None or labels.max() >= MOST_TAGS or sequences.has_mask_token():
        return
    rows = [row for row in sequences.rows if row.trained.sum() > 1]
    if (vocabulary.size or 0) > MOST_TAGS and all(_is_one_run(row) for row in rows):
        text = (
            f"gives {sequences.labels_name} fewer tags than {sequences.name} has tokens, with no gap between them, in "
            f"{SAMPLES}. Tags for words drift away from their pieces. Align them by word_ids()."
        )
        for row in rows:
            rest = row.ids[np.flatnonzero(row.trained)[-1] + 1 :].tolist()
            # The pieces of the last word may be ignored, and so may a second text.
            starts = [one for one in rest if one not in vocabulary.special and _starts_a_word(sequences, one)]
            if starts and rest[0] not in vocabulary.special:
                sample = sample_of(sequences, row.number)
                own = sample.final.get(sequences.target) if sample.sample is not None else None
                yield row.number, since_its_size(own).step if own else step_of_labels(sequences, row.number), 0.5, text


def _is_one_run(row: TokenRow) -> bool:
    trained = np.flatnonzero(row.trained)
    return bool(trained[0] <= 1 and trained[-1] - trained[0] + 1 == len(trained))


def _starts_a_word(sequences: Sequences, token: int) -> bool:
    return (sequences.vocabulary.text_of(token) or b"").startswith(b" ")


def _running_positions(sequences: Sequences) -> Iterator[Misalignment]:
    trace, path = sequences.trace, sequences.fields.positions
    is_joined = trace.sample is None and len(trace.batch.finished) > len(sequences.ids) == 1
    if path is not None and is_joined and not sequences.is_packed:
        text = (
            f"numbers the positions of a packed row straight through, in {SAMPLES}. Each sample then attends to "
            "those before it. Restart the positions at each sample."
        )
        yield 0, sequences.version(path).step, 0.5, text
