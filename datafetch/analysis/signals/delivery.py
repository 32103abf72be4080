"""Count the samples that a resume has repeated or lost. The rule and `audit` both judge by this."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datafetch.values.identities import NAMED

# Repeats count if they are 3 times as many as those within the unbroken stretches lead one to expect, and at least 2.
_TIMES_CHANCE, _FEWEST_REPEATS = 3, 2
# A resume starts over if its first 8 samples, of which 4 differ, are those with which the epoch began.
_SAME_START, _FEWEST_DISTINCT = 8, 4
# Samples can be known again if 90% of one epoch's are in another. A dropped last batch differs between epochs.
_STABLE = 0.9
_NOTHING = np.empty(0, np.uint64)

STARTS_OVER, NEW_ORDER, BEHIND, ONE_STATE, BUFFER, AHEAD, REST, OFFSET, EMPTY = range(9)


@dataclass
class Part:
    """The batches of one epoch that one attempt trained on. For each rank, the identities of each batch's samples."""

    epoch: int
    step: int
    is_resumed: bool = False  # whether an attempt that began from a checkpoint begins with it
    ranks: dict[int, list[np.ndarray]] = field(default_factory=dict)

    def of_rank(self, rank: int, *, but_last: bool = False) -> np.ndarray:
        return joined(self.ranks.get(rank, [])[: -1 if but_last else None])


class Known(NamedTuple):
    """What is known of a loader besides its samples."""

    is_stream: bool
    draws: bool = False  # with replacement
    population: int | None = None  # if its sampler gives each of so many samples once
    readers: int = 1  # workers times ranks
    is_distributed: bool = False
    is_whole: bool = True  # whether all ranks and all steps are there
    ran_out: frozenset[int] = frozenset()  # the epochs in which the loader ended by itself
    unbroken: Mapping[int, np.ndarray] = {}  # by epoch, what a run without a resume got
    is_stable: bool = False  # whether a sample is known to have the same identity each time


class Breach(NamedTuple):
    """What one resume did. `repeated` and `lost` are the samples' indices, or their positions in a stream's epoch."""

    step: int
    epoch: int
    cause: int
    repeated: list[int]
    repeats: int
    lost: list[int]
    losses: int | None  # `None` if that cannot be told


class Outcome(NamedTuple):
    breach: Breach | None = None
    doubt: str = ""  # what could not be told


def joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([_NOTHING, *arrays])


def by_name(arrays: Sequence[np.ndarray]) -> bool:
    """Whether a stream's samples are better known by their names alone: all have one, and few share theirs."""
    ids = joined(arrays)
    return bool(len(ids) and (ids >= NAMED).all()) and len(np.unique(ids >> np.uint64(32))) >= 0.99 * len(
        np.unique(ids)
    )


def pairs_within(ids: np.ndarray) -> tuple[float, float]:
    """How many pairs of samples are equal, and how many pairs there are."""
    counts = np.unique(ids, return_counts=True)[1].astype(float)
    return float((counts * (counts - 1)).sum() / 2), len(ids) * (len(ids) - 1) / 2


def is_beyond_chance(equal: int, pairs: float, controls: Iterable[np.ndarray]) -> bool:
    """Whether so many of so many pairs would not be equal, going by stretches in which nothing went wrong."""
    seen, possible = (sum(part) for part in zip((0.0, 0.0), *map(pairs_within, controls), strict=True))
    # A name has 31 bits, so some are equal among millions.
    expected = pairs * (seen / max(possible, 1) + 2**-31)
    return equal >= _FEWEST_REPEATS and equal > _TIMES_CHANCE * expected + _TIMES_CHANCE * math.sqrt(expected)


def _all(parts: Iterable[Part]) -> np.ndarray:
    return joined(batch for part in parts for batches in part.ranks.values() for batch in batches)


def _distinct(ids: np.ndarray) -> int:
    return len(np.unique(ids))


def _is_among(ids: np.ndarray, others: np.ndarray) -> bool:
    return bool(len(ids) and np.isin(ids, others).mean() >= _STABLE)


