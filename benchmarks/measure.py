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


def compare(title: str, bare: Job, jobs: dict[str, Job], rounds: int) -> None:
    """Each round runs every job once, in a new order. A figure is the median ratio to the round's bare run."""
    jobs, order = {"": bare, "bare again (noise floor)": bare, **jobs}, random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in jobs}
    bare()
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            times[name].append(cpu_seconds(jobs[name]))
    base = times.pop("")
    print(f"\n{title}: bare {statistics.median(base):.3f} CPU s, {rounds} rounds")
    for name, seconds in times.items():
        low, middle, high = statistics.quantiles([one / other for one, other in zip(seconds, base, strict=True)], n=4)
        print(f"  {name:<34} {middle:6.3f}x   (quartiles {low:.3f} to {high:.3f})", flush=True)
