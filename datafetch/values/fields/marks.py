"""Marks by which a row that a dataset stores is recognised in the sample that was made from it."""

from __future__ import annotations

import os
from collections.abc import Iterable

from datafetch.values.statistics import text_fingerprint
from datafetch.values.summary import Field


def marks_of(fields: Iterable[Field], files: Iterable[str] = (), *, numbers: bool = False) -> set[int]:
    """A hash for each text, file and array, which survives a change of folder, dtype, layout or scale.

    With `numbers`, single numbers are marked too.
    """
    marks = [_stem(file) for file in files]
    for field in fields:
        if field.text is not None:
            marks.append(_stem(field.text) if " " not in field.text else field.text)
        elif field.size > 1 and field.std and field.min is not None and field.mean is not None:
            marks.append(f"{field.size} {(field.mean - field.min) / field.std:.4g}")
        elif numbers and field.size == 1 and field.min is not None:
            marks.append(f"{field.min:.6g}")
    return {text_fingerprint(mark) >> 32 for mark in marks}


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]
