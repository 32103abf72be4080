"""Paired, interleaved measurements."""

from __future__ import annotations

import functools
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


def _deeper(levels: int, job: Job) -> Any:
    # Through `map`, so that the C stack grows too.
    return next(map(_deeper, [levels - 1], [job])) if levels else job()


def timed_rounds(jobs: dict[str, Job], rounds: int, seed: int = 0) -> dict[str, list[float]]:
    """Each round runs every job once, in a new order. A job gives its own seconds.

    Where the stack happens to stand makes the same code a few percent faster or slower, so each run moves it.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    chance = random.Random(seed)
    for _ in range(rounds):
        for name in chance.sample(list(jobs), len(jobs)):
            times[name].append(_deeper(chance.randrange(64), jobs[name]))
    return times


def report(title: str, times: dict[str, list[float]]) -> None:
    """A figure is the median of the rounds' ratios to the first job."""
    (_, base), *others = times.items()
    print(f"\n{title}: bare {statistics.median(base):.3f} CPU s, {len(base)} rounds")
    # By the sign test, the true median lies between the ratios of these ranks 19 times in 20.
    rank = max(0, round(len(base) / 2 - 0.98 * len(base) ** 0.5) - 1)
    for name, seconds in others:
        ratios = sorted(one / other for one, other in zip(seconds, base, strict=True))
        spread = f"{'95%' if len(base) > 5 else 'range'}: {ratios[rank]:.3f} to {ratios[-1 - rank]:.3f}"
        print(f"  {name:<34} {statistics.median(ratios):6.3f}x   ({spread})", flush=True)


def compare(title: str, bare: Job, jobs: dict[str, Job], rounds: int) -> None:
    bare()
    jobs = {"bare": bare, "bare again (noise floor)": bare, **jobs}
    report(title, timed_rounds({name: functools.partial(cpu_seconds, job) for name, job in jobs.items()}, rounds))
