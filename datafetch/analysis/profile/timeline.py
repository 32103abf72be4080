"""The loss and the wait of a run against its steps, reduced to as many columns as a plot has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from datafetch.records.journal.pages import HAS_LOSS, NONE
from datafetch.records.journal.steps import Steps


class Timeline(NamedTuple):
    """Each array has a number for each column, which is NaN where the column has none."""

    first: int  # step
    last: int
    lowest_loss: np.ndarray  # of the finite ones
    highest_loss: np.ndarray
    has_bad_loss: np.ndarray  # whether one was NaN or inf
    mean_wait: np.ndarray
    longest_wait: np.ndarray

    def column_of(self, step: int | np.ndarray) -> int | np.ndarray:
        return (step - self.first) * len(self.mean_wait) // (self.last - self.first + 1)


def timeline_of(steps: Steps, most_columns: int) -> Timeline | None:
    """The timeline of the selected training batches, or `None` if they are of fewer than two steps."""
    first, last = NONE, NONE
    for rows in _training_rows(steps):
        low, high = int(rows["step"].min()), int(rows["step"].max())
        first, last = low if first == NONE else min(first, low), max(last, high)
    if last <= first:
        return None
    size = min(most_columns, last - first + 1)
    lowest, highest, longest = np.full((3, size), np.nan)
    waits, counts = np.zeros((2, size))
    timeline = Timeline(first, last, lowest, highest, np.zeros(size, bool), waits, longest)
    for rows in _training_rows(steps):
        columns = np.asarray(timeline.column_of(rows["step"]))
        losses, wait = rows["loss"].astype(float), rows["wait"].astype(float)
        is_finite = np.isfinite(losses)
        np.fmin.at(lowest, columns[is_finite], losses[is_finite])
        np.fmax.at(highest, columns[is_finite], losses[is_finite])
        timeline.has_bad_loss[columns[~is_finite & (rows["flags"] & HAS_LOSS > 0)]] = True
        np.fmax.at(longest, columns, wait)
        np.add.at(waits, columns, wait)
        np.add.at(counts, columns, 1.0)
    waits /= np.where(counts, counts, np.nan)
    return timeline


def _training_rows(steps: Steps) -> Iterator[np.ndarray]:
    return (rows[mask] for page, rows, mask in steps.by_page() if page.head.split == "train" and mask.any())
