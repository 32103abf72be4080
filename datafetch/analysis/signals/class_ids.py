"""A sample's class label, and the class ids in labels and masks as the model gets them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from datafetch.analysis.lineage.tracer import Fields
from datafetch.analysis.lineage.traces import BatchTrace, SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, names_in
from datafetch.analysis.signals.images.detections import may_hold_boxes
from datafetch.values.fields.roles import Kind, Reading, are_ids, has_word

LABELS, BOX_LABELS, MASK_IDS = "labels", "detection labels", "mask ids"


def id_fields(sample: SampleTrace) -> Iterator[tuple[str, FieldVersion, str]]:
    """Each field that may hold class ids, with its sort and its name."""
    reading = sample.reading
    has_boxes = any(
        kind is Kind.BOXES or (len(shape := sample.final[path].shape) == 2 and may_hold_boxes(shape))
        for path, kind in reading.kinds.items()
        if path != reading.model_input
    )
    for path, kind in reading.kinds.items():
        version = sample.final[path]
        if kind not in (Kind.MASK, Kind.LABEL) or version.field.min is None:
            continue
        name = ".".join(names_in(path)) or str(path)
        if kind is Kind.MASK:
            if not has_word(name, ("instance", "inst", "valid", "pad", "padding")):
                yield MASK_IDS, version, name
        elif has_boxes:
            if len(version.shape) <= 1:
                yield BOX_LABELS, version, name
        elif path == reading.class_label and version.field.size == 1 and not version.is_float:
            # Without an array or a text beside it, a tuple of numbers is a user, an item and a rating.
            has_input = any(one.size > 1 or one.text for one in sample.fields)
            if has_input and (label := label_of(sample.final, reading)) and not _is_length(sample, version, label[1]):
                yield LABELS, version, name


def _is_length(sample: SampleTrace, version: FieldVersion, is_doubtful: bool) -> bool:
    # A class that happens to equal the width of a row is still a class. Lengths come beside sequences.
    return is_doubtful and bool(sample.of_kind(Kind.TOKENS, Kind.WAVEFORM)) and (version.field.min or 0) > 8


def class_ids(
    batch: BatchTrace, pairs: list[tuple[SampleTrace, FieldVersion]]
) -> Iterator[tuple[SampleTrace, FieldVersion, list[int]]]:
    """The ids of each sample's field. Where collation or a hook changed them, they are read from the batch's rows."""
    first = pairs[0][1]
    if not batch.delivered or _is_handed_on(batch.delivered, [one for _, one in pairs]):
        for sample, version in pairs:
            if (ids := _ids_of(version)) is not None:
                yield sample, version, ids
        return
    later = batch.delivered.final.get(next(path for path, one in pairs[0][0].final.items() if one is first))
    if later and later.numbers is not None and later.shape[:1] == (len(pairs),) and not later.is_float:
        for (sample, _), row in zip(pairs, later.numbers, strict=True):
            yield sample, later, np.unique(row).tolist()


def _is_handed_on(collated: SampleTrace, versions: list[FieldVersion]) -> bool:
    """Whether the batch holds the samples' fields as they were, in a list or stacked."""
    first = versions[0]
    span = min(one.field.min or 0 for one in versions), max(one.field.max or 0 for one in versions)
    return any(
        field.fingerprint == first.field.fingerprint
        or ((field.min, field.max) == span and ("float" in (field.dtype or field.type)) == first.is_float)
        for field in collated.fields
    )


def _ids_of(version: FieldVersion) -> list[int] | None:
    if version.field.size == 1:
        return None if version.is_float else [int(version.field.min or 0)]
    if version.levels is not None:
        return [int(level) for level in version.levels] if are_ids(version.levels) else None
    return None if version.is_float or version.numbers is None else np.unique(version.numbers).tolist()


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
