"""Level auto: its cost on pipelines with cheap ops, the size of its file, and a run of a million steps."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset
from torchvision import transforms as T

import datafetch
from benchmarks.measure import drain
from benchmarks.overhead import Sentences, assert_recording, jpeg_loader, photos

_SECONDS, _WARM_UP, _TURN = 30.0, 2.0, 0.02  # of CPU time


class Crops(Dataset[Any]):
    def __init__(self, count: int = 256) -> None:
        self.images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
        ops = [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]
        self.transform = T.Compose([Image.fromarray, *ops])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.images[index]), index % 10


class Albumented(Dataset[Any]):
    def __init__(self) -> None:
        import albumentations as A

        self.images = [np.array(Image.open(path).resize((192, 192))) for path in sorted(photos().rglob("*.jpg"))[::4]]
        ops = [A.RandomResizedCrop((128, 128)), A.HorizontalFlip(), A.RandomBrightnessContrast(), A.Normalize()]
        self.transform = A.Compose([*ops, A.ToTensorV2()])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return self.transform(image=self.images[index])["image"], index % 10


def _token_job() -> tuple[Any, int, Any]:
    """Sentences that are already tokenised, which transformers pads."""
    import tokenizers
    import transformers

    sentences = Sentences()
    model = tokenizers.models.WordLevel({"[PAD]": 0, **sentences.words}, "[PAD]")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), pad_token="[PAD]")
    rows = [{"input_ids": sentences[at].tolist(), "labels": at % 2} for at in range(len(sentences))]
    return rows, 32, transformers.DataCollatorWithPadding(tokenizer)


class Noise(Dataset[Any]):
    """Draws from all three global generators, so that each keyframe is new."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> Any:
        return torch.rand(()) + np.random.rand() + random.random()


def _seconds(batches: Iterator[Any], count: int) -> float:
    began = time.process_time()
    drain(islice(batches, count))
    return time.process_time() - began


def auto() -> None:
    """Totals, since a median would hide a cost that falls on few batches."""
    rows = [{f"column{at}": float(one) for at, one in enumerate(row)} for row in np.random.randn(5000, 20)]
    tensors = TensorDataset(torch.randn(50_000, 32), torch.randint(10, (50_000,)))
    jobs: dict[str, tuple[Any, int, Any]] = {
        "JPEG": (jpeg_loader(0).dataset, 32, None),
        "32 px images": (Crops(), 128, None),
        "albumentations": (Albumented(), 32, None),
        "token ids": _token_job(),
        "tensors": (tensors, 256, None),
        "rows": (rows, 256, None),
    }
    print("\nLevel auto with a file, without workers, in turns with a bare loader:")
    for name, (dataset, size, collate) in jobs.items():
        samplers = (RandomSampler(dataset, True, 10**9) for _ in range(2))
        bare, other = (DataLoader(dataset, size, sampler=sampler, collate_fn=collate) for sampler in samplers)
        loader: Any = datafetch.wrap(other)
        with tempfile.TemporaryDirectory() as folder, loader.data_fetcher.enable("auto", to=Path(folder) / "run.db"):
            streams, totals = [iter(bare), iter(loader)], np.zeros(2)
            while totals[1] < _WARM_UP:
                totals += [_seconds(stream, 1) for stream in streams]
            count, totals = max(1, round(8 * _TURN / _seconds(streams[0], 8))), np.zeros(2)
            gc.collect()
            gc.freeze()
            while totals.sum() < _SECONDS:
                for at in random.sample(range(2), 2):
                    totals[at] += _seconds(streams[at], count)
            gc.unfreeze()
        assert_recording(loader)
        print(f"  {name}: {totals[1] / totals[0]:.3f}×", flush=True)


class NoiseStream(IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(Noise().__getitem__, itertools.count())


def journal_size(batches: int = 4000) -> None:
    print(f"\nThe file of {batches:,} batches of 32 from 2 workers, with detail:")
    for dataset in (Noise(), NoiseStream()):
        sampler = RandomSampler(dataset, True) if isinstance(dataset, Noise) else None
        loader: Any = datafetch.wrap(DataLoader(dataset, 32, sampler=sampler, num_workers=2))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "run.db"
            with loader.data_fetcher.enable("auto", to=path):
                drain(islice(loader, batches))
            print(f"  {type(dataset).__name__}: {path.stat().st_size / 32 / batches:.1f} B a sample")


def million_steps() -> None:
    # In this process, growth could hide in memory that earlier parts have freed.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_million_steps, (int(os.environ.get("STEPS", 1_000_000)),))


def _million_steps(steps: int) -> None:
    print(f"\n{steps:,} steps of one sample at level auto, with a loss and a file:")
    loader: Any = datafetch.wrap(DataLoader(range(steps), 1))
    fetcher, weight = loader.data_fetcher, torch.ones((), requires_grad=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.db"
        with fetcher.enable("auto", to=path), fetcher.watch():
            for step, batch in enumerate(loader, 1):
                (weight * (1 + batch[0] % 7 / 70)).backward()
                if step % (steps // 5) == 0:
                    print(f"  {step:>9,}: {psutil.Process().memory_info().rss / 2**20:.0f} MiB", flush=True)
            ended = time.perf_counter()
        print(f"The report took {time.perf_counter() - ended:.1f} s. The file has {path.stat().st_size / 1e6:.0f} MB.")