class Resume:
    """One resume: the one with which `parts[at]` begins."""

    def __init__(self, parts: Sequence[Part], at: int, known: Known) -> None:
        self._parts, self._known, self._after = parts, known, parts[at]
        self._epoch = parts[at - 1].epoch
        self._before = [part for part in parts[:at] if part.epoch == self._epoch]
        self._old = _all(self._before)
        later = next((part for part in parts[at + 1 :] if part.is_resumed), None)
        # A later resume answers for the epochs from its own on.
        self._last = self._after.epoch + 1 if later is None else min(self._after.epoch + 1, later.epoch - 1)
        self._batch = max(
            (len(one) for part in parts[: at + 1] for some in part.ranks.values() for one in some), default=1
        )
        self._references = self._whole_epochs()
        others = [ids for epoch, ids in self._references.items() if epoch != self._epoch]
        self._is_stable = not known.is_stream or known.is_stable or any(_is_among(self._old, ids) for ids in others)

    def _whole_epochs(self) -> dict[int, np.ndarray]:
        if self._known.unbroken:
            return dict(self._known.unbroken)
        broken = {part.epoch for part in self._parts if part.is_resumed}
        ended = {part.epoch for part in self._parts[:-1] if part.epoch < self._parts[-1].epoch} | self._known.ran_out
        epochs = sorted(ended & {part.epoch for part in self._parts} - broken - {self._epoch})
        return {epoch: _all(part for part in self._parts if part.epoch == epoch) for epoch in epochs}

    def _reference(self, epoch: int) -> np.ndarray | None:
        """What an epoch should have held: an earlier one before a later, which the resume may have spoilt."""
        if self._known.unbroken:
            return self._references.get(epoch)
        earlier = [ids for number, ids in self._references.items() if number < self._epoch]
        resumed = [_all(part for part in self._parts if part.epoch == self._epoch)] if epoch > self._epoch else []
        later = [ids for number, ids in self._references.items() if number > epoch]
        # Of epochs that differ in length, the shortest is still sound.
        return min(earlier[-3:] or resumed or later[:3], key=_distinct, default=None)

    def judge(self) -> Outcome:
        known, after, reference = self._known, self._after, self._reference(self._epoch)
        size = known.population if reference is None else _distinct(reference)
        is_complete = size is not None and _distinct(self._old) >= size - (self._slack() if reference is None else 0)
        goes_on = after.epoch == self._epoch and not is_complete
        repeated, cause = self._repeats(self._old if goes_on else _NOTHING)
        lost, losses = self._lost(self._epoch, has_repeats=bool(repeated)) if goes_on else ([], 0)
        if repeated or losses:
            cause = self._cause_of_loss(reference) if cause is None or (losses or 0) > 2 * len(repeated) else cause
            return Outcome(Breach(after.step, after.epoch, cause, repeated, len(repeated), lost, losses))
        if goes_on and (excess := self._excess(reference)):
            return Outcome(Breach(after.step, after.epoch, STARTS_OVER, [], excess, [], None))
        if goes_on and reference is not None and self._is_stable and self._is_foreign(reference):
            return Outcome(Breach(after.step, after.epoch, REST, [], 0, [], None))
        for epoch in range(self._epoch + 1, self._last + 1):
            lost, missing = self._lost(epoch, has_repeats=False)
            if missing:
                is_empty = not any(part.epoch == epoch and part.ranks for part in self._parts)
                return Outcome(Breach(after.step, epoch, EMPTY if is_empty else OFFSET, [], 0, lost, missing))
        return Outcome(doubt=self._doubt(losses, size, goes_on=goes_on))

    def _doubt(self, losses: int | None, size: int | None, *, goes_on: bool) -> str:
        if not goes_on:
            missing = (size or 0) - _distinct(self._old) - self._slack()
            is_cut = missing > 0 and self._known.is_whole and not self._known.draws
            return (
                f"the last {missing:,} or so samples of epoch {self._epoch} were left out, perhaps on purpose" * is_cut
            )
        if self._known.draws:
            return "the sampler draws with replacement, so no repeat can be laid to it"
        if self._known.is_stream and not self._is_stable and len(self._references) > bool(self._known.unbroken):
            return "the stream's samples have no names and differ in each epoch, so they could only be counted"
        if losses is None:
            return (
                "no sample came again, and whether any was lost cannot be told from the epochs and ranks that are there"
            )
        return ""

    def _slack(self) -> int:
        """How many samples `drop_last` may leave out."""
        return self._known.readers * self._batch - 1

    def _repeats(self, old: np.ndarray) -> tuple[list[int], int | None]:
        """The samples after the resume that the epoch has had already, with the likely cause."""
        known, after = self._known, self._after
        # The ranks' last batches are filled up with samples that have come already.
        new = [after.of_rank(rank, but_last=known.is_distributed) for rank in after.ranks]
        ids, controls = joined(new), [self._old, *new, *list(self._references.values())[:2]]
        if known.draws or not len(ids):
            return [], None
        is_again = np.ones(len(ids), bool)
        is_again[np.unique(ids, return_index=True)[1]] = False
        across = len(ids) ** 2 / 2 - sum(len(one) ** 2 / 2 for one in new)
        within = sum(len(one) - _distinct(one) for one in new)
        if is_beyond_chance(int(is_again.sum()) - within, across, controls):
            return self._repeated(old), ONE_STATE
        is_old, first = np.isin(ids, old), self._before[0].of_rank(min(after.ranks))[:_SAME_START]
        starts_over = len(old) and _distinct(first) >= _FEWEST_DISTINCT and np.array_equal(first, new[0][: len(first)])
        if not is_beyond_chance(int(is_old.sum()), len(old) * len(ids), controls):
            return [], None
        if starts_over:
            return self._repeated(old), STARTS_OVER
        own = np.isin(new[0], old)
        fresh, stale = np.flatnonzero(~own), np.flatnonzero(own)
        # A stream that cycles repeats itself once it has given all, and then has nothing new.
        if known.is_stream and not known.unbroken and not (len(fresh) and len(stale) and 2 * stale[0] < fresh[-1]):
            return [], None
        is_behind = len(stale) and stale[-1] < len(stale) + self._slack() and len(stale) < len(own)
        return self._repeated(old), BEHIND if is_behind else NEW_ORDER

    def _repeated(self, old: np.ndarray) -> list[int]:
        """Each sample after the resume that has come before: its index, or the position at which it first came."""
        ids = joined([old, _all([self._after])])
        _, firsts, which = np.unique(ids, return_index=True, return_inverse=True)
        again = np.flatnonzero(firsts[which] < np.arange(len(ids)))
        again = again[again >= len(old)]
        return [int(one) for one in (firsts[which][again] if self._known.is_stream else ids[again])]

    def _lost(self, epoch: int, *, has_repeats: bool) -> tuple[list[int], int | None]:
        """The samples that an epoch lacks, as far as they can be named, and their number."""
        known, reference = self._known, self._reference(epoch)
        ids = _all(part for part in self._parts if part.epoch == epoch)
        is_skipped = not len(ids) and epoch < self._parts[-1].epoch
        size = known.population if reference is None else _distinct(reference)
        if size is None or known.draws or not known.is_whole or epoch > max(self._last, self._epoch):
            return [], None
        # A loop may cut an epoch short on purpose. One that has had as many samples as a whole one was not.
        if not (epoch in known.ran_out or is_skipped or (has_repeats and len(ids) >= size - self._slack())):
            return [], 0 if len(ids) >= size - (self._slack() if reference is None else 0) else None
        count = size - _distinct(ids)
        expected = np.arange(size, dtype=np.uint64) if reference is None else reference
        is_missing = ~np.isin(expected, ids)
        is_same_order = bool(known.unbroken) and epoch == self._epoch and self._is_stable
        if is_same_order and _is_among(self._old, expected) and (known.is_stream or known.population):
            count = max(count, int(is_missing.sum()))
        is_exact = reference is not None and not (known.is_stream and (known.readers > 1 or not self._is_stable))
        # A stream that filters at random has epochs of unlike lengths, and of unlike samples.
        is_comparable = known.population or known.unbroken or not len(ids) or np.isin(ids, expected).all()
        if count <= (0 if is_exact and not is_same_order else self._slack()) and not (has_repeats and count > 0):
            return [], 0
        if not (is_comparable or has_repeats):
            return [], None
        named = np.flatnonzero(is_missing) if known.is_stream else expected[is_missing]
        return [int(one) for one in named] if len(named) == count else [], count

    def _excess(self, reference: np.ndarray | None) -> int:
        """How many samples too many the epoch had, if that is as many as came before the resume."""
        known = self._known
        if (
            reference is None
            or known.draws
            or not known.is_whole
            or not known.ran_out >= {*self._references, self._epoch}
        ):
            return 0
        excess = len(_all(part for part in self._parts if part.epoch == self._epoch)) - len(reference)
        return excess if excess > self._slack() and abs(excess - len(self._old)) <= self._slack() else 0

    def _is_foreign(self, reference: np.ndarray) -> bool:
        """Whether the samples after the resume are others than any unbroken epoch has, as rows that are cut anew."""
        new = _all([self._after])
        is_whole_epoch = self._epoch in self._known.ran_out or not self._known.unbroken
        is_other = len(new) >= _SAME_START and np.isin(new, reference).mean() < 1 - _STABLE
        return bool(self._known.is_stream and is_whole_epoch and is_other and _is_among(self._old, reference))

    def _cause_of_loss(self, reference: np.ndarray | None) -> int:
        if not self._known.is_stream:
            expected = _NOTHING if reference is None else reference
            is_short = len(self._old) + len(_all([self._after])) < len(expected) or not self._known.unbroken
            return AHEAD if is_short else NEW_ORDER
        return REST if reference is not None and self._is_foreign(reference) else BUFFER


def outcomes_of(parts: Sequence[Part], known: Known) -> list[tuple[int, Outcome]]:
    """The step and the outcome of each resume. Ranks that share their samples, as parts of one model, count once."""
    firsts = {rank: parts[0].of_rank(rank).tobytes() for rank in parts[0].ranks} if parts else {}
    twins = firsts.keys() - set({data: rank for rank, data in sorted(firsts.items(), reverse=True)}.values())
    shift = np.uint64(32 if known.is_stream and by_name([_all(parts[:1])]) else 0)
    parts = [
        Part(
            one.epoch,
            one.step,
            one.is_resumed,
            {rank: [ids >> shift for ids in some] for rank, some in sorted(one.ranks.items()) if rank not in twins},
        )
        for one in parts
    ]
    known = known._replace(unbroken={epoch: ids >> shift for epoch, ids in known.unbroken.items()})
    return [(part.step, Resume(parts, at, known).judge()) for at, part in enumerate(parts) if at and part.is_resumed]
