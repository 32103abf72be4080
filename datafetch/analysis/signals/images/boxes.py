"""Read boxes in each of the usual formats, and settle on the one that a field is in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from datafetch.values.fields.roles import words_of

# Annotation tools round outwards and count from 1, so a box may pass the edge by so many pixels.
_OVERSHOOT = 2.0
# A box with no side of this many pixels is empty, or in other units.
_SHORTEST_SIDE = 1.0
# Coordinates that all stay below this are shares of the image's size.
_LARGEST_SHARE = 2.0
# A format is preferred to a likelier one only if it fits this share of the samples more.
_CLEAR_LEAD = 0.1

INVERTED, EMPTY, OUTSIDE = "inverted", "empty", "outside"
Size = tuple[int, int]  # a width and a height


class BoxFormat(NamedTuple):
    """How four numbers make a box."""

    order: str  # xyxy, xywh, cxcywh or yxyx
    is_relative: bool = False
    at_end: bool = False  # whether they are the last columns of a row, behind a class as in YOLO's labels

    def __str__(self) -> str:
        return f"{'relative ' if self.is_relative else ''}{self.order}"

    def corners(self, rows: np.ndarray, size: Size) -> np.ndarray:
        """Rows of x1, y1, x2, y2 in pixels."""
        boxes = (rows[:, -4:] if self.at_end else rows[:, :4]).astype(np.float64)
        if self.order == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        elif self.order != "xyxy":
            boxes[:, :2] -= boxes[:, 2:] / 2 if self.order == "cxcywh" else 0
            boxes[:, 2:] += boxes[:, :2]
        return boxes * (*size, *size) if self.is_relative else boxes

    def flaw(self, rows: np.ndarray, size: Size) -> tuple[str, int] | None:
        """What is wrong with the boxes in this format, and the first row of which that is true."""
        corners = self.corners(rows, size)
        sides = corners[:, 2:] - corners[:, :2]
        shortest = sides.min(axis=1)
        if shortest.min() < 0:
            return INVERTED, int(shortest.argmin())
        if shortest.min() == 0 or sides.max() < _SHORTEST_SIDE:
            return EMPTY, int(shortest.argmin())
        beyond = np.maximum(-corners[:, :2], corners[:, 2:] - size).max(axis=1)
        return (OUTSIDE, int(beyond.argmax())) if beyond.max() > _OVERSHOOT else None


# The likeliest first.
ORDERS = ("xyxy", "xywh", "cxcywh", "yxyx")
_IN_PIXELS = tuple(map(BoxFormat, ORDERS))
_RELATIVE = tuple(BoxFormat(order, True) for order in ("xyxy", "cxcywh", "xywh"))
CORNERS, CORNER_AND_SIZE = _IN_PIXELS[:2]
# As albumentations names them.
NAMED_FORMATS = {"pascal_voc": CORNERS, "coco": CORNER_AND_SIZE, "albumentations": _RELATIVE[0], "yolo": _RELATIVE[1]}
_WORDS = {order: order for order in ORDERS} | {"ltrb": "xyxy", "ltwh": "xywh"}


def stated_order(leaf: Any) -> str | None:
    """The format of torchvision's `BoundingBoxes`, in lower case."""
    return str(getattr(getattr(leaf, "format", None), "name", "")).lower() or None


def named_order(name: str) -> str | None:
    """The order that a key such as `boxes_xyxy` says."""
    return next((_WORDS[word] for word in words_of(name) if word in _WORDS), None)


def box_rows(numbers: np.ndarray) -> np.ndarray:
    """The boxes as rows, without those that hold NaN."""
    rows = numbers.reshape(-1, numbers.shape[-1])
    return np.asarray(rows[np.isfinite(rows).all(axis=1)])


def is_filler(rows: np.ndarray) -> np.ndarray:
    """Which rows are all 0 or all -1, as padding is."""
    middle = rows[:, max(0, rows.shape[1] - 4) : 4]
    return np.asarray((rows.min(axis=1) <= 0) & (middle.max(axis=1) <= 0) & (middle.min(axis=1) == middle.max(axis=1)))


def formats_for(rows: np.ndarray) -> list[BoxFormat]:
    """The formats that rows of this width may be in."""
    formats = [*_IN_PIXELS, *_RELATIVE]
    return formats if rows.shape[1] == 4 else [one._replace(at_end=end) for one in formats for end in (True, False)]


def is_relative(rows: np.ndarray, form: BoxFormat) -> bool:
    """Whether the columns that a format reads are too small to be pixels."""
    return bool(np.abs(rows[:, -4:] if form.at_end else rows[:, :4]).max() < _LARGEST_SHARE)


@dataclass
class FormatVotes:
    """In how many samples each format gives sound boxes."""

    samples: int = 0
    fits: Counter[BoxFormat] = field(default_factory=Counter)
    in_its_units: Counter[BoxFormat] = field(default_factory=Counter)

    def add(self, rows: np.ndarray, size: Size) -> dict[BoxFormat, tuple[str, int] | None]:
        """Count one sample's boxes, and return their flaw in each format."""
        has_class_first = not (rows[:, :-4] % 1).any()
        flaws = {form: form.flaw(rows, size) for form in formats_for(rows)}
        self.samples += 1
        for form, flaw in flaws.items():
            is_possible = has_class_first or not form.at_end
            self.in_its_units[form] += is_possible and is_relative(rows, form) == form.is_relative
            self.fits[form] += is_possible and flaw is None
        return flaws

    def share(self, form: BoxFormat) -> float:
        return self.fits[form] / max(self.samples, 1)

    def best(self, among: Iterable[BoxFormat] | None = None) -> BoxFormat:
        """The likeliest format of those that fit about as well as any."""
        formats = list(self.fits if among is None else among)
        formats = [form for form in formats if 2 * self.in_its_units[form] >= self.samples] or formats
        most = max(map(self.share, formats))
        lead = 0 if most == 1 and self.samples * _CLEAR_LEAD < 2 else _CLEAR_LEAD
        return next(form for form in formats if self.share(form) >= most - lead)

    def of_order(self, order: str) -> BoxFormat:
        return self.best(form for form in self.fits if form.order == order)
