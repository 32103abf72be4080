"""Find the near neighbours of vectors among many, without comparing all pairs."""

from __future__ import annotations

import numpy as np

# Each of so many orders offers a query so many neighbours.
_ORDERS, _OFFERED, _BITS = 12, 16, 30
_QUERIES_AT_ONCE = 16


class NeighbourIndex:
    """Sorts the vectors by the sides of random planes that they lie on, so that close ones end up close in an order.

    Building takes `n log n` steps, and a query compares a fixed number of candidates.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors, self._centre = vectors, vectors.mean(axis=0)
        # A generator of our own, with a fixed seed: the run's are not touched, and verdicts repeat.
        planes = np.random.default_rng(0).standard_normal((_ORDERS, vectors.shape[1], _BITS), np.float32)
        self._orders = []
        for some in planes:
            codes = self._codes(vectors, some)
            order = np.argsort(codes).astype(np.int32)
            self._orders.append((some, codes[order], order))

    def _codes(self, vectors: np.ndarray, planes: np.ndarray) -> np.ndarray:
        sides = np.packbits(vectors @ planes > self._centre @ planes, axis=1)
        return np.asarray(sides.view(">u4")[:, 0], np.uint32)

    def nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and distances of each query's `count` nearest vectors, the nearest first.

        Each query has several forms along its second axis, such as the flips of a picture, and the nearest form counts.
        Where too few are found, the distance is infinite.
        """
        parts = [
            self._nearest(queries[at : at + _QUERIES_AT_ONCE], count) for at in range(0, len(queries), _QUERIES_AT_ONCE)
        ]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def _nearest(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        forms = queries.reshape(-1, queries.shape[-1])
        candidates = self._candidates(forms)
        gaps = self._vectors[candidates] - forms[:, None]
        distances = np.sqrt(np.einsum("qcd,qcd->qc", gaps, gaps)).reshape(len(queries), -1)
        candidates = candidates.reshape(len(queries), -1)
        # A vector that was offered several times counts once, at its least distance.
        order = np.lexsort((distances, candidates))
        candidates, distances = (np.take_along_axis(one, order, 1) for one in (candidates, distances))
        distances[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = np.inf
        order = np.argsort(distances, axis=1)[:, :count]
        return np.take_along_axis(candidates, order, 1), np.take_along_axis(distances, order, 1)

    def _candidates(self, queries: np.ndarray) -> np.ndarray:
        size = len(self._vectors)
        if size <= _ORDERS * _OFFERED:
            return np.broadcast_to(np.arange(size), (len(queries), size))
        offered = []
        for planes, codes, order in self._orders:
            starts = np.clip(np.searchsorted(codes, self._codes(queries, planes)) - _OFFERED // 2, 0, size - _OFFERED)
            offered.append(order[starts[:, None] + np.arange(_OFFERED)])
        return np.concatenate(offered, axis=1)
