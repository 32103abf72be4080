"""Say how long a loop waited for data, and where the time went."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from datafetch.records.incidents import STALL, WORKER_DEATH, WORKER_MEMORY, Incident
from datafetch.records.log import BatchLog, Timing

# A loop that waits for less than this share of its time has little to gain.
_WAITS = 0.1
# The cores are called busy once loading spends this share of its time waiting for one.
_BUSY = 0.2
# A rank straggles if its batches take this many times as long as the others', and this many seconds more.
_STRAGGLES, _STRAGGLES_BY = 1.3, 2e-3
# One wait is a hang if it lasts this many seconds, and longer than those for all the other batches, at least so many.
_HANG, _BATCHES_BESIDE_A_HANG = 2.0, 8
_TUNE = " datafetch tune, or run --tune, measures which settings help."
_FIRST_TO_FIX = {
    WORKER_MEMORY: " Each worker's memory grows (see worker-memory), so fix that before you add any.",
    WORKER_DEATH: " A worker died (see worker-death), so fix that before you add any.",
}


@dataclass
class Pace:
    """The timings of one loader on one rank. Times are mean seconds for a batch, without datafetch's own work."""

    split: str
    facts: dict[str, Any]
    early: list[Timing] = field(default_factory=list)  # each worker's first batch of an epoch
    steady: list[Timing] = field(default_factory=list)
    samples: int = 0
    dropped_wait: float = 0.0
    dropped_step: float = 0.0

    def add(self, log: BatchLog) -> None:
        timing, self.samples = log.timing, self.samples + len(log.indices)
        if log.worker is None:
            timing = timing._replace(wait=max(0.0, timing.wait - timing.ours))
        is_early = timing.step is None or log.origin.batch < self.workers
        (self.early if is_early else self.steady).append(timing)

    @property
    def workers(self) -> int:
        return int(self.facts.get("workers", 0))

    def mean(self, name: str) -> float:
        return statistics.fmean(getattr(timing, name) or 0.0 for timing in self.steady or self.early)

    @property
    def waited(self) -> float:
        """The total time that the loop waited for batches."""
        return self.mean("wait") * len(self.steady or self.early) + self.dropped_wait

    @property
    def looped(self) -> float:
        """The total time of the loop, waiting included."""
        return self.waited + self.mean("step") * len(self.steady or self.early) + self.dropped_step

    @property
    def making(self) -> float:
        """The time that it takes to make a batch."""
        return max(self.mean("making") - self.mean("ours"), 1e-9)

    @property
    def period(self) -> float:
        """The time from one batch to the next."""
        return max(self.mean("wait") + self.mean("step"), 1e-9)

    @property
    def hang(self) -> float | None:
        """The one wait that outweighs all others, if there is such a one."""
        *others, longest = sorted(timing.wait for timing in self.steady) or [0.0]
        is_alone = len(others) >= _BATCHES_BESIDE_A_HANG * max(1, self.workers) and longest > sum(others)
        return longest if is_alone and longest >= _HANG else None


def verdict_of(
    paces: dict[tuple[str, int | None, int], Pace],
    rows: list[tuple[str, str, str, float]],
    incidents: Sequence[Incident] = (),
) -> tuple[str, int | None]:
    """Return the verdict, and the rank that straggles.

    `paces` is keyed by split, loader and rank. `rows` has the split, op, stage and seconds of each op, slowest first.
    """
    if not paces:
        return "Nothing was timed: no batch was recorded.", None
    key, pace = max(paces.items(), key=lambda pair: (pair[1].split == "train", pair[1].waited))
    if pace.facts.get("no_loader"):
        return "The loop has no DataLoader, so its indices, files and time of loading are not known.", None
    mine = [row for row in rows if row[0] == pace.split and "on_device" not in row[2] and row[2] != "transfer"]
    top, share = (mine[0][1], mine[0][3] / (sum(row[3] for row in mine) or 1)) if mine else (None, 0.0)
    blame = f" {top} takes {share:.0%} of the loading." if top and pace.samples else ""
    straggler, lag = _straggler({rank: one for (*loader, rank), one in paces.items() if tuple(loader) == key[:2]})
    codes = {one.code for one in incidents if one.origin[:2] == key[:2]}
    # Means say nothing of a hang.
    if STALL in codes:
        return f"The {pace.split} loader stalled (see stall), so its times say little.", straggler
    if pace.hang:
        verdict = f"One {pace.split} batch took {pace.hang:,.0f} s to come, which is most of all the waiting."
        return f"{verdict} Find what held it up: a lower `stall` names the sample and the line.", straggler
    if not pace.steady:
        return f"Too few batches to tell whether the loop waits.{blame}{lag}", straggler
    waits = pace.waited / (pace.looped or 1)
    if pace.facts.get("rehearsal"):
        rate = pace.samples / len(pace.early + pace.steady) / pace.period
        verdict = (
            f"No model ran. The {pace.split} loader gives {rate:,.0f} samples a second, so a step under "
            f"{pace.period * 1000:.3g} ms would wait."
        )
    elif waits < _WAITS:
        return (
            f"Data is not the bottleneck: the {pace.split} loop waits for it {waits:.0%} of the time.{lag}",
            straggler,
        )
    else:
        verdict = f"The {pace.split} loop waits for data {waits:.0%} of the time."
    verdict += blame
    if (queued := pace.mean("queued") / max(pace.mean("making"), 1e-9)) >= _BUSY:
        verdict += f" The cores are busy: loading spends {queued:.0%} of its time waiting for one."
    advice = next((text for code, text in _FIRST_TO_FIX.items() if code in codes), _TUNE)
    return verdict + lag + advice, straggler


def _straggler(ranks: dict[int, Pace]) -> tuple[int | None, str]:
    """Return the rank that makes its batches much more slowly than the others, and a sentence about it."""
    if len(ranks) < 2:
        return None, ""
    times = {rank: pace.making for rank, pace in ranks.items()}
    slowest = max(times, key=lambda rank: times[rank])
    usual = statistics.median(time for rank, time in times.items() if rank != slowest)
    if times[slowest] < _STRAGGLES * usual or times[slowest] - usual < _STRAGGLES_BY:
        return None, ""
    return slowest, f" Rank {slowest} straggles: its batches take {times[slowest] / usual:.1f}× as long as the others'."
