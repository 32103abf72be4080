"""Small copies of pictures, whose cost does not grow with their size. Each function takes a stack of pictures."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

# Each cell of a thumbnail is the mean of so many pixels along each side.
POINTS = 4


def planes_of(pictures: np.ndarray) -> np.ndarray:
    """A view with each picture's height and width first. They are its two longest axes."""
    axes = sorted(range(1, pictures.ndim), key=pictures.shape.__getitem__)
    return pictures.transpose(0, *sorted(axes[-2:]), *sorted(axes[:-2]))


def pixel_grids(pictures: np.ndarray, height: int, width: int) -> np.ndarray:
    """Evenly spaced pixels, as finite floats of pictures × height × width × channels."""
    planes = planes_of(pictures)
    if planes.shape[1:3] != (height, width):
        planes = planes[:, _spaced(planes.shape[1], height)].take(_spaced(planes.shape[2], width), axis=2)
    grids = planes.astype(np.float32, order="C").reshape(len(planes), height, width, -1)
    if pictures.dtype.kind == "f":
        grids[~np.isfinite(grids)] = 0
    return grids


def cell_means(grids: np.ndarray) -> np.ndarray:
    """The thumbnails of square grids, whose last two axes are their height and width."""
    weights = _weights(grids.shape[-1])
    return np.asarray(weights.T @ grids @ weights)


@lru_cache(maxsize=256)
def _spaced(length: int, count: int) -> np.ndarray:
    return (2 * np.arange(count) + 1) * length // (2 * count)


@lru_cache
def _weights(side: int) -> np.ndarray:
    """The matrix that takes the mean of each `POINTS` neighbours."""
    return np.repeat(np.eye(side // POINTS, dtype=np.float32) / POINTS, POINTS, axis=0)
