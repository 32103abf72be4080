"""Make a sample's sketches: a thumbnail, the start of a row, or hashes of a few stretches of a window."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.records.sketches import ROW_WIDTH, STRETCHES, THUMBNAIL_SIDE
from datafetch.values.fields.roles import Kind
from datafetch.values.thumbnails import POINTS, cell_means, pixel_grid

# A photo has at least this side, and no one level covers this share of it. Digits and drawn shapes are plainer.
_SHORTEST_PHOTO, _MOST_BACKGROUND = 32, 0.25
_FEWEST_COLUMNS = 6
# A stretch has about so many numbers, and between these shares and counts of a window's steps.
_NUMBERS_IN_A_STRETCH, _FEWEST_NUMBERS, _SHARE_OF_STEPS, _MOST_STEPS = 8, 6, 8, 16
_LARGEST_WINDOW = 1 << 18
# A window with this share of distinct numbers, or so many of them, never repeats a stretch by chance.
_VARIED_SHARE, _VARIED = 0.75, 16
_ODD = np.uint64(0x9E3779B97F4A7C15)


def sketches_of(sample: SampleTrace) -> Iterator[tuple[str, int, tuple[Any, ...]]]:
    """The kind of each sketch of the model's input, the fingerprint of what was sketched, and the sketch's own part."""
    final = sample.model_input
    if final is None or sample.reading.model_input is None:
        return
    kind, loaded = sample.reading.kinds[sample.reading.model_input], _as_loaded(sample, final)
    numbers, content = loaded.numbers, loaded.field.fingerprint or 0
    if numbers is None or not loaded.field.std or loaded.field.nan or loaded.field.inf:
        return
    if loaded.is_picture and kind in (Kind.IMAGE, Kind.SPECTROGRAM, Kind.OTHER) and (thumbnail := _thumbnail(numbers)):
        yield "picture", content, thumbnail
    if kind is Kind.OTHER and numbers.ndim == 1 and len(numbers) >= _FEWEST_COLUMNS:
        row = np.zeros(ROW_WIDTH)
        chosen = numbers[:: max(1, len(numbers) // ROW_WIDTH)][:ROW_WIDTH]
        row[: len(chosen)] = chosen
        yield "row", content, (row,)
    series = numbers.squeeze()
    may_be_window = kind in (Kind.OTHER, Kind.WAVEFORM, Kind.TOKENS, Kind.SPECTROGRAM) and series.ndim in (1, 2)
    if may_be_window and series.size <= _LARGEST_WINDOW and (stretches := _stretches(series)):
        yield "window", content, stretches


def _as_loaded(sample: SampleTrace, final: FieldVersion) -> FieldVersion:
    """The input before the ops, and before any scaling of its own that the dataset gives it."""
    outputs, history = set(sample.at("load_sample").values()), final.history()
    loaded = next((one for one in reversed(history) if one in outputs and one.field.size > 1), final)
    return next(one for one in history if one is loaded or (one.shape == loaded.shape and one.value))


def _thumbnail(numbers: np.ndarray) -> tuple[bool, np.ndarray] | None:
    """Whether it is a photo, and its grey thumbnail without brightness and contrast."""
    grey = pixel_grid(numbers, THUMBNAIL_SIDE * POINTS, THUMBNAIL_SIDE * POINTS).sum(axis=2)
    cells = cell_means(grey).ravel()
    cells -= cells.mean()
    if not (peak := np.abs(cells).max()) > 0:
        return None
    is_flat = np.count_nonzero(grey[1:] == grey[:-1]) > _MOST_BACKGROUND * grey.size
    return sorted(numbers.shape)[-2] >= _SHORTEST_PHOTO and not is_flat, np.rint(cells * (127 / peak))


def _stretches(series: np.ndarray) -> tuple[bool, np.ndarray, np.ndarray] | None:
    """Whether it is varied, and the lowest hashes of its stretches with their starts.

    Two windows that overlap mostly share their lowest hashes. Time may run along either axis.
    """
    bits = series.astype(np.float64).view(np.uint64)
    ways = [bits[:, None]] if bits.ndim == 1 else [bits, bits.T]
    hashes, starts = np.zeros((2, len(ways), STRETCHES // len(ways)), np.uint32)
    for at, steps in enumerate(ways):
        found, places = _hashes(steps, are_ids=series.dtype.kind != "f")
        most = hashes.shape[1]
        lowest = np.argpartition(found, most)[:most] if len(found) > most else np.arange(len(found))
        hashes[at, : len(lowest)], starts[at, : len(lowest)] = found[lowest].astype(np.uint32) | 1, places[lowest]
    if not hashes.any():
        return None
    some = series.ravel()[:256]
    is_varied = series.dtype.kind == "f" and len(np.unique(some)) >= min(_VARIED_SHARE * len(some), _VARIED)
    return is_varied, hashes.ravel(), starts.ravel()


def _hashes(steps: np.ndarray, *, are_ids: bool) -> tuple[np.ndarray, np.ndarray]:
    """The hash and start of each stretch in which the numbers keep changing. Padding and silence have none."""
    count, channels = steps.shape
    length = max(count // _SHARE_OF_STEPS, math.ceil((1 + are_ids) * _NUMBERS_IN_A_STRETCH / channels), 2)
    length = min(length, _MOST_STEPS, count - 1)
    if length < 2 or length * channels < _FEWEST_NUMBERS:
        return np.empty(0, np.uint64), np.empty(0, np.intp)
    of_step = _mixed(_mixed(steps) + np.arange(channels, dtype=np.uint64)).sum(axis=1, dtype=np.uint64)
    pairs = np.zeros((2, count), np.uint64)
    pairs[0, 1:], pairs[1, 1:] = _mixed(of_step[:-1] * _ODD + of_step[1:]), of_step[:-1] != of_step[1:]
    totals = pairs.cumsum(axis=1)
    hashes, changes = totals[:, length - 1 :] - totals[:, : count - length + 1]
    starts = np.flatnonzero(changes >= _VARIED_SHARE * (length - 1))
    return hashes[starts], starts


def _mixed(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> np.uint64(32)) * _ODD
    return np.asarray(bits ^ bits >> np.uint64(29))
