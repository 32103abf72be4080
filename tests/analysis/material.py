"""Real data for the checks: scikit-image's photos and coins, scikit-learn's wines, and the Python manual."""

import functools
import pydoc_data.topics
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data as bundled
from skimage import filters
from sklearn.datasets import load_wine
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms as T

from tests.training import module_of

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Made(Dataset):
    """A user's own dataset, in which `make` runs inline, as no op. It does not touch the stored rows."""

    def __init__(self, rows, transform=None, make=None):
        self.rows, self.transform, self.loader = rows, transform, make

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        row = dict(row) if isinstance(row, dict) else row
        row = self.loader(row) if self.loader else row
        return row if self.transform is None else self.transform(row)


class Keywords(Made):
    def __getitem__(self, index):
        return self.transform(**self.rows[index])


class Labelled(Made):
    def __getitem__(self, index):
        return super().__getitem__(index), index % 3


def data(train, val=None, **options):
    def loader(dataset, shuffle):
        shuffle = shuffle and not isinstance(dataset, IterableDataset) and "sampler" not in options
        return DataLoader(dataset, **{"batch_size": 8, "shuffle": shuffle, **options})

    return module_of(train=loader(train, True), **({} if val is None else {"val": loader(val, False)}))


def chain(*ops):
    return T.Compose(list(ops))


@functools.cache
def _photo(name):
    return getattr(bundled, name)()


def photos(count=32, seed=0, height=64, width=64):
    rng, found = np.random.default_rng(seed), []
    while len(found) < count:
        photo = _photo(("astronaut", "chelsea", "coffee")[len(found) % 3])[::2, ::2]
        top, left = rng.integers(len(photo) - height), 2 * rng.integers((photo.shape[1] - width) // 2) + seed % 2
        if (crop := photo[top : top + height, left : left + width]).std(axis=(0, 1)).min() > 15:
            found.append(crop.copy())
    return found


def coins(count=32):
    """Crops of coins, each with a mask of the ids 0, 4 and 9 and the box of its brightest spot."""
    photo, rng, found = _photo("coins")[::2, ::2], np.random.default_rng(0), []
    for _ in range(count):
        top, left = rng.integers(len(photo) - 64), rng.integers(photo.shape[1] - 64)
        crop = photo[top : top + 64, left : left + 64]
        smooth = filters.gaussian(crop, 1.5, preserve_range=True)
        mask = np.array([0, 4, 9], "uint8")[np.digitize(smooth, np.quantile(smooth, [0.6, 0.85]))]
        y, x = np.clip(np.unravel_index(smooth.argmax(), smooth.shape), 8, 56)
        boxes = np.array([[x - 7, y - 7, x + 7, y + 7]], "float32")
        found.append({"image": np.dstack([crop] * 3), "mask": mask, "boxes": boxes})
    return found


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def new_folder():
    """An empty folder, which is removed when the tests end."""
    return Path(tempfile.mkdtemp(dir=_scratch().name))


def saved(images, folder="photos", name="{:04}.png", root=None):
    """The paths of the images as files."""
    folder = (root or new_folder()) / folder
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(folder / name.format(at)) for at in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image).save(path)
    return paths


def pairs(*keys):
    return [{key: sample[key] for key in ("image", *keys)} for sample in coins()]


def wines():
    bunch = load_wine()
    return bunch.data.astype("float32"), bunch.target


def sounds(count=32, seed=0):
    """Chirps with noise, as 16-bit samples."""
    rng, time = np.random.default_rng(seed), np.linspace(0, 1, 2000)
    waves = (
        np.sin(rng.uniform(100, 600) * time**1.3) * rng.uniform(0.5, 0.9) + rng.normal(0, 0.02, 2000)
        for _ in range(count)
    )
    return [(wave * 32767).astype("int16") for wave in waves]


def texts(count=48, shortest=30, longest=60):
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    fitting = {one[:shortest]: one for one in prose.split(". ") if shortest <= len(one.encode()) <= longest}
    return list(fitting.values())[:count]


def encode(text):
    return torch.tensor(list(text.encode()))
