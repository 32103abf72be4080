"""What recording costs, against a bare DataLoader and against its peers."""

from __future__ import annotations

import functools
import os
import pydoc_data.topics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage import data as bundled
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from benchmarks.measure import Job, compare, drain

ROUNDS = int(os.environ.get("ROUNDS", "6"))
_FOLDER = tempfile.TemporaryDirectory(prefix="datafetch-bench-")


@functools.cache
def _original(name: str) -> np.ndarray:
    return getattr(bundled, name)()


def photos(count: int = 256, *, varied: bool = False) -> Path:
    """JPEGs of 500×375, ImageNet's usual size, or each a little smaller, cut from scikit-image's photos."""
    root, generator = Path(_FOLDER.name) / f"{count}-{varied}", np.random.default_rng(0)
    for at in range(0 if root.exists() else count):
        name = ("astronaut", "coffee", "rocket", "immunohistochemistry")[at % 4]
        photo = _original(name)
        top, left = generator.integers(len(photo) - 375), generator.integers(photo.shape[1] - 500)
        (root / name).mkdir(parents=True, exist_ok=True)
        height, width = (375 - at % 16, 500 - at // 16 % 64) if varied else (375, 500)
        Image.fromarray(photo[top : top + height, left : left + width]).save(root / name / f"{at}.jpg", quality=90)
    return root


def ops() -> list[Any]:
    return [
        T.RandomResizedCrop(224),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]


def jpeg_loader(workers: int, steps: list[Any] | None = None, count: int = 256) -> DataLoader[Any]:
    return DataLoader(ImageFolder(photos(count), T.Compose(steps or ops())), 32, shuffle=True, num_workers=workers)


def seeded(loader: Any) -> Job:
    """Every run crops alike, so that every run has the same work to do."""
    return lambda: (torch.manual_seed(0), drain(loader))


def assert_recording(loader: Any) -> None:
    """A recorder that has given up costs nothing."""
    if notes := loader.data_fetcher._session.store.run.notes:
        raise RuntimeError(f"The figures would be false: {' '.join(notes)}")


def at_level(loader: Any, level: str | None) -> Job:
    wrapped = datafetch.wrap(loader)

    def job() -> None:
        wrapped.data_fetcher.reset()
        with wrapped.data_fetcher.enable(level or "light"):
            wrapped.data_fetcher.enabled = level is not None
            seeded(wrapped)()
        assert_recording(wrapped)

    return job


def levels(loader: Any, *names: str) -> dict[str, Job]:
    return {"wrapped, disabled": at_level(loader, None), **{name: at_level(loader, name) for name in names}}


def heavy() -> None:
    for workers in (0, 2):
        loader = jpeg_loader(workers)
        compare(f"JPEG, {workers} workers", seeded(loader), {"values": at_level(loader, "values")}, 3)


def tiny() -> None:
    for workers, count in ((0, 200_000), (2, 20_000)):
        loader = DataLoader(range(count), 32, num_workers=workers)
        module = datafetch.DataModule(None, datafetch.Input("val", range(count)), batch_size=32, num_workers=workers)
        jobs = levels(loader) | {"Input and DataModule, disabled": seeded(module.val_dataloader())}
        jobs |= {} if workers else _flash_tiny()
        compare(f"range({count:_}), {workers} workers", seeded(loader), jobs, 4 * ROUNDS)


class Sentences(Dataset[torch.Tensor]):
    def __init__(self) -> None:
        self.lines = [line for line in " ".join(pydoc_data.topics.topics.values()).split(". ") if line.strip()][:2048]
        self.words = {
            word: at
            for at, word in enumerate(sorted({word for line in self.lines for word in line.lower().split()}), 1)
        }
        self.transform = T.Compose([str.lower, str.split, self.look_up, torch.tensor])

    def look_up(self, words: list[str]) -> list[int]:
        return [self.words[word] for word in words[:128]]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.lines[index])


def text() -> None:
    for workers in (0, 2):
        loader = DataLoader(Sentences(), 32, shuffle=True, num_workers=workers, collate_fn=pad_sequence)
        jobs = levels(loader, "light", "stats", "values")
        compare(f"Tokenised text, {workers} workers", seeded(loader), jobs, 4 * ROUNDS)


def peers() -> None:
    import lovely_tensors
    from monai.utils.profiling import WorkflowProfiler

    def lovely(op: Any) -> Any:
        def run(value: Any) -> Any:
            value = op(value)
            repr(lovely_tensors.lovely(value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))))
            return value

        return run

    def traced() -> None:
        with WorkflowProfiler(lambda frame: frame.f_code.co_name in ("forward", "__call__")):
            seeded(jpeg_loader(0))()

    jobs = {"MONAI's WorkflowProfiler": traced}
    jobs["lovely-tensors, a line per op"] = seeded(jpeg_loader(0, list(map(lovely, ops()))))
    compare("JPEG, 0 workers, peers", seeded(jpeg_loader(0)), jobs | _flash_jpeg(), 3)


def _flash() -> Any:
    """Flash needs Lightning 1.x, so `make bench` installs it into a folder of its own."""
    folder = os.environ.get("FLASH_DIR")
    if not folder or not Path(folder).is_dir():
        print("(Flash is left out: FLASH_DIR is not set.)")
        return None
    sys.path.insert(0, folder)
    import flash

    return flash


def _flash_tiny() -> dict[str, Job]:
    if (flash := _flash()) is None:
        return {}
    data = flash.Input(flash.RunningStage.VALIDATING, range(200_000))
    return {"Flash, disabled": seeded(flash.DataModule(None, data, batch_size=32, pin_memory=False).val_dataloader())}


def _flash_jpeg() -> dict[str, Job]:
    if (flash := _flash()) is None:
        return {}
    compose = T.Compose(ops())

    class Transform(flash.InputTransform):
        def per_sample_transform(self) -> Any:
            return lambda sample: (compose(sample[0]), sample[1])

    data = flash.Input(flash.RunningStage.TRAINING, ImageFolder(photos()))
    module = flash.DataModule(data, transform=Transform(), batch_size=32, pin_memory=False)

    def job() -> None:
        module.data_fetcher.reset()
        with module.data_fetcher.enable():
            seeded(module.train_dataloader())()

    return {"Flash, enabled (stages only)": job}
