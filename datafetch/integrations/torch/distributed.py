"""This process's place among the ranks of `torch.distributed`."""

from __future__ import annotations

from torch import distributed


def global_rank() -> int:
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
