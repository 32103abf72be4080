"""What a scan costs for each further sample, and how its time and memory grow with the data."""

from __future__ import annotations

import gc
import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import datafetch
from benchmarks.auto import Crops
from benchmarks.measure import cpu_seconds, drain
from benchmarks.memory import peak_mib
from benchmarks.overhead import jpeg_loader, photos

_PHOTOS = 4096


class InlinePhotos(Dataset[tuple[torch.Tensor, int]]):
    """The JPEG job with its work written out in `__getitem__`."""

    def __init__(self) -> None:
        self.paths = sorted(photos(_PHOTOS).rglob("*.jpg"))
        self.mean, self.std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        image = Image.open(path).convert("RGB")
        left, top = torch.randint(100, (2,)).tolist()
        image = image.crop((left, top, left + 360, top + 270))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        if torch.rand(1) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        pixels = pixels / 255
        pixels = (pixels - self.mean) / self.std
        return pixels, len(path.parent.name) % 4


def _tokens() -> DataLoader[Any]:
    """Rows of 384 to 511 token ids, which transformers pads and labels."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{at}": at for at in range(50_000)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0")
    generator = np.random.default_rng(0)
    lengths = generator.integers(384, 512, 20_000)
    rows: Any = [{"input_ids": generator.integers(1, 50_000, length).tolist()} for length in lengths]
    return DataLoader(rows, 16, True, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))


def _rows(count: int) -> TensorDataset:
    return TensorDataset(torch.randn(count, 32), torch.randint(10, (count,)))


_JOBS: dict[str, Callable[[], DataLoader[Any]]] = {
    "JPEG": lambda: jpeg_loader(0, count=_PHOTOS),
    "JPEG, 2 workers": lambda: jpeg_loader(2, count=_PHOTOS),
    "inline JPEG": lambda: DataLoader(InlinePhotos(), 32, True),
    "32 px images": lambda: DataLoader(Crops(30_000), 128, True),
    "token ids": _tokens,
    "tensors": lambda: DataLoader(_rows(200_000), 256, True),
}


def scan_cost() -> None:
    """A scan of the first quarter is taken off a scan of everything, which leaves the cost of the other samples."""
    print("\nA scan and its check, against a bare pass:")
    datafetch.scan(DataLoader(_rows(64), 8)).check()
    for name, make in _JOBS.items():
        further, whole = _ratios(make())
        print(f"  {name}: {further:.1f}× for each further sample, {whole:.1f}× in all", flush=True)


def _ratios(loader: DataLoader[Any]) -> tuple[float, float]:
    gc.collect()
    gc.freeze()
    before = cpu_seconds(lambda: drain(loader))
    quarter = cpu_seconds(lambda: datafetch.scan(loader, batches=len(loader) // 4).check())
    whole = cpu_seconds(lambda: datafetch.scan(loader).check())
    bare = (before + cpu_seconds(lambda: drain(loader))) / 2
    gc.unfreeze()
    return (whole - quarter) / 0.75 / bare, whole / bare


def _growth(kind: str, samples: int) -> tuple[float, float]:
    """CPU seconds, and the MiB by which the scan raises the process's peak."""
    torch.set_num_threads(1)
    dataset, size = (jpeg_loader(0, count=samples).dataset, 32) if kind == "JPEGs" else (_rows(samples), 256)
    train, val = random_split(dataset, [0.75, 0.25], torch.Generator().manual_seed(0))
    source = {"train": DataLoader(train, size, shuffle=True), "val": DataLoader(val, size)}
    before = peak_mib()
    return cpu_seconds(lambda: datafetch.scan(source).check()), peak_mib() - before


def scan_growth() -> None:
    """The photos are crops of four originals, so the search for near twins across the splits has much to find."""
    print("\nA scan of two splits, and its check:")
    for kind, samples in (("rows", 100_000), ("rows", 1_000_000), ("JPEGs", 5000), ("JPEGs", 50_000)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, mib = pool.apply(_growth, (kind, samples))
        print(f"  {samples:>9,} {kind}: {seconds:.1f} CPU s, {mib:.0f} MiB more at the peak", flush=True)
