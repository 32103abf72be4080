"""What recording costs the JPEG job, batch by batch. Short runs pair closely, so a shared machine's drift cancels."""

from __future__ import annotations

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from benchmarks.measure import compare, report, timed_rounds
from benchmarks.overhead import ROUNDS, assert_recording, jpeg_loader, levels, ops, photos, seeded

# A process is a little faster or slower for life, by where its memory fell. So several share the rounds.
_PROCESSES = 4


class _Photos(ImageFolder):
    def __getitem__(self, index: int) -> Any:
        # Every batch crops alike, in a worker too, so that every run has the same work to do.
        if not index:
            torch.default_generator.manual_seed(0)
        return super().__getitem__(index)


class Epoch:
    """One long epoch. A run takes a batch from each worker, and lasts until they have made up for it."""

    def __init__(self, stack: ExitStack, workers: int, level: str | None, *, varied: bool, **options: Any) -> None:
        dataset = _Photos(photos(varied=varied), T.Compose(ops()))
        sampler = [at * 8 % 255 for at in range(32)] * 10_000
        self.loader: Any = DataLoader(dataset, 32, sampler=sampler, num_workers=workers)
        if level != "bare":
            self.loader = datafetch.wrap(self.loader)
            stack.enter_context(self.loader.data_fetcher.enable(level or "light", **options))
            stack.callback(assert_recording, self.loader)
            self.loader.data_fetcher.enabled = level is not None
        self._runs = 0

    def __call__(self) -> float:
        # Workers, too, are replaced now and then.
        if not self._runs or (self.loader.num_workers and self._runs % 15 == 0):
            self._batches = iter(self.loader)
            # Linux's id of another process's CPU clock.
            self._clocks = [~worker.pid << 3 | 2 for worker in getattr(self._batches, "_workers", ())]
            self._run()
        self._runs += 1
        return self._run()

    def _run(self) -> float:
        theirs, began = self._of_workers(), time.process_time()
        for _ in range(len(self._clocks) or 1):
            next(self._batches)
        ours, seen = time.process_time() - began, None
        while self._clocks and seen != (seen := self._of_workers()):
            time.sleep(0.02)
        return ours + self._of_workers() - theirs

    def _of_workers(self) -> float:
        return sum(map(time.clock_gettime, self._clocks))


def _rounds(workers: int, variants: dict[str, Any], varied: bool, rounds: int, seed: int) -> dict[str, list[float]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    variants = {"bare": ("bare", {}), "bare again (noise floor)": ("bare", {}), **variants}
    with ExitStack() as stack:
        jobs = {name: Epoch(stack, workers, level, varied=varied, **more) for name, (level, more) in variants.items()}
        return timed_rounds(jobs, rounds, seed)


def _compare(title: str, workers: int, rounds: int, variants: dict[str, Any], *, varied: bool = False) -> None:
    times: dict[str, list[float]] = {}
    for seed in range(_PROCESSES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(_rounds, workers, variants, varied, rounds // _PROCESSES, seed).result()
        times = {name: times.get(name, []) + seconds for name, seconds in found.items()}
    report(title, times)


def jpeg() -> None:
    variants = {"wrapped, disabled": (None, {}), "light": ("light", {}), "stats": ("stats", {})}
    _compare("JPEG, 0 workers", 0, 50 * ROUNDS, variants)
    _compare("JPEG, 2 workers", 2, 25 * ROUNDS, variants)


def harder() -> None:
    _compare("JPEG, 0 workers, budget spent", 0, 20 * ROUNDS, {"light": ("light", {"budget": 0})})
    variants = {"light": ("light", {}), "stats": ("stats", {})}
    _compare("JPEG, 0 workers, photos of many sizes", 0, 20 * ROUNDS, variants, varied=True)
    loader = jpeg_loader(2)
    compare("JPEG, 2 workers, whole epochs of 8 batches", seeded(loader), levels(loader, "light", "stats"), 2 * ROUNDS)
