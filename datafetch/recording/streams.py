"""Trace a stream's generator, which is made before the first batch and keeps the code that it was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records.stages import LOAD

T = TypeVar("T")


def start_stream(dataset: Any, request: RecordRequest | None, start: Callable[[], T]) -> T:
    """Call `start`, which calls the dataset's `__iter__`, so that its lines can be recorded if `request` has them."""
    if not (request and request.lines and isinstance(dataset, IterableDataset)):
        return start()
    graph = OpGraph()
    recorder = Recorder(request, graph)
    recorder.guard(OpFinder(graph, LOAD).in_dataset, dataset)
    # No stage runs, so nothing is recorded.
    started: T = recorder.record(start)
    return started
