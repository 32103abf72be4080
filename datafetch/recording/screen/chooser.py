"""Choose the batches that a scan records in detail. It goes by counts and sizes, and never by the clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

# A loader's workers between them record its first 1,024 samples, or its first GiB of them, and at least 4 batches.
FIRST_SAMPLES, _FIRST_BYTES, _FIRST_BATCHES = 1024, 1 << 30, 4
# After those, detail costs about a millisecond a sample whatever its size, so small samples get a smaller share of it:
# one batch in 256, and up to one in 32 for samples of 600 kB. The share falls to that from 64 in the samples so far.
_LEAST_SHARE, _MOST_SHARE, _BYTES_FOR_ALL, _EARLY_SAMPLES = 1 / 256, 1 / 32, 20_000_000, 64
# A fault is made again the first 8 times, and then every 32nd time, in case a later one has another cause. A stream
# would have to be read again to its end for that, so it keeps to the first.
_FIRST_OF_A_FAULT, _FAULT_INTERVAL = 8, 32
# For each sort of trait, so many batches may stand out, and one in 64 more. Past that it is just varied data.
_FIRST_OF_A_SORT, _SHARE_OF_A_SORT = 32, 1 / 64
# A float stands out if it passes the range so far by 5% of its width. That margin doubles after every two that did, up
# to the whole width, so that a heavy tail or a counter soon stops. Any new extreme counts for the first 8 of an id.
_MARGIN, _FIRST_EXTREMES = 0.05, 8
_MOST_REMEMBERED = 1 << 16


class Kind(NamedTuple):
    """Something that some samples of a batch have, such as a dtype, a part of a dataset or a line of code."""

    sort: str
    key: Hashable
    samples: int = 1
    rare_below: int = 2  # it stands out until so many samples have had it


class Extent(NamedTuple):
    """The lowest and the highest that one quantity is in a batch."""

    sort: str
    key: Hashable
    low: float
    high: float
    is_exact: bool = False  # whether one more can be a fault, as for an id or a length
    least_margin: float = 0.0


class Chooser:
    """One worker's memory of one epoch: how much it has recorded, and what is usual for its samples."""

    def __init__(self, worker: int, workers: int, *, is_stream: bool) -> None:
        # The workers of a stream may get shares of unlike sizes.
        self._workers, self._sharing = workers, max(1, workers // (1 + is_stream))
        self._is_stream = is_stream
        self._batches = self._samples = self._bytes = 0
        self._credit = worker / workers  # so that the workers take turns
        self.passed_over = 0  # the samples since the latest batch in detail
        self.has_refused = False  # whether a batch stood out, and was past the allowance
        self._kinds: Counter[Hashable] = Counter()
        self._ranges: dict[Hashable, tuple[float, float, int]] = {}  # each with how often it was passed
        self._faults: Counter[Hashable] = Counter()
        self._chosen: Counter[str] = Counter()  # by sort

    @property
    def is_due(self) -> bool:
        """Whether the next batch is to be recorded in detail, whatever it holds."""
        has_room = self._samples * self._sharing < FIRST_SAMPLES and self._bytes * self._sharing < _FIRST_BYTES
        return has_room or self._batches < max(2, _FIRST_BATCHES / self._workers) or self._credit >= 1

    def count(self, samples: int, nbytes: int, *, in_detail: bool) -> None:
        """Take note of a batch that is done."""
        self._batches, self._samples, self._bytes = self._batches + 1, self._samples + samples, self._bytes + nbytes
        self.passed_over = 0 if in_detail else self.passed_over + samples
        if not in_detail:
            by_size = min(max(nbytes / max(samples, 1) / _BYTES_FOR_ALL, _LEAST_SHARE), _MOST_SHARE)
            self._credit += max(by_size, _EARLY_SAMPLES / max(self._samples * self._workers, FIRST_SAMPLES))
        elif self._credit >= 1:
            self._credit -= 1

    def stands_out(self, traits: Iterable[Kind | Extent], faults: Iterable[Hashable], *, in_detail: bool) -> bool:
        """Learn from a batch, and say whether it is to be made again. One that is `in_detail` only teaches."""
        is_faulty = False
        for fault in faults:
            self._faults[fault] += 1
            is_faulty |= self._faults[fault] <= _FIRST_OF_A_FAULT or not (
                self._is_stream or self._faults[fault] % _FAULT_INTERVAL
            )
        sorts = {one.sort for one in traits if self._is_new(one, counts=not in_detail)}
        if in_detail or is_faulty:
            return not in_detail
        allowed = [sort for sort in sorts if self._chosen[sort] < _FIRST_OF_A_SORT + self._batches * _SHARE_OF_A_SORT]
        self._chosen.update(allowed)
        self.has_refused |= bool(sorts and not allowed)
        return bool(allowed)

    def _is_new(self, trait: Kind | Extent, *, counts: bool) -> bool:
        key = trait[:2]
        if isinstance(trait, Kind):
            before = self._kinds[key]
            if before or len(self._kinds) < _MOST_REMEMBERED:
                self._kinds[key] = before + trait.samples
            return before < trait.rare_below
        low, high, passed = self._ranges.get(key, (trait.low, trait.high, 0))
        share = 0 if trait.is_exact and passed < _FIRST_EXTREMES else _MARGIN * 2 ** min(passed // 2, 8)
        margin = max(min(share, 1) * (high - low), trait.least_margin)
        is_new = trait.low < low - margin or trait.high > high + margin
        if len(self._ranges) < _MOST_REMEMBERED and math.isfinite(trait.high - trait.low):
            self._ranges[key] = min(low, trait.low), max(high, trait.high), passed + (is_new and counts)
        return is_new
