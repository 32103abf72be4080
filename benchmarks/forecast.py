"""The profile's predictions, against real reruns."""

from __future__ import annotations

import statistics
import time
from itertools import pairwise
from typing import Any

from torchvision import transforms as T

import datafetch
from benchmarks.overhead import jpeg_loader, ops


def _remote(image: Any) -> Any:
    time.sleep(0.008)
    return image


def _period(loader: Any, step: float) -> float:
    """Seconds a batch, once the workers have started. The step sleeps, as a host does while a GPU works."""
    marks = []
    for _ in loader:
        time.sleep(step)
        marks.append(time.perf_counter())
    # Workers deliver in waves, so whole waves are timed.
    wave = max(1, loader.num_workers)
    marks = marks[wave - 1 :: wave]
    return statistics.fmean(b - a for a, b in pairwise(marks)) / wave


def forecast() -> None:
    print("\nPredicted and real speed-ups, with a step of 30 ms:")
    for name, slow, workers in (
        ("CPU-bound", T.ColorJitter(0.4, 0.4, 0.4, 0.1), 0),
        ("I/O-bound", _remote, 0),
        ("I/O-bound", _remote, 2),
    ):
        steps = [ops()[0], slow, *ops()[1:]]
        loader = datafetch.wrap(jpeg_loader(workers, steps, 512))
        with loader.data_fetcher.enable("light"):
            before = _period(loader, 0.03)
        for change, predicted in loader.data_fetcher.capture.profile().speedups.items():
            if change.startswith("without"):
                rerun = jpeg_loader(workers, None, 512)
            else:
                rerun = jpeg_loader(int(change.partition("=")[2]), steps, 1024)
            real = before / _period(rerun, 0.03)
            print(
                f"  {name}, {workers} workers, {change}: {predicted:.2f}x predicted, {real:.2f}x real, error "
                f"{predicted / real - 1:+.0%}"
            )
