"""Stages that a pipeline declares, and how they run with and without a recorder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from datafetch.ops.discovery import Finder
from datafetch.ops.graph import OpGraph
from datafetch.records.stages import COLLATE

Step = Callable[[Any], Any]


@dataclass(eq=False)
class Stages:
    """Transform each sample, collate, and transform the batch: once in the worker, once on the device."""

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
        Finder(graph, per_sample_stage).in_stage(vars(self), "per_sample")
        if self.collate is not None:
            Finder(graph, COLLATE).inside(self.collate, COLLATE)
        Finder(graph, per_batch_stage).in_stage(vars(self), "per_batch")

    def modules(self) -> list[nn.Module]:
        graph = OpGraph()
        self.find_ops(graph, "", "")
        return [nodes[0].op for nodes in graph.nodes.values() if isinstance(nodes[0].op, nn.Module)] + graph.networks


def keep_apart(samples: list[Any]) -> list[Any]:
    """The collate function for a bare dataset, which has no batch stages to record."""
    return samples
