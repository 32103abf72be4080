"""This process's place among the ranks of `torch.distributed`."""

from __future__ import annotations

from torch import distributed

from datafetch.records.launch import launched_as


def global_rank() -> int:
    """The rank in the process group or, outside one, the rank that the launcher gave."""
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else launched_as()[0]


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
