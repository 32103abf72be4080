"""Tell one state of a model's weights from another, and whether they are those of a pretrained checkpoint."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

_NUMBERS_OF_EACH = 16


def weights_fingerprint(model: Any) -> str | None:
    """A hash of a few numbers of each parameter that this rank holds, or `None` if it holds none.

    It waits for the device, so it is for moments such as the saving of a checkpoint.
    """
    by_device: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for parameter in model.parameters() if isinstance(model, torch.nn.Module) else ():
        own = getattr(parameter, "_local_tensor", parameter)  # a DTensor's shard
        # Subclasses may be lazy or quantised, and FSDP frees the storage of what it has sharded.
        is_plain = type(own) in (torch.Tensor, torch.nn.Parameter) and own.layout is torch.strided and not own.is_meta
        if is_plain and own.is_floating_point() and own.numel() and own.untyped_storage().nbytes():
            flat = own.detach().reshape(-1)
            by_device[own.device].append(flat[:: max(1, len(flat) // _NUMBERS_OF_EACH)].to(torch.float32, copy=True))
    numbers = b"".join(torch.cat(some).cpu().numpy().tobytes() for some in by_device.values())
    return xxhash.xxh3_64_hexdigest(numbers) if numbers else None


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
