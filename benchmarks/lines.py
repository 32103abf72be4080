"""What a scan pays for recording and judging the statements of a dataset that is written inline."""

from __future__ import annotations

import functools
import random
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional as TF

import datafetch
from benchmarks.measure import compare
from benchmarks.overhead import ROUNDS, photos

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class WithPillow(Dataset[Any]):
    def __init__(self) -> None:
        self.files = sorted(map(str, photos().glob("*/*.jpg")))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.files[index]).convert("RGB")
        image = image.resize((341, 256))
        left, top = random.randrange(341 - 224), random.randrange(256 - 224)
        image = image.crop((left, top, left + 224, top + 224))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        tensor = TF.to_tensor(image)
        return TF.normalize(tensor, MEAN, STD), index % 4


class WithOpenCV(WithPillow):
    def __getitem__(self, index: int) -> Any:
        image: Any = cv2.imread(self.files[index])
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        image = cv2.resize(image, (341, 256))
        left, top = random.randrange(341 - 224), random.randrange(256 - 224)
        image = image[top : top + 224, left : left + 224]
        if random.random() < 0.5:
            image = image[:, ::-1]
        image = image.astype(np.float32) / 255
        image = (image - np.float32(MEAN)) / np.float32(STD)
        return torch.from_numpy(image).permute(2, 0, 1), index % 4


def lines() -> None:
    cv2.setNumThreads(0)
    for dataset in (WithPillow(), WithOpenCV()):
        scan = functools.partial(datafetch.scan, DataLoader(dataset, 32, shuffle=True))
        title = f"Scan of 256 JPEGs, {type(dataset).__name__}, against one without lines"
        compare(title, functools.partial(scan, lines=False), {"with lines": scan}, ROUNDS)
