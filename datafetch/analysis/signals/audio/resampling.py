"""Tell from two waveforms whether one was cut from the other or resampled from it."""

from __future__ import annotations

import math

import numpy as np

SHORTEST_WAVE, _MOST_CHANNELS = 256, 8
# A piece of this length must match this well somewhere. Resampling by a tenth already spoils that.
_PIECE, _SAME = 4096, 0.98
# A stretched wave matches less well, since the resampler filters it.
_STRETCHED, _DELAY = 0.5, 32
_USUAL_RATES = (8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)


def is_wave(shape: tuple[int, ...]) -> bool:
    return bool(shape) and max(shape) >= SHORTEST_WAVE and math.prod(shape) <= _MOST_CHANNELS * max(shape)


def channels_of(numbers: np.ndarray) -> np.ndarray:
    """As channels × frames."""
    return np.moveaxis(numbers, int(np.argmax(numbers.shape)), -1).reshape(-1, max(numbers.shape)).astype(np.float64)


def rate_ratio(before: np.ndarray, after: np.ndarray, rate: float, frames: int) -> float | None:
    """By how much a step multiplied the `rate`, or `None` if that cannot be told.

    Both are channels × frames. `before` may be only the start of a wave of so many `frames`.
    """
    wave, sources = after[0], [before[0], *([before.mean(axis=0)] if len(before) > 1 else [])]
    if any(is_excerpt(wave, source) for source in sources):
        return 1.0
    by_length = len(wave) / frames
    if by_length != 1 and any(_stretch_match(source, wave, by_length) > _STRETCHED for source in sources):
        return by_length
    # One statement may resample and then cut or pad.
    usual = {target / assumed for target in _USUAL_RATES for assumed in (rate, *_USUAL_RATES[-2:])} - {1}
    match, ratio = max((_stretch_match(sources[-1], wave, ratio), ratio) for ratio in usual)
    return ratio if match > _SAME else 1.0 if by_length == 1 else None


def _stretch_match(source: np.ndarray, wave: np.ndarray, ratio: float) -> float:
    """How well a wave begins as the source does once that is stretched, give or take a filter's delay."""
    times = np.arange(min(len(wave), int(len(source) * ratio), 4 * _PIECE))
    stretched = np.interp(times / ratio, np.arange(len(source)), source)
    return _best_match(stretched[_DELAY:-_DELAY], wave[: len(times)])


def is_excerpt(wave: np.ndarray, source: np.ndarray) -> bool:
    """Whether the loudest piece of a wave, without its padding, is in `source` at any volume."""
    wave = np.trim_zeros(wave)
    length = min(_PIECE, len(wave), len(np.trim_zeros(source)))
    if length < SHORTEST_WAVE:
        return False
    loudest = int(np.clip(np.abs(wave).argmax() - length // 2, 0, len(wave) - length))
    return any(_best_match(wave[start : start + length], source) > _SAME for start in {loudest, 0})


def _best_match(piece: np.ndarray, source: np.ndarray) -> float:
    """The highest correlation of a piece with a stretch of the source."""
    length = len(piece)
    if not 0 < length <= len(source):
        return 0.0
    piece, source = piece - piece.mean(), source - source.mean()
    size = 1 << (len(source) - 1).bit_length()
    products = np.fft.irfft(np.fft.rfft(source, size) * np.fft.rfft(piece, size).conj(), size)
    sums, squares = (np.concatenate([[0], np.cumsum(one)]) for one in (source, source**2))
    energies = squares[length:] - squares[:-length] - (sums[length:] - sums[:-length]) ** 2 / length
    is_audible = energies > 1e-9 * squares[-1]
    scale = np.sqrt(energies[is_audible] * (piece @ piece))
    return float(np.nan_to_num(np.abs(products[: len(energies)][is_audible]) / scale).max(initial=0))
