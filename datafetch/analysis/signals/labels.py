"""The class label of a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

from datafetch.analysis.lineage.tracer import Fields
from datafetch.values.fields.roles import Reading


class Label(NamedTuple):
    value: Any  # a number, a name, or the fingerprint of a one-hot row in a tuple
    is_doubtful: bool = False  # it may as well be a length, or a quantity to regress


def label_of(fields: Fields, reading: Reading) -> Label | None:
    if reading.class_label is None:
        return None
    field = fields[reading.class_label].field
    if field.type == "str":
        return Label(field.text)
    if field.size > 1:
        return Label((field.fingerprint,))
    if field.min is None:
        return None
    # Beside a sequence, an unnamed number that equals its length is that length.
    is_length = reading.class_label in reading.guessed and any(
        field.min in version.shape for version in fields.values() if len(version.shape) < 3
    )
    return Label(field.min, is_length or not float(field.min).is_integer())
