"""The gain that `tune` promises, against a real rerun with its settings."""

from __future__ import annotations

import os
import runpy
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader
from torchvision import transforms as T

import datafetch
from benchmarks.overhead import jpeg_loader, ops
from benchmarks.scans import _JOBS

_ROUNDS, _SECONDS_OF_A_ROUND = 5, 2.0


def _remote(image: Any) -> Any:
    time.sleep(0.008)
    return image


def _jobs() -> dict[str, Callable[[], Any]]:
    """`PIPELINES` may list files that each have a function `build`, in the place of the jobs here."""
    if files := os.environ.get("PIPELINES", "").split():
        return {os.path.basename(file): lambda file=file: runpy.run_path(file)["build"]() for file in files}
    return {
        "JPEG with ColorJitter": lambda: jpeg_loader(0, [T.ColorJitter(0.4, 0.4, 0.4, 0.1), *ops()], 512),
        "JPEG with a remote read": lambda: jpeg_loader(0, [_remote, *ops()], 1024),
        "tensors": _JOBS["tensors"],
    }


def _remade(loader: Any, settings: dict[str, Any]) -> Any:
    """A plain `DataLoader` over the same data, as a user would make it."""
    given = {name: getattr(loader, name) for name in ("num_workers", "persistent_workers", "worker_init_fn")}
    return DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn, **given | settings
    )


def _epoch(loader: Any) -> float:
    """The mean seconds of whole epochs."""
    began, epochs = time.perf_counter(), 0
    while time.perf_counter() - began < _SECONDS_OF_A_ROUND:
        deque(loader, maxlen=0)
        epochs += 1
    return (time.perf_counter() - began) / epochs


def tuning() -> None:
    print("\nPromised and real gains:")
    for name, build in _jobs().items():
        loader = build()
        loader = loader if isinstance(loader, DataLoader) else loader.train_dataloader()
        found = datafetch.tune(loader)
        before, after = _remade(loader, {}), _remade(loader, found.settings)
        gains = [_epoch(before) / _epoch(after) for _ in range(1 + _ROUNDS)][1:]
        real = statistics.median(gains)
        print(
            f"  {name}, {loader.num_workers} workers: {found.settings or 'no advice'}, {found.gain:.2f}× promised, "
            f"{real:.2f}× real ({min(gains):.2f} to {max(gains):.2f}), error {found.gain / real - 1:+.0%}",
            flush=True,
        )
