"""The fields of a kept value, each with the way in which it is drawn.

What a field is has been decided by `values.fields.roles`. Its shape then picks among the drawings that suit that.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from datafetch.analysis.signals.images.boxes import BoxFormat
from datafetch.values.arrays import is_array, numbers_of
from datafetch.values.fields.roles import Kind
from datafetch.values.walk import NUMBERS, Path, is_vector, name_of

_CHANNELS = (1, 3, 4)
# Up to this many numbers read better as a table than as a plot.
_LONGEST_ROW = 32


class Drawing(enum.IntEnum):
    """A way to draw a field. A tile shows the field whose drawing comes first here."""

    IMAGE = enum.auto()
    FRAMES = enum.auto()
    TOKENS = enum.auto()
    LINES = enum.auto()
    HEAT_MAP = enum.auto()
    MASK = enum.auto()
    TEXT = enum.auto()
    TABLE = enum.auto()
    BOXES = enum.auto()
    NOTHING = enum.auto()


class Drawable(NamedTuple):
    """One field of a value."""

    path: Path
    leaf: Any
    numbers: np.ndarray
    kind: Kind
    drawing: Drawing
    box_format: BoxFormat | None = None

    @property
    def name(self) -> str:
        return name_of(self.path)


def parts_of(fields: Iterable[tuple[Path, Any, Kind]]) -> list[Drawable]:
    """A part for each path, leaf and kind."""
    parts = []
    for path, leaf, kind in fields:
        if (numbers := _numbers_in(leaf)) is not None:
            parts.append(Drawable(path, leaf, numbers, kind, _drawing(kind, numbers)))
        else:
            is_text = isinstance(leaf, str) or is_vector(leaf)
            parts.append(Drawable(path, leaf, np.empty(0), kind, Drawing.TEXT if is_text else Drawing.NOTHING))
    return parts


def _numbers_in(leaf: Any) -> np.ndarray | None:
    if not (is_array(leaf) or is_vector(leaf) or isinstance(leaf, NUMBERS)):
        return None
    try:
        numbers = numbers_of(leaf)
    except Exception:
        return None
    return np.abs(numbers) if numbers.dtype.kind == "c" else numbers if numbers.dtype.kind in "biuf" else None


def _drawing(kind: Kind, numbers: np.ndarray) -> Drawing:
    shape, is_whole = numbers.shape, numbers.dtype.kind != "f"
    if not numbers.size or not shape:
        return Drawing.NOTHING
    if kind is Kind.BOXES and shape[-1] >= 4:
        return Drawing.BOXES
    if kind is Kind.MASK and len(shape) > 1:
        return Drawing.MASK
    if kind is Kind.IMAGE and len(shape) > 1:
        is_one_picture = len(shape) == 2 or (len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in (*_CHANNELS, 2)))
        return Drawing.IMAGE if is_one_picture else Drawing.FRAMES
    if kind in (Kind.TOKENS, Kind.ATTENTION, Kind.POSITIONS, Kind.LABEL) and is_whole and len(shape) <= 2:
        return Drawing.TOKENS
    if kind is not Kind.WAVEFORM and numbers.size <= _LONGEST_ROW:
        return Drawing.TABLE
    is_thin = len(shape) == 1 or (len(shape) == 2 and (min(shape) <= 2 or kind is Kind.WAVEFORM))
    return Drawing.LINES if is_thin else Drawing.HEAT_MAP


def channels_last(numbers: np.ndarray) -> np.ndarray:
    """Arrange an image as height × width × channels."""
    if numbers.ndim == 2:
        return numbers[..., None]
    first, last = numbers.shape[0] in _CHANNELS, numbers.shape[2] in (*_CHANNELS, 2)
    return np.moveaxis(numbers, 0, 2) if first and not (last and numbers.shape[2] < numbers.shape[0]) else numbers


def frames_of(numbers: np.ndarray) -> np.ndarray:
    """Arrange a volume or clip as frames × height × width × channels."""
    while numbers.ndim > 4:
        numbers = numbers[0]
    if numbers.ndim == 3:
        return numbers[..., None]
    if numbers.shape[3] in _CHANNELS:
        return numbers
    if numbers.shape[1] in _CHANNELS and numbers.shape[0] != 1:
        return np.moveaxis(numbers, 1, 3)
    return np.moveaxis(numbers if numbers.shape[0] in _CHANNELS else numbers[:1], 0, 3)
