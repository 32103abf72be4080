"""Datasets, ops and comparisons for the tests. Spawned workers import this, so it stays clear of Lightning."""

import io
import os
import random
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from torch.utils.data import Dataset, IterableDataset, get_worker_info

ROOT = Path(__file__).parent.parent


def seed(value=0):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def generator_states():
    numpy = np.random.get_state()
    return torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2:], random.getstate()


def same(one, other):
    """Bit for bit, and of the same type."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and same(one.detach().cpu().numpy().copy(), other.detach().cpu().numpy().copy())
    if isinstance(one, np.ndarray):
        return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())
    if isinstance(one, Mapping):
        return list(one.keys()) == list(other.keys()) and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other


def printed(result, width=80):
    file = io.StringIO()
    Console(file=file, width=width).print(result)
    return file.getvalue()


def ops_of(capture, **filters):
    return [record.op for record in capture.select(**filters).records if record.op]


def outputs(capture, stage, **filters):
    return list(capture.select(stage=stage, op=None, **filters).records)


def python(*arguments, cwd=ROOT, env=None, timeout=240, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "80", **(env or {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout, **options)


class Chain:
    """A user's own container."""

    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


class Noise:
    """Draws from all three global generators and from one of its own."""

    def __init__(self, scale=0.1):
        self.scale, self.rng = scale, np.random.default_rng(7)

    def __call__(self, value):
        drawn = np.random.rand() + random.random() + self.rng.random() + torch.rand(()).item()
        return value + torch.tensor([0.0, self.scale * drawn])


def double_in_place(value):
    return value.mul_(torch.tensor([1.0, 2.0]))


class Numbers(Dataset):
    """Sample i is ([i, 1], i); the ops here leave the first number alone."""

    def __init__(self, size=12, transform=None):
        self.size, self.transform, self.offset = size, transform, 0.0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        value = torch.tensor([float(index), 1.0 + self.offset])
        return (self.transform(value) if self.transform else value), index


class Stream(IterableDataset):
    def __init__(self, size=12, transform=None):
        self.rows, self.transform = range(size), transform

    def __iter__(self):
        worker = get_worker_info()
        for index in self.rows[worker.id :: worker.num_workers] if worker else self.rows:
            value = torch.tensor([float(index), 1.0])
            yield (self.transform(value) if self.transform else value), index


class Items(Dataset):
    def __init__(self, items, transform=None):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index]) if self.transform else self.items[index]


def noisy():
    return Chain(Noise(), double_in_place)


class Batches:
    """An iterable of batches that is no `DataLoader`."""

    def __iter__(self):
        return iter(torch.arange(4).reshape(2, 2))
