"""Paired, interleaved measurements."""

from __future__ import annotations

import random
import resource
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

Job = Callable[[], Any]


def drain(batches: Iterable[Any]) -> int:
    return sum(1 for _ in batches)


def cpu_seconds(job: Job) -> float:
    """Of this process and of the workers that ended meanwhile."""

    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    began = now()
    job()
    return now() - began


def wall_seconds(job: Job) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def compare(title: str, bare: Job, jobs: dict[str, Job], rounds: int, measure: Any = cpu_seconds) -> None:
    """Each round runs every job once, in a new order. A figure is the median ratio to the round's bare run."""
    jobs, order = {"": bare, "bare again (noise floor)": bare, **jobs}, random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in jobs}
    bare()
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            times[name].append(measure(jobs[name]))
    base = times.pop("")
    print(f"\n{title}: bare {statistics.median(base):.3f} CPU s, {rounds} rounds")
    # By the sign test, the true median lies between the ratios of these ranks 19 times in 20.
    rank = max(0, round(rounds / 2 - 0.98 * rounds**0.5) - 1)
    for name, seconds in times.items():
        ratios = sorted(one / other for one, other in zip(seconds, base, strict=True))
        spread = f"{'95%' if rounds > 5 else 'range'}: {ratios[rank]:.3f} to {ratios[-1 - rank]:.3f}"
        print(f"  {name:<34} {statistics.median(ratios):6.3f}x   ({spread})", flush=True)
