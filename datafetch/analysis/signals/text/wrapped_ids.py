"""Find token ids that overflowed when they were stored, before any step that is recorded."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.text.sequences import vocabulary_for
from datafetch.records.run import Run
from datafetch.values.fields.tokens import is_whole
from datafetch.values.walk import Path

# Ignore indices and the placeholders for images lie above this.
_LOWEST_MARKER = -1000
# Text uses its low ids most, so few are negative after a wrap, and those lie far below 0. Sound is even about 0.
_MOST_NEGATIVE, _FAR_BELOW = 0.25, -10_000
# A tokenizer's last ids are special tokens, which the stored text need not have.
_SPARE_IDS = 1.05


def wrapped_ids(batch: BatchTrace, run: Run) -> Iterator[tuple[SampleTrace, FieldVersion, str]]:
    """Each sample with such ids, with their earliest version and the dtype that was too narrow."""
    are_negated = cache(partial(_are_negated, batch))
    for sample in batch.samples:
        for fields in sample.token_fields[:1]:
            ids, size = sample.final[fields.ids], vocabulary_for(fields.ids, run.vocabularies_of(batch.loader)).size
            history = [one for one in ids.history() if is_whole(one.field)]
            low, high = ids.field.min or 0, ids.field.max or 0
            if -(2**15) <= low < _LOWEST_MARKER and high < 2**15 and (fields.is_named or _is_like_text(ids)):
                if are_negated(fields.ids):
                    continue
                yield sample, next(one for one in history if (one.field.min or 0) < _LOWEST_MARKER), "int16"
            elif size and size > _SPARE_IDS * 2**16 and high < 2**16:
                stored = [
                    one for one in sample.made if one.field.dtype == "uint16" and one.field.size >= ids.field.size
                ]
                yield from ((sample, one, "uint16") for one in stored[:1] if one.field.size == max(one.shape))


def _are_negated(batch: BatchTrace, path: Path) -> bool:
    """Whether the sign is a mark that `abs` undoes. Negated ids begin at 0, and those that wrapped at -32768."""
    rows = [
        one.numbers.ravel() for sample in batch.samples if (one := sample.final.get(path)) and one.numbers is not None
    ]
    different = np.unique(np.concatenate([[], *rows]))
    # One negative number may be the padding.
    negative = different[different < 0][:-1]
    return bool(negative.size and np.median(negative) > _FAR_BELOW)


def _is_like_text(ids: FieldVersion) -> bool:
    numbers = ids.numbers
    if numbers is None:
        return False
    negative = numbers[numbers < 0]
    return len(negative) < _MOST_NEGATIVE * numbers.size and bool(np.all(negative < _FAR_BELOW))
