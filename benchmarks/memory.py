"""Memory and rate over long runs. Each runs in a process of its own, for its own peak."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, RandomSampler

import datafetch
from benchmarks.measure import drain, wall_seconds
from benchmarks.overhead import jpeg_loader


def peak_mib() -> float:
    # Not getrusage, whose peak a process inherits from its parent.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _peak(samples: int) -> float:
    torch.set_num_threads(1)
    dataset = jpeg_loader(0).dataset
    loader = datafetch.wrap(DataLoader(dataset, 32, sampler=RandomSampler(range(256), True, samples)))
    with loader.data_fetcher.enable():
        drain(loader)
    return peak_mib()


def peak() -> None:
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        small, large = pool.map(_peak, [512, 5120], 1)
    print(
        f"\nPeak memory, default enable(): {small:.0f} MiB for 512 JPEGs, {large:.0f} MiB for 5,120: "
        f"{large / small:.3f}x"
    )


def million() -> None:
    # In this process, growth could hide in memory that earlier parts have freed.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_million)


def _million() -> None:
    print("\nA million samples at level light, with a budget of 16 MiB:")
    loader: Any = datafetch.wrap(DataLoader(range(1_000_000), 100))
    with loader.data_fetcher.enable("light", budget="16MiB"):
        began = time.perf_counter()
        for number, _ in enumerate(loader, 1):
            if number % 2000 == 0:
                rate, began = 200_000 / (time.perf_counter() - began), time.perf_counter()
                print(
                    f"  {number * 100:>9,}: {rate:7,.0f} samples/s, "
                    f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB",
                    flush=True,
                )


def files() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.db"
        loader: Any = datafetch.wrap(DataLoader(range(500_000), 100))
        with loader.data_fetcher.enable("light", budget="1MiB", to=path):
            drain(loader)
        seconds, count = wall_seconds(lambda: datafetch.load(path).records[-1]), len(datafetch.load(path).records)
        print(
            f"\nOpening a file of {count:,} records ({path.stat().st_size / 1e6:.0f} MB) and reading the last: "
            f"{seconds:.2f} s"
        )
