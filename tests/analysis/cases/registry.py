"""How cases are declared, and what they share."""

import functools
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

FAULTS, HEALTHY = [], []
LINED, SOURCES = set(), {}  # the faults whose line has the comment "culprit", and the file that each must name


def fault(code, op=None, indices=None, *, line=False, source=None):
    def declare(build):
        FAULTS.append(pytest.param(build, code, op, indices, id=build.__name__))
        LINED.update([build] * line)
        SOURCES[build] = source
        return build

    return declare


def healthy(build):
    HEALTHY.append(pytest.param(build, id=build.__name__))
    return build


def albumentations():
    """Its containers, and MONAI's, seed themselves from fresh entropy unless they are told otherwise."""
    module = pytest.importorskip("albumentations")
    return SimpleNamespace(**{**vars(module), "Compose": functools.partial(module.Compose, seed=1)})


def opencv():
    return pytest.importorskip("cv2")


def monai():
    module = pytest.importorskip("monai.transforms")
    return SimpleNamespace(**{**vars(module), "Compose": lambda ops: module.Compose(ops).set_random_state(1)})


def pcm(wave):
    return torch.from_numpy(wave).float() / 32768


def on_device(module, hook):
    module.on_after_batch_transfer = lambda batch, dataloader_idx: hook(batch)
    return module


def typed(sample):
    kinds = {
        "image": lambda image: tv_tensors.Image(Image.fromarray(image)),
        "mask": lambda mask: tv_tensors.Mask(mask.copy()),
        "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(64, 64)),
    }
    return {key: kinds[key](value) for key, value in sample.items()}
