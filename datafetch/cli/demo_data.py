"""The demo's pipeline, written as most are: partly inline and partly with transforms. It knows nothing of datafetch.

The demo runs a copy of this file, since the lines of installed packages are not recorded.
"""

import random
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class PhotoDataset(Dataset[Any]):
    def __init__(self, root: Path, transform: Any) -> None:
        self.paths, self.transform = sorted(root.glob("*/*.jpg")), transform
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.paths[index]
        image = np.array(Image.open(path))
        left = random.randint(0, image.shape[1] - 224)
        image = image[:224, left : left + 224]
        if random.random() < 0.5:
            image = image[:, ::-1].copy()
        return self.transform(image), self.classes.index(path.parent.name)


class Standardize:
    def __call__(self, image: Any) -> Any:
        return (image - image.mean()) / image.std()


class Photos(LightningDataModule):
    def __init__(self, root: Path, standardize: bool = False) -> None:
        super().__init__()
        self.root, self.standardize = root, standardize

    def setup(self, stage: str) -> None:
        scale = Standardize() if self.standardize else transforms.Normalize(0.45, 0.25)
        self.train_set = PhotoDataset(self.root, transforms.Compose([transforms.ToTensor(), scale]))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, batch_size=16, shuffle=True, num_workers=2)
