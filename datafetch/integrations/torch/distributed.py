"""This process's place among the ranks, and how many copies of the model those hold."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import distributed

from datafetch.records.launch import launched_as
from datafetch.values.fields.roles import has_word
from datafetch.values.reach import attributes_of

_DATA_PARALLEL_SIZES = ("num_replicas", "dp_world_size", "dp_size", "dp_degree", "data_parallel_size")
_SIZES = ("world_size", "num_processes")
_MODEL_AXES = {"tp", "pp", "cp", "sp", "mp", "tensor", "pipeline", "pipe", "context", "sequence", "model"}
_DATA_AXES = {"dp", "data", "shard", "replicate"}
# Looking for meshes walks the heap, so it is done again only once the job has more process groups.
_found: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


def global_rank() -> int:
    """The rank in the process group or, outside one, the rank that the launcher gave."""
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else launched_as()[0]


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def of_all_ranks(data: bytes) -> list[bytes]:
    """Hand some bytes to all ranks, and return those of each."""
    gathered: list[Any] = [None] * world_size()
    distributed.all_gather_object(gathered, data)
    return gathered


def replicas_of(loader: Any, datasets: Sequence[Any]) -> int:
    """Among how many the loader is told to share its data out, or else how many copies a device mesh lays out."""
    ranks = world_size()
    declared = [size for size in _declared(loader, datasets) if type(size) is int and size > 0 and not ranks % size]
    return max(declared) if declared else max(1, ranks // _ranks_of_a_copy())


def _declared(loader: Any, datasets: Sequence[Any]) -> Iterator[object]:
    samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    samplers += [attributes_of(one).get("sampler") for one in samplers]
    # `split_dataset_by_node` of Hugging Face's datasets leaves its arguments here.
    for holder in (*samplers, *(attributes_of(one).get("_distributed") for one in datasets)):
        yield from map(attributes_of(holder).get, (*_DATA_PARALLEL_SIZES, *_SIZES))
    for attributes in map(attributes_of, datasets):
        yield from map(attributes.get, _DATA_PARALLEL_SIZES)
        # A dataset that was built before the process group has a world of 1 by mistake.
        yield from (size for size in map(attributes.get, _SIZES) if type(size) is int and size > 1)


def _ranks_of_a_copy() -> int:
    """The size of the axes along which a device mesh splits the model. torch keeps no list of its meshes."""
    from torch.distributed.device_mesh import DeviceMesh

    world, groups = distributed.group.WORLD, distributed.get_pg_count()
    if world not in _found or _found[world][0] != groups:
        meshes = (one for one in gc.get_referrers(DeviceMesh) if type(one) is DeviceMesh)
        _found[world] = groups, max(map(_model_size, meshes), default=1)
    return _found[world][1]


def _model_size(mesh: Any) -> int:
    axes = enumerate(mesh.mesh_dim_names or ())
    return math.prod(
        mesh.size(at) for at, name in axes if has_word(name, _MODEL_AXES) and not has_word(name, _DATA_AXES)
    )
