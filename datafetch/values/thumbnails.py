"""Small copies of a picture, whose cost does not grow with its size."""

from __future__ import annotations

import numpy as np

# Each cell of a thumbnail is the mean of so many pixels along each side.
POINTS = 4


def planes_of(picture: np.ndarray) -> np.ndarray:
    """A view with the height and the width first. They are the two longest axes."""
    return np.moveaxis(picture, sorted(np.argsort(picture.shape, kind="stable")[-2:].tolist()), (0, 1))


def pixel_grid(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """Evenly spaced pixels, as finite floats of height × width × channels."""
    planes = planes_of(picture)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(planes.shape, (height, width)))  # noqa: B905
    grid = planes[rows[:, None], columns].reshape(height, width, -1).astype(np.float32)
    return np.asarray(np.nan_to_num(grid, copy=False, posinf=0, neginf=0))


def cell_means(grid: np.ndarray) -> np.ndarray:
    """The thumbnail of a square grid."""
    side = len(grid) // POINTS
    return np.asarray(grid.reshape(side, POINTS, side, POINTS, *grid.shape[2:]).mean(axis=(1, 3)))
