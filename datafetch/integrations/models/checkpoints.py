"""Find the local files of a pretrained model, and tell whether a model still holds their weights."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from torch import nn


def local_file(repository: str, name: str) -> Path | None:
    """A file of a model's folder, or of its copy in the Hugging Face cache. Nothing is downloaded."""
    if Path(repository).is_dir():
        path = Path(repository, name)
        return path if path.is_file() else None
    hub = sys.modules.get("huggingface_hub")
    if hub is None or not repository or repository.startswith((".", "/")) or repository.count("/") > 1:
        return None
    cached = hub.try_to_load_from_cache(repository, name)
    return Path(cached) if isinstance(cached, str) else None


def holds_weights(model: nn.Module, checkpoint: Path | None) -> bool:
    """Whether the model's first convolution is among the tensors of a checkpoint file."""
    first = next((one._parameters.get("weight") for one in model.modules() if isinstance(one, nn.Conv2d)), None)
    # Reading a sharded weight would need every rank to take part. It is a DTensor, flat or empty.
    if type(first) is not nn.Parameter or first.is_meta or first.ndim < 4 or not (checkpoint and checkpoint.is_file()):
        return False
    if checkpoint.suffix == ".safetensors":
        with sys.modules["safetensors"].safe_open(checkpoint, "pt") as file:
            names = [name for name in file.keys() if file.get_slice(name).get_shape() == list(first.shape)]  # noqa: SIM118
            stored = [file.get_tensor(name) for name in names]
    else:
        stored = list(torch.load(checkpoint, map_location="cpu", weights_only=True).values())
    weight = first.detach().cpu()
    return any(torch.equal(tensor.to(weight.dtype), weight) for tensor in stored if tensor.shape == weight.shape)
