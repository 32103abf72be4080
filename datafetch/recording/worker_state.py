"""What one worker knows of its dataset and collate function. Without workers, that is the consuming process."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from datafetch.ops.datasets import is_large_concat
from datafetch.ops.declared import Stages
from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.recording.sources import FileLists
from datafetch.records.stages import COLLATE, LOAD, PER_BATCH, PER_SAMPLE
from datafetch.values.generators import global_generators, owned_generators
from datafetch.values.secrets import remember_environment, remember_secrets


class WorkerState:
    """The ops, generators and lists of files of a loader. It lasts an epoch, unless the ops are changed."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.graph, self.file_lists = OpGraph(), FileLists()
        if isinstance(collate, Stages):
            OpFinder(self.graph, LOAD).in_dataset(dataset)
            collate.find_ops(self.graph, PER_SAMPLE, PER_BATCH)
        else:
            OpFinder(self.graph, PER_SAMPLE).in_dataset(dataset)
            OpFinder(self.graph, COLLATE).inside(collate, COLLATE)
        remember_environment()
        for holder in (*self.graph.datasets, collate):
            remember_secrets(holder)
        self._root = {"dataset": dataset, "collate": collate}
        self._part_lists: dict[int, str] = {}  # by the id of each large ConcatDataset's list of parts, its path
        self._part_generators: dict[tuple[int, int], dict[str, Any]] = {}
        self.generators = global_generators() | owned_generators(self._root, stop=self._stop_at_parts)
        self.samples = 0  # how many have been recorded
        self.failures_in_a_row = 0  # of a stream

    def generators_of_part(self, concat: Any, number: int) -> dict[str, Any]:
        """The generators of one part of a large `ConcatDataset`, which `generators` leaves out."""
        key, path = (id(concat), number), self._part_lists.get(id(concat.datasets))
        if path and key not in self._part_generators:
            part = concat.datasets[number]
            self._part_generators[key] = owned_generators(part, path=f"{path}.{number}", stop=self._stop_at_parts)
        return self._part_generators.get(key, {})

    @cached_property
    def all_generators(self) -> dict[str, Any]:
        """The generators of the loader and of every part. One that parts share has a single name here."""
        return global_generators() | owned_generators(self._root) if self._part_lists else self.generators

    @cached_property
    def names(self) -> dict[int, str]:
        """The names in `all_generators`, by each generator's id."""
        return {id(generator): name for name, generator in self.all_generators.items()}

    def _stop_at_parts(self, path: str, obj: Any) -> bool:
        if is_large_concat(obj):
            self._part_lists[id(obj.datasets)] = f"{path}.datasets"
        return id(obj) in self._part_lists
