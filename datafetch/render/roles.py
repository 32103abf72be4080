"""Guess what each field of a value is, from its name, type, shape and siblings."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from datafetch.values.arrays import is_array, is_image, numbers_of
from datafetch.values.walk import NUMBERS, Path, is_vector, leaves, name_of

IMAGE, MASK, BOXES, FRAMES, WAVE, MATRIX, ROW, TOKENS, TEXT, OTHER = range(10)

_CHANNELS = (1, 3, 4)
_MASK = re.compile(r"mask|seg|label|target|annot", re.IGNORECASE)
_TOKENS = re.compile(r"ids|token|attention|label", re.IGNORECASE)
_SPECTRUM = re.compile(r"spec|mel|mfcc|fbank|stft|feature", re.IGNORECASE)
_PICTURE = re.compile(r"im(age|g)|pixel|photo|frame", re.IGNORECASE)
_SOUND = re.compile(r"wav|audio|signal|speech", re.IGNORECASE)
# Up to this many numbers read better as a table than as a plot.
_LONGEST_ROW = 32
_MOST_CLASSES = 32


class Part(NamedTuple):
    path: Path
    leaf: Any
    numbers: np.ndarray
    role: int

    @property
    def name(self) -> str:
        return name_of(self.path)


def parts_of(value: Any) -> list[Part]:
    return with_roles(leaves(value))


def with_roles(found: list[tuple[Path, Any]]) -> list[Part]:
    parts = [_part(path, leaf) for path, leaf in found]
    picture = next((part for part in parts if part.role in (IMAGE, FRAMES)), None)
    if picture is None:
        return parts
    return [part._replace(role=MASK) if part is not picture and _is_mask(part, picture) else part for part in parts]


def numbers_in(leaf: Any) -> np.ndarray | None:
    if not (is_array(leaf) or is_vector(leaf) or isinstance(leaf, NUMBERS)):
        return None
    try:
        numbers = numbers_of(leaf)
    except Exception:
        return None
    return np.abs(numbers) if numbers.dtype.kind == "c" else numbers if numbers.dtype.kind in "biuf" else None


def _part(path: Path, leaf: Any) -> Part:
    numbers = numbers_in(leaf)
    if numbers is None:
        return Part(path, leaf, np.empty(0), TEXT if isinstance(leaf, str) or is_vector(leaf) else OTHER)
    return Part(path, leaf, numbers, _role(name_of(path), leaf, numbers))


def _role(name: str, leaf: Any, numbers: np.ndarray) -> int:
    shape, whole, kind = numbers.shape, numbers.dtype.kind != "f", type(leaf).__name__
    if not numbers.size or not shape:
        return OTHER
    if kind == "BoundingBoxes" or ("box" in name.lower() and len(shape) == 2 and 4 <= shape[1] <= 6):
        return BOXES
    is_named_mask = "mask" in name.lower() and not _TOKENS.search(name) and len(shape) > 1 and min(shape[-2:]) > 1
    if kind == "Mask" or (is_named_mask and numbers.dtype.kind != "f"):
        return MASK
    if is_image(leaf):
        return IMAGE
    if len(shape) == 1:
        if _SOUND.search(name) or numbers.dtype == np.int16:
            return WAVE if shape[0] > _LONGEST_ROW else ROW
        if whole and (_TOKENS.search(name) or shape[0] > 8):
            return TOKENS
        return ROW if shape[0] <= _LONGEST_ROW else WAVE
    if len(shape) == 2:
        if whole and _TOKENS.search(name):
            return TOKENS
        if min(shape) <= 2 and max(shape) > 2 * _LONGEST_ROW:
            return WAVE
        if _PICTURE.search(name) or (numbers.dtype.kind == "u" and min(shape) > 4):
            return IMAGE
        return ROW if numbers.size <= _LONGEST_ROW else MATRIX
    if len(shape) == 3 and (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        return MATRIX if shape[0] == 1 and _SPECTRUM.search(name) else IMAGE
    return FRAMES


def _is_mask(part: Part, picture: Part) -> bool:
    numbers = part.numbers
    if part.role not in (IMAGE, MATRIX, FRAMES, TOKENS) or numbers.ndim < 2:
        return False
    named = bool(_MASK.search(part.name))
    flat = part.role != IMAGE or channels_last(numbers).shape[2] == 1
    size = channels_last(picture.numbers).shape[:2] if picture.role == IMAGE else picture.numbers.shape[-2:]
    fits = size in (numbers.shape[-2:], numbers.shape[:2])
    if named:
        return flat and (fits or part.role != TOKENS)
    sample = numbers.reshape(-1)[:: max(1, numbers.size // 4096)]
    return flat and (fits or is_image(part.leaf)) and len(np.unique(sample)) <= _MOST_CLASSES


def channels_last(numbers: np.ndarray) -> np.ndarray:
    """An image as height × width × channels."""
    if numbers.ndim == 2:
        return numbers[..., None]
    first, last = numbers.shape[0] in _CHANNELS, numbers.shape[2] in (*_CHANNELS, 2)
    return np.moveaxis(numbers, 0, 2) if first and not (last and numbers.shape[2] < numbers.shape[0]) else numbers


def frames_of(numbers: np.ndarray) -> np.ndarray:
    """A volume or clip as frames × height × width × channels."""
    while numbers.ndim > 4:
        numbers = numbers[0]
    if numbers.ndim == 3:
        return numbers[..., None]
    if numbers.shape[3] in _CHANNELS:
        return numbers
    if numbers.shape[1] in _CHANNELS and numbers.shape[0] != 1:
        return np.moveaxis(numbers, 1, 3)
    return np.moveaxis(numbers if numbers.shape[0] in _CHANNELS else numbers[:1], 0, 3)
