"""An ordinary datamodule over scikit-image's photos. Nothing in it knows of datafetch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from PIL import Image
from skimage import data as bundled
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

# These ship inside scikit-image; its other photos would be downloaded.
_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
_IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def write_photos(root: Path, per_class: int = 24) -> None:
    """JPEG crops of several sizes, in a folder for each photo."""
    generator = np.random.default_rng(0)
    for label, name in enumerate(_PHOTOS):
        photo = getattr(bundled, name)()
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            width = int(generator.integers(240, 321))
            top, left = (
                int(generator.integers(size - crop)) for size, crop in zip(photo.shape, (240, width), strict=False)
            )
            path = root / name / f"{label * per_class + number:04}.jpg"
            Image.fromarray(photo[top : top + 240, left : left + width]).save(path, quality=90)


class Photos(LightningDataModule):
    def __init__(self, root: Path, last_op: Any = None) -> None:
        super().__init__()
        self.root, self.last_op = root, last_op or transforms.Normalize(*_IMAGENET)

    def setup(self, stage: str) -> None:
        ops = [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            self.last_op,
        ]
        self.train_set = ImageFolder(self.root, transforms.Compose(ops))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, batch_size=16, shuffle=True, num_workers=2)


class Standardize:
    def __call__(self, image: Any) -> Any:
        return (image - image.mean()) / image.std()


def spoil(root: Path) -> Photos:
    """Plant the demo's fault: one blank photo, and an op that divides each photo by its own spread."""
    Image.new("RGB", (240, 240)).save(root / "coffee" / "0057.jpg")
    return Photos(root, Standardize())
