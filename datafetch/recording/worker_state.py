"""What one worker knows of its dataset and collate function. Without workers, that is the consuming process."""

from __future__ import annotations

from typing import Any

from datafetch.ops.declared import Stages
from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.recording.sources import FileLists
from datafetch.records.stages import COLLATE, LOAD, PER_BATCH, PER_SAMPLE
from datafetch.values.generators import StateReader, global_generators, owned_generators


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
        self.generators = global_generators() | owned_generators({"dataset": dataset, "collate": collate})
        self.states = StateReader(self.generators)
        self.samples = 0  # how many have been recorded
        self.failures_in_a_row = 0  # of a stream
