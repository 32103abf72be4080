"""Tell which held-out samples have a near twin or an overlapping window in train, from their sketches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datafetch.analysis.signals.similarity.neighbours import NeighbourIndex
from datafetch.records.sketches import NO_LABEL
from datafetch.values.sketches import THUMBNAIL_SIDE

# A twin is set against the neighbour of this rank, and against that of half this rank.
_FAR, _FEWEST_NEIGHBOURS = 32, 8
# It is at most this share as far away as the nearer of the two.
_MUCH_NEARER = 0.45
# Unless it is a photo, it is also at most this share as far as the spacing of those two predicts for the nearest.
_BEYOND_CHANCE = 0.55
# Thumbnails of length 1 that are further apart than this show different things.
_FARTHEST_PICTURE = 0.45
# Cells within this share of a thumbnail's range have one tone. A shape on a plain ground has few ways to differ from
# the next, so a thumbnail with more background than this has no twins. A photo has this share of middle tones.
_SAME_TONE, _MOST_BACKGROUND, _MID_TONES = 0.1, 0.7, 0.4
# A column with fewer distinct numbers than this share of the rows, or than so many, holds categories.
_CONTINUOUS_SHARE, _CONTINUOUS, _FEWEST_COLUMNS = 0.25, 64, 6
# Neighbours within this share of the far one's distance form a cluster, which is a class if it has this share of one.
_CLUSTER, _WHOLE_CLASS = 0.6, 0.75
# A stretch that this share of the training windows holds is a template or a season.
_COMMON = 0.6
# A run of tokens that over 2 training rows hold is boilerplate. A row must share 2 of the runs in its sketch.
_RARE_RUN, _FEWEST_RUNS = 2, 2


class Twins(NamedTuple):
    """For each held-out sample, whether it has a twin in train, and which sample that is."""

    found: np.ndarray
    partners: np.ndarray


def picture_twins(train: np.ndarray, held: np.ndarray) -> Twins | None:
    """Brightness, contrast and size make no difference, and in photos neither do flips and quarter turns."""
    ours, theirs = (_of_length_one(side["vector"]) for side in (train, held))
    squares = theirs.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    forms = [np.rot90(one, turns, (1, 2)) for one in (squares, squares[:, :, ::-1]) for turns in range(4)]
    queries = np.stack(forms, axis=1).reshape(len(held), len(forms), -1)
    tones = (theirs - theirs.min(axis=1, keepdims=True)) / np.ptp(theirs, axis=1, keepdims=True)
    background = (np.abs(tones - np.median(tones, axis=1, keepdims=True)) < _SAME_TONE).mean(axis=1)
    is_photo = held["is_rich"] & ((np.abs(tones - 0.5) < 0.5 - _SAME_TONE).mean(axis=1) >= _MID_TONES)
    queries[~is_photo] = queries[~is_photo, :1]
    twins = _twins(train, held, ours, queries, is_photo, _FARTHEST_PICTURE)
    return twins and twins._replace(found=twins.found & (background <= _MOST_BACKGROUND))


def row_twins(train: np.ndarray, held: np.ndarray) -> Twins | None:
    """Only continuous columns count, since rows that share their categories are close by nature."""
    some = train["vector"][:: max(1, len(train) // 1024)]
    least = min(_CONTINUOUS_SHARE * len(some), _CONTINUOUS)
    columns = [at for at, column in enumerate(some.T) if len(np.unique(column)) >= max(least, 2)]
    if len(columns) < _FEWEST_COLUMNS:
        return None
    centre, spread = some[:, columns].mean(axis=0), some[:, columns].std(axis=0)
    ours, theirs = ((side["vector"][:, columns] - centre) / spread for side in (train, held))
    return _twins(train, held, ours, theirs[:, None], np.zeros(len(held), bool), np.inf)


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    vectors /= np.sqrt(np.einsum("nd,nd->n", vectors, vectors))[:, None]
    return vectors


def _twins(
    train: np.ndarray, held: np.ndarray, ours: np.ndarray, queries: np.ndarray, is_rich: np.ndarray, farthest: float
) -> Twins | None:
    count = min(_FAR, len(train) // 2) // 2 * 2
    if count < _FEWEST_NEIGHBOURS:
        return None
    partners, distances = NeighbourIndex(ours).nearest(queries, count)
    near, middle, far = distances[:, 0], distances[:, count // 2 - 1], distances[:, -1]
    # In d dimensions, the k-th of independent samples lies at a distance that grows as k ** (1 / d).
    by_chance = middle * (middle / far) ** np.log2(count / 2)
    found = (near < _MUCH_NEARER * middle) & (near < farthest) & (is_rich | (near < _BEYOND_CHANCE * by_chance))
    found &= np.isfinite(far) & ~np.isin(held["content"], train["content"])
    labels, sizes = np.unique(train["label"], return_counts=True)
    labelled = train["label"][partners[:, 0]]
    cluster = np.count_nonzero(distances < _CLUSTER * far[:, None], axis=1)
    is_class = (labelled != NO_LABEL) & (cluster >= _WHOLE_CLASS * sizes[np.searchsorted(labels, labelled)])
    return Twins(found & ~is_class, partners[:, 0])


def overlapping_windows(train: np.ndarray, held: np.ndarray) -> tuple[Twins, Twins]:
    """The held-out windows that overlap a training window which begins before them, and one which begins after."""
    is_set = train["hashes"] != 0
    hashes, starts, owners = train["hashes"][is_set], train["starts"][is_set], np.nonzero(is_set)[0]
    order = np.lexsort((starts, hashes))
    hashes, starts, owners = hashes[order], starts[order], owners[order]
    first, end = (np.searchsorted(hashes, held["hashes"], side) for side in ("left", "right"))
    is_shared = (end > first) & (end - first <= max(1, _COMMON * len(train)))
    first, last = np.minimum(first, len(hashes) - 1), np.maximum(end - 1, 0)
    # Rows of a table share numbers too, but in the same places.
    earlier, later = is_shared & (starts[last] > held["starts"]), is_shared & (starts[first] < held["starts"])
    # Whole numbers, and few distinct ones, repeat a stretch here and there by chance.
    is_sure = held["is_rich"] | ((earlier | later).sum(axis=1) >= 0.75 * (held["hashes"] != 0).sum(axis=1))
    is_sure &= ~np.isin(held["content"], train["content"])
    rows = np.arange(len(held))
    before, after = (
        Twins(hits.any(axis=1) & is_sure, owners[places[rows, hits.argmax(axis=1)]])
        for hits, places in ((earlier, last), (later, first))
    )
    return before, after


def shared_runs(train: np.ndarray, held: np.ndarray, *, may_be_histories: bool) -> tuple[np.ndarray, float]:
    """The held-out rows of tokens that share several rare runs with train, and the share of training rows that do.

    A user's history is held out by adding an item, so with `may_be_histories` a run must have moved to count.
    """
    hashes, firsts, counts = np.unique(train["hashes"], return_index=True, return_counts=True)
    at = np.minimum(np.searchsorted(hashes, held["hashes"]), len(hashes) - 1)
    is_shared = (hashes[at] == held["hashes"]) & (held["hashes"] != 0) & (counts[at] <= _RARE_RUN)
    if may_be_histories:
        is_shared &= np.abs(train["starts"].ravel()[firsts[at]].astype(np.int64) - held["starts"]) > 2
    # A row that is in train twice says nothing of how often different rows share a run.
    own = train["hashes"][np.unique(train["content"], return_index=True)[1]]
    _, inverse, repeats = np.unique(own, return_inverse=True, return_counts=True)
    others = repeats[inverse.reshape(own.shape)] - 1
    is_repeated = (own != 0) & (others > 0) & (others <= _RARE_RUN)
    return is_shared.sum(axis=1) >= _FEWEST_RUNS, float((is_repeated.sum(axis=1) >= _FEWEST_RUNS).mean())
