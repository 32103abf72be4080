"""Say whether a loop waits for data, and predict its speed without the slowest op or with more workers."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from datafetch.records.incidents import STALL, WORKER_DEATH, WORKER_MEMORY, Incident
from datafetch.records.log import BatchLog, Timing

# A loop that waits for less than this share of its time has little to gain.
_WAITS = 0.1
_MOST_WORKERS = 16
# About what it costs, in seconds, to pass even a tiny batch from a worker.
_HANDOVER = 1e-3
# The advice is the smallest number of workers that comes within this factor of the best.
_NEAR_BEST = 1.05
# A smaller gain is within the error of the prediction.
_WORTH_ADVISING = 1.15
# The cores are called busy once loading spends this share of its time waiting for one.
_BUSY = 0.2
# A rank straggles if its batches take this many times as long as the others', and this many seconds more.
_STRAGGLES, _STRAGGLES_BY = 1.3, 2e-3
# One wait is a hang if it lasts this many seconds, and longer than those for all the other batches, at least so many.
_HANG, _BATCHES_BESIDE_A_HANG = 2.0, 8
_AGAINST_WORKERS = {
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

    @property
    def cores(self) -> int:
        return max(1, int(self.facts.get("cores", 1)))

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
    def on_core(self) -> float:
        """The part of `making` that needs a core: running on one, or waiting for one. The rest is I/O."""
        return max(0.0, self.mean("cpu") + self.mean("queued") - self.mean("ours"))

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

    def period_without(self, share: float) -> float:
        """Predict the period if a batch took `share` less time to make."""
        if not self.workers:
            return self.period - share * self.making
        return max(self.mean("step"), self.period * (1 - share))

    def period_with(self, workers: int) -> float:
        """Predict the period with this many workers. They overlap the loop and each other until all cores are busy."""
        # The step competes for cores as the loading does, so it waits for them in the same proportion.
        stretch = 1 + self.mean("queued") / max(self.mean("cpu"), 1e-9)
        step_on_core = max(self.mean("step_cpu"), min(self.mean("step"), self.mean("step_cpu") * stretch))
        all_cores_busy = (self.on_core + _HANDOVER + step_on_core) / self.cores
        return max(self.mean("step"), (self.making + _HANDOVER) / workers, all_cores_busy)

    def best_workers(self) -> int | None:
        """Return the number of workers to advise, or `None` if more than there are would not help."""
        # There is room for more workers than cores only as far as they wait for I/O.
        fill_the_cores = round(self.cores * (self.making + _HANDOVER) / (self.on_core + _HANDOVER))
        most = min(max(self.cores, fill_the_cores), max(_MOST_WORKERS, 2 * self.workers))
        periods = {workers: self.period_with(workers) for workers in range(self.workers + 1, most + 1)}
        best = next((count for count, period in periods.items() if period <= _NEAR_BEST * min(periods.values())), None)
        return best if best and self.period / periods[best] >= _WORTH_ADVISING else None


def verdict_of(
    paces: dict[tuple[str, int | None, int], Pace],
    rows: list[tuple[str, str, str, float]],
    incidents: Sequence[Incident] = (),
) -> tuple[str, dict[str, float], int | None]:
    """Return the verdict, the speed-ups that it names, and the rank that straggles.

    `paces` is keyed by split, loader and rank. `rows` has the split, op, stage and seconds of each op, slowest first.
    """
    if not paces:
        return "Nothing was timed: no batch was recorded.", {}, None
    key, pace = max(paces.items(), key=lambda pair: (pair[1].split == "train", pair[1].waited))
    if pace.facts.get("no_loader"):
        return "The loop has no DataLoader, so its indices, files and time of loading are not known.", {}, None
    mine = [row for row in rows if row[0] == pace.split and "on_device" not in row[2] and row[2] != "transfer"]
    top, share = (mine[0][1], mine[0][3] / (sum(row[3] for row in mine) or 1)) if mine else (None, 0.0)
    blame = f" {top} takes {share:.0%} of the loading." if top and pace.samples else ""
    straggler, lag = _straggler({rank: one for (*loader, rank), one in paces.items() if tuple(loader) == key[:2]})
    codes = {one.code for one in incidents if one.origin[:2] == key[:2]}
    # Means say nothing of a hang, and no number of workers gets the loop past one.
    if STALL in codes:
        return f"The {pace.split} loader stalled (see stall), so nothing is predicted from its times.", {}, straggler
    if pace.hang:
        verdict = f"One {pace.split} batch took {pace.hang:,.0f} s to come, which is most of all the waiting."
        return f"{verdict} Find what held it up: a lower `stall` names the sample and the line.", {}, straggler
    if not pace.steady:
        return f"Too few batches to tell whether the loop waits.{blame}{lag}", {}, straggler
    waits, speedups = pace.waited / (pace.looped or 1), {}
    if pace.facts.get("rehearsal"):
        rate = pace.samples / len(pace.early + pace.steady) / pace.period
        verdict = (
            f"No model ran. The {pace.split} loader gives {rate:,.0f} samples a second, so a step under "
            f"{pace.period * 1000:.3g} ms would wait."
        )
    elif waits < _WAITS:
        return (
            f"Data is not the bottleneck: the {pace.split} loop waits for it {waits:.0%} of the time.{lag}",
            {},
            straggler,
        )
    else:
        verdict = f"The {pace.split} loop waits for data {waits:.0%} of the time."
    if blame and top:
        speedups[f"without {top}"] = gain = pace.period / max(pace.period_without(share), pace.period / 100)
        verdict += f"{blame[:-1]}; without it, expect up to {gain:.1f}× the speed."
    if against := next((text for code, text in _AGAINST_WORKERS.items() if code in codes), None):
        verdict += against
    elif pace.samples and (workers := pace.best_workers()):
        speedups[f"num_workers={workers}"] = gain = pace.period / pace.period_with(workers)
        verdict += f" With num_workers={workers}, expect up to {gain:.1f}×"
        # Only Linux tells waiting for a core from waiting for I/O.
        is_unsure = workers > pace.cores and all(timing.queued is None for timing in pace.steady)
        verdict += ", if no other program was using the cores." if is_unsure else "."
    elif pace.samples:
        verdict += " More workers would not help."
    if (queued := pace.mean("queued") / max(pace.mean("making"), 1e-9)) >= _BUSY:
        verdict += f" The cores are busy: loading spends {queued:.0%} of its time waiting for one."
    if speedups and not pace.facts.get("rehearsal"):
        verdict += _bound(pace, max(speedups.values()))
    return verdict + lag, speedups, straggler


def _bound(pace: Pace, gain: float) -> str:
    """Say what the best gain assumes. A device that runs asynchronously works unseen while the host waits for data."""
    return (
        f" Gains are upper bounds, as steps are timed on the host: a GPU that needs over "
        f"{pace.period / gain * 1000:,.1f} ms a step gains less."
    )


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
