"""An input that reads its samples from another program."""

from __future__ import annotations

import operator
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from datafetch.integrations.torch import distributed
from datafetch.ops.active import active_recorder
from datafetch.ops.marking import Mark, marked
from datafetch.pickling import public
from datafetch.pipeline.child import Child
from datafetch.pipeline.input import IterableInput
from datafetch.producer import VERSION
from datafetch.records.stages import LOAD
from datafetch.records.store import parse_budget
from datafetch.values.codec import CodecError, Decoder, checked_shape

# An op, so that the wait has a row of its own in the profile.
_next_sample = marked(next, Mark("waiting for the producer", LOAD, is_loading=True))


@public
class ProcessInput(IterableInput):
    """A stream of samples from another program, which sends them with `datafetch.producer.Producer`.

    Each worker of each rank starts its own copy of the program. A sample is a dict of the fields that were sent.
    This needs a POSIX system. `docs/other-programs.md` describes the protocol.

    Args:
        running_stage: The split that this input serves.
        command: The program and its arguments, as a list or as one string. No shell runs it.
        timeout: The longest time, in seconds, that the program may stay silent. `None` means no limit.
        max_frame_bytes: The size limit of one sample, in bytes or as text such as `"1GiB"`.
        env: Variables to add to the program's environment.
        cwd: The program's working directory.
        rank: This process's data-parallel rank. By default it is the global rank, which is right only without tensor,
            pipeline or context parallelism. Processes of one `rank` get the same samples.
        world_size: The number of data-parallel ranks. Give it together with `rank`.

    Raises:
        ValueError: If `command` is empty, or a limit or the rank is not valid.
        RuntimeError: During iteration, if the program fails, passes a limit or breaks the protocol.
    """

    _given_ranks: tuple[int, int] | None = None

    def __init__(
        self,
        running_stage: Any,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        timeout: float | None = 300,
        max_frame_bytes: int | str = "256MiB",
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        words = (
            shlex.split(command)
            if isinstance(command, str)
            else [command]
            if isinstance(command, os.PathLike)
            else command
        )
        if not words:
            raise ValueError("ProcessInput needs a command, such as [sys.executable, 'extract.py'].")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout={timeout!r} must be a number of seconds above 0, or None.")
        self._given_ranks = _checked_ranks(rank, world_size)
        super().__init__(running_stage, list(map(str, words)))
        self._timeout, self._most_bytes, self._options = (
            timeout,
            parse_budget(max_frame_bytes),
            {"env": env, "cwd": cwd},
        )
        self._ranks: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return vars(self) | {"_ranks": self._rank_and_size()}

    def _rank_and_size(self) -> tuple[int, int] | None:
        size = distributed.world_size()
        return self._given_ranks or ((distributed.global_rank(), size) if size > 1 else self._ranks)

    def __iter__(self) -> Iterator[Any]:
        (rank, ranks), worker = self._rank_and_size() or (0, 1), get_worker_info()
        workers = worker.num_workers if worker else 1
        # Ranks take turns first, so that their counts differ by one at most.
        shard = ((worker.id if worker else 0) * ranks + rank, ranks * workers)
        with closing(Child(self.data, shard, self._timeout, self._most_bytes, self._options)) as child:
            samples = _samples(child, *shard)
            while (found := _next_sample(samples, None)) is not None:
                if recorder := active_recorder.get():
                    recorder.source = child.last
                yield self._load(found)


def _checked_ranks(rank: Any, world_size: Any) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if not (hasattr(rank, "__index__") and hasattr(world_size, "__index__") and 0 <= rank < world_size):
        raise ValueError(
            f"ProcessInput got rank={rank!r} and world_size={world_size!r}. Give both, as whole numbers with "
            "0 <= rank < world_size: this process's data-parallel rank, and the number of such ranks."
        )
    return operator.index(rank), operator.index(world_size)


def _samples(child: Child, shard: int, shards: int) -> Iterator[dict[str, Any]]:
    """Yield the samples that belong to one shard, and check the stream against what the program declared."""
    opening, _ = child.frame()
    if opening.get("frame") != "open":
        raise child.error("did not begin with an opening frame")
    if opening.get("version") != VERSION:
        raise child.error(
            f"speaks version {opening.get('version')!r} of the protocol, and this datafetch version {VERSION}"
        )
    shapes, count = opening.get("shapes") or {}, 0
    if not isinstance(shapes, dict) or not all(isinstance(shape, list) for shape in shapes.values()):
        raise child.error("declared shapes that are not a list for each field")
    while (frame := child.frame())[0].get("frame") == "sample":
        head, buffers = frame
        name, count = head.get("name"), count + 1
        if not isinstance(name, str) or not isinstance(head.get("fields"), dict):
            raise child.error("sent a sample without a name or fields")
        if opening.get("sharded") or (count - 1) % shards == shard:
            sample = _decoded(child, name, head["fields"], buffers, shapes)
            child.last = name
            yield sample
        child.last = name
    if frame[0].get("frame") != "close":
        raise child.error(f"sent a frame of the unknown kind {str(frame[0].get('frame'))[:40]!r}")
    for declared in (opening.get("count"), frame[0].get("count")):
        if declared not in (None, count):
            raise child.error(f"declared {declared!r} samples, but sent {count}")
    child.finish()


def _decoded(
    child: Child, name: str, nodes: dict[str, Any], buffers: list[Any], shapes: dict[str, Any]
) -> dict[str, Any]:
    decoder = Decoder(buffers, {"sparse": _sparse})
    try:
        sample = {key: decoder.decode(node) for key, node in nodes.items()}
    except CodecError as error:
        raise child.error(f"sent garbage in the sample {name!r}: {error}") from None
    for key, declared in shapes.items():
        if key not in sample:
            raise child.error(f"declared the field {key!r}, which the sample {name!r} lacks")
        value = sample[key]
        shape = list(value.shape) if hasattr(value, "shape") else [len(value)] if isinstance(value, list) else []
        if len(shape) != len(declared) or any(
            want not in (None, size) for want, size in zip(declared, shape, strict=True)
        ):
            raise child.error(f"declared the shape {declared} for {key!r}, but it is {shape} in the sample {name!r}")
    return sample


def _sparse(node: dict[str, Any], decoder: Decoder) -> torch.Tensor:
    indices, values = (torch.as_tensor(np.asarray(decoder.decode(node[part]))) for part in ("indices", "values"))
    return torch.sparse_coo_tensor(indices.long(), values, checked_shape(node["shape"]), check_invariants=True)
