"""Ranks, merging, and the pipe from another program."""

from __future__ import annotations

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader

import datafetch
from benchmarks.measure import drain, wall_seconds
from benchmarks.overhead import jpeg_loader

_COUNT, _BYTES = 2000, 1_000_000
_PRODUCER = f"""
import numpy as np
from datafetch.producer import Producer
array = np.zeros({_BYTES}, "uint8")
with Producer() as out:
    for at in range({_COUNT} + 1):
        out.send(str(at), input=array)
"""
_RAW = f"""
import sys
data = bytes({_BYTES})
for _ in range({_COUNT} + 1):
    sys.stdout.buffer.write(data)
"""


def ranks() -> None:
    loader = jpeg_loader(0, None, 4096)

    def seconds(devices: int) -> float:
        return wall_seconds(lambda: datafetch.scan(loader, "test", fabric=datafetch.FabricConfig(devices=devices)))

    print("\nScan of 4,096 JPEGs:")
    for _ in range(3):
        one, two = seconds(1), seconds(2)
        print(f"  {one:.1f} s on 1 rank, {two:.1f} s on 2: {one / two:.2f}x", flush=True)


def merge() -> None:
    capture = datafetch.scan(DataLoader(range(2048), 32))
    store = capture._selection.store
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(64):
            store.logs = [
                dataclasses.replace(log, origin=log.origin._replace(rank=rank), values={}) for log in store.logs
            ]
            datafetch.Capture(store).save(Path(folder) / f"{rank}.db")
        paths = list(Path(folder).iterdir())
        seconds = wall_seconds(lambda: len(datafetch.load(*paths).records))
        print(f"\nMerging 64 ranks' files, {len(datafetch.load(*paths).records):,} records: {seconds:.2f} s")


def _raw_seconds() -> float:
    with subprocess.Popen([sys.executable, "-c", _RAW], stdout=subprocess.PIPE, pipesize=1 << 20) as child:
        assert child.stdout
        read, buffer = child.stdout.readinto, bytearray(_BYTES)
        read(buffer)
        return wall_seconds(lambda: [read(buffer) for _ in range(_COUNT)])


def _framed_seconds() -> float:
    samples = iter(datafetch.ProcessInput("train", [sys.executable, "-c", _PRODUCER], cwd=os.getcwd()))
    next(samples)
    return wall_seconds(lambda: drain(next(samples) for _ in range(_COUNT)))


def pipe() -> None:
    pairs = [(_raw_seconds(), _framed_seconds()) for _ in range(5)]
    raw, framed = (_COUNT * _BYTES / 1e9 / statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"\n1 MB arrays from another program: {framed:.2f} GB/s, against {raw:.2f} GB/s of raw bytes: "
        f"{framed / raw:.2f}"
    )
