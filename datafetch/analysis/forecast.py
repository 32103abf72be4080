"""How fast a loop runs, and how fast it would without its top op or with more workers."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any

from datafetch.records.log import BatchLog, Timing

# A loop that waits less than this has little to gain.
_WAITS = 0.1
_MOST_WORKERS = 16
# About what it costs to pass even a tiny batch from a worker.
_HANDOVER = 1e-3
_STRAGGLES = 1.3


@dataclass
class Pace:
    """One loader on one rank. Times are means for a batch, without our own work."""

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
        return self.mean("wait") * len(self.steady or self.early) + self.dropped_wait

    @property
    def looped(self) -> float:
        return self.waited + self.mean("step") * len(self.steady or self.early) + self.dropped_step

    @property
    def making(self) -> float:
        return max(self.mean("making") - self.mean("ours"), 1e-9)

    @property
    def period(self) -> float:
        return max(self.mean("wait") + self.mean("step"), 1e-9)

    def period_without(self, share: float) -> float:
        """With that share of the making of a batch gone."""
        if not self.workers:
            return self.period - share * self.making
        return max(self.mean("step"), self.period * (1 - share))

    def period_with(self, workers: int) -> float:
        """Workers overlap the loop and each other, until the processors are all busy."""
        cpu = max(0.0, self.mean("cpu") - self.mean("ours")) + _HANDOVER
        cores = max(1, self.facts.get("cores", 1))
        return max(self.mean("step"), (self.making + _HANDOVER) / workers, (cpu + self.mean("step_cpu")) / cores)


def verdict_of(
    paces: dict[tuple[str, int | None, int], Pace], rows: list[tuple[str, str, str, float]]
) -> tuple[str, dict[str, float], int | None]:
    """The verdict, the speed-ups that it names, and the rank that straggles. `rows` is slowest first."""
    if not paces:
        return "Nothing was timed: no batch was recorded.", {}, None
    key, pace = max(paces.items(), key=lambda pair: (pair[1].split == "train", pair[1].waited))
    mine = [row for row in rows if row[0] == pace.split and "on_device" not in row[2] and row[2] != "transfer"]
    top, share = (mine[0][1], mine[0][3] / (sum(row[3] for row in mine) or 1)) if mine else (None, 0.0)
    blame = f" {top} takes {share:.0%} of the loading." if top and pace.samples else ""
    straggler, lag = _straggler({rank: one for (*loader, rank), one in paces.items() if tuple(loader) == key[:2]})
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
        verdict += f"{blame[:-1]}; without it, expect {gain:.1f}× the speed."
    if pace.samples:
        periods = {
            workers: pace.period_with(workers)
            for workers in range(pace.workers + 1, max(_MOST_WORKERS, 2 * pace.workers) + 1)
        }
        workers = next(workers for workers, period in periods.items() if period <= 1.05 * min(periods.values()))
        if (gain := pace.period / periods[workers]) >= 1.15:
            speedups[f"num_workers={workers}"] = gain
            verdict += f" With num_workers={workers}, expect {gain:.1f}×."
        else:
            verdict += " More workers would not help."
    return verdict + lag, speedups, straggler


def _straggler(ranks: dict[int, Pace]) -> tuple[int | None, str]:
    if len(ranks) < 2:
        return None, ""
    times = {rank: pace.making for rank, pace in ranks.items()}
    slowest = max(times, key=lambda rank: times[rank])
    usual = statistics.median(time for rank, time in times.items() if rank != slowest)
    if times[slowest] < _STRAGGLES * usual or times[slowest] - usual < 2e-3:
        return None, ""
    return slowest, f" Rank {slowest} straggles: its batches take {times[slowest] / usual:.1f}× as long as the others'."
