"""Find a sample's boxes, and the size of the image that they belong to."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion, names_in
from datafetch.analysis.signals.images.boxes import Size, box_rows
from datafetch.analysis.signals.images.relations import channel_axis
from datafetch.values.fields.roles import Kind, has_word
from datafetch.values.walk import name_of

# More rows than this are anchors, each with its encoded offsets.
_MOST_BOXES = 1500
# Under these words, four numbers are no place in the image.
_NOT_PLACES = ("delta", "offset", "anchor", "prior", "weight", "reg", "loc", "encoded", "3", "orig", "original", "crop")


class Boxes(NamedTuple):
    """One field of boxes. A list of annotations, each with its own box, counts as one."""

    name: str
    version: FieldVersion
    rows: np.ndarray
    is_named: bool  # otherwise only its shape speaks for it


def may_hold_boxes(shape: tuple[int, ...] | None) -> bool:
    return bool(shape and len(shape) <= 2 and 4 <= shape[-1] <= 6 and 0 < shape[0] <= _MOST_BOXES)


def size_of(picture: FieldVersion) -> Size | None:
    """The width and height of one image. A volume or a clip has none."""
    shape = picture.sample_shape
    if len(shape) == 3 and (axis := channel_axis(shape)) is not None:
        shape = shape[1:] if axis == 0 else shape[:2]
    return (shape[1], shape[0]) if len(shape) == 2 else None


def image_of(sample: SampleTrace) -> FieldVersion | None:
    """The sample's image, unless it has several of different sizes."""
    images = list(sample.of_kind(Kind.IMAGE).values())
    sizes = set(map(size_of, images))
    return images[0] if len(sizes) == 1 and None not in sizes else None


def boxes_of(sample: SampleTrace) -> list[Boxes]:
    reading, parts = sample.reading, defaultdict(list)
    # A document model has a box for each token, on a grid of its own.
    token_counts = {one.shape[0] for one in sample.of_kind(Kind.ATTENTION).values() if one.shape}
    for path, version in sample.final.items():
        kind, name = reading.kinds[path], ".".join(names_in(path))
        is_named = kind is Kind.BOXES and path not in reading.guessed
        is_unnamed = not name or kind in (Kind.LABEL, Kind.BOXES)
        is_guess = len(version.shape) == 2 and is_unnamed and kind is not Kind.IMAGE and not version.given_role
        if not ((is_named or is_guess) and may_hold_boxes(version.shape)) or version.numbers is None:
            continue
        if version.given_role or not (has_word(name, _NOT_PLACES) or version.shape[0] in token_counts):
            key = (name or name_of(path), is_named, version.shape[-1])
            parts[key].append((version, box_rows(version.numbers)))
    found = []
    for (name, is_named, _), some in parts.items():
        rows = np.concatenate([rows for _, rows in some])
        found.append(Boxes(name, some[0][0], rows, is_named or _are_yolo_labels(rows)))
    return found


def _are_yolo_labels(rows: np.ndarray) -> bool:
    """Whether each row is a class and four shares of the image's size."""
    classes, shares = rows[:, :-4], rows[:, -4:]
    return bool(
        classes.size and not (classes % 1).any() and (shares % 1).any() and 0 <= shares.min() <= shares.max() < 2
    )
