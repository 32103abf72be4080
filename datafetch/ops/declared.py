"""The stages that an `InputTransform` declares, as one callable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.pickling import stored
from datafetch.records.stages import COLLATE

Step = Callable[[Any], Any]


@stored
@dataclass(eq=False)
class Stages:
    """Transforms each sample, collates, and transforms the batch. The worker has one, and the device another."""

    per_sample: Step | None
    collate: Step | None
    per_batch: Step | None

    def __call__(self, value: Any) -> Any:
        if self.per_sample is not None:
            value = [self.per_sample(sample) for sample in value]
        if self.collate is not None:
            value = self.collate(value)
        return value if self.per_batch is None else self.per_batch(value)

    def find_ops(self, graph: OpGraph, per_sample_stage: str, per_batch_stage: str) -> None:
        OpFinder(graph, per_sample_stage).in_stage(vars(self), "per_sample")
        if self.collate is not None:
            OpFinder(graph, COLLATE).inside(self.collate, COLLATE)
        OpFinder(graph, per_batch_stage).in_stage(vars(self), "per_batch")

    def modules(self) -> list[nn.Module]:
        """The modules among the ops, which have to move to the batch's device."""
        graph = OpGraph()
        self.find_ops(graph, "", "")
        return [node.op for node in graph.nodes if isinstance(node.op, nn.Module)] + graph.networks


@stored
def keep_apart(samples: list[Any]) -> list[Any]:
    """The collate function for a bare dataset, which has no batch stages to record."""
    return samples
