"""Tell one state of a model's weights from another, at little cost."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import xxhash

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
