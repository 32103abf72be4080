"""The ops of a pipeline: where each stands, and the swaps that intercept their calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from datafetch.ops.description import is_chain, live_settings, name_of, plain_settings
from datafetch.ops.interception import Swap
from datafetch.ops.libraries import conventions_of, library_of
from datafetch.ops.marking import mark_of
from datafetch.records.entry import OpInfo
from datafetch.values.containers import short_items
from datafetch.values.reach import attributes_of

# A longer container holds samples, and not whole columns of them.
_MOST_COLUMNS = 8


def is_on_host(tensor: Any) -> bool:
    """Whether a tensor can be read without waiting for a device."""
    return bool(tensor.is_cpu)


class OpNode:
    """One op in one place. An object that stands in two places has two nodes."""

    def __init__(
        self,
        op: Any,
        place: str,
        parent: OpNode | None = None,
        stage: str = "",
        dataset: int | None = None,
        may_read: Callable[[Any], bool] = is_on_host,
    ) -> None:
        self.op, self.parent = op, parent
        self.stage = stage  # the stage that holds it
        self.dataset = dataset  # the id of the dataset that holds it
        self.position = 0  # in the order of discovery, which is mostly the order of running
        self.is_container = False
        self.has_record = not is_chain(op)
        self.passes_values_directly = library_of(type(op)).passes_values_directly(op)
        self.conventions = conventions_of(type(op))
        self.maps_over_lists = self.conventions.maps_over_lists
        self.is_loading = bool((mark := mark_of(op)) and mark.is_loading)
        self._may_read = may_read
        self._live_settings = live_settings(op)
        self.info = OpInfo(name_of(op), place, plain_settings(op, self._live_settings, may_read))

    def is_inside(self, other: OpNode | None) -> bool:
        return self.parent is other or (self.parent is not None and self.parent.is_inside(other))

    def refresh_settings(self) -> None:
        if self._live_settings:
            live = live_settings(self.op)
            if not _identical(list(live.values()), list(self._live_settings.values())):
                self.info = self.info._replace(settings=plain_settings(self.op, live, self._may_read))
                self._live_settings = live


class OpGraph:
    """The ops that were found in a dataset, a collate function or a hook."""

    def __init__(self, may_read: Callable[[Any], bool] = is_on_host) -> None:
        self.may_read = may_read  # which of the tensors among an op's settings may be read
        self.nodes: list[OpNode] = []
        self.swaps: dict[object, Swap] = {}
        self.is_intercepted = True
        self.datasets: list[Any] = []
        self.other_callables: list[Any] = []  # those that are no ops, such as a `loader` or a Lambda's function
        self.networks: list[Any] = []  # modules that were found, but are too large to be ops
        self.notes: dict[str, None] = {}  # what could not be intercepted, as an ordered set
        # By the id of each large ConcatDataset, the function that makes the graph of one of its parts.
        self.part_finders: dict[int, Callable[[Any], OpGraph]] = {}
        self._parts: dict[int, OpGraph] = {}
        self._by_op: dict[int, list[OpNode]] = {}
        self._candidates: dict[object, list[OpNode]] = {}
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []

    def swaps_to_apply(self) -> Iterable[Swap]:
        return self.swaps.values() if self.is_intercepted else ()

    def add(self, node: OpNode) -> None:
        node.position = len(self.nodes)
        self.nodes.append(node)
        self._by_op.setdefault(id(node.op), []).append(node)

    def nodes_of(self, op: Any) -> list[OpNode]:
        return self._by_op.get(id(op), [])

    def add_marked(self, function: Any) -> list[OpNode]:
        """Give a marked function that nothing holds its node, at its first call. Anything else gets none."""
        if mark := mark_of(function):
            self.add(OpNode(function, mark.place))
        return self.nodes_of(function)

    @cached_property
    def stored_ids(self) -> set[int]:
        """The ids of what the datasets hold: their attributes, and the items of those that are short containers."""
        held = [item for dataset in self.datasets for item in attributes_of(dataset).values()]
        held += [item for one in held for item in short_items(one, _MOST_COLUMNS)]
        return set(map(id, held))

    def has(self, op: Any, place: str, stage: str, dataset: int | None) -> bool:
        return any((node.info.place, node.stage, node.dataset) == (place, stage, dataset) for node in self.nodes_of(op))

    def candidates(
        self, nodes: list[OpNode], outer: OpNode | None, stage: str, datasets: tuple[int, ...]
    ) -> list[OpNode]:
        """Those of one op's nodes that best fit a call inside `outer`, for a sample of these datasets."""
        key = (nodes[0], outer, stage, datasets)
        if key not in self._candidates:
            tests: list[Callable[[OpNode], bool]] = [
                lambda node: node.stage == stage,
                lambda node: node.dataset in datasets,
                lambda node: node.is_inside(outer),
                lambda node: node.parent is outer,
            ]
            for test in tests:
                nodes = list(filter(test, nodes)) or nodes
            self._candidates[key] = nodes
        return self._candidates[key]

    def graph_of_part(self, concat: object, part: object) -> OpGraph:
        """The up-to-date graph of one part of a large `ConcatDataset`."""
        graph = self._parts.get(id(part))
        if graph is None or not graph.refresh():
            graph = self._parts[id(part)] = self.part_finders[id(concat)](part)
        return graph

    def watch(self, read: Callable[[], list[Any]]) -> None:
        """Make the graph stale as soon as `read` gives other objects than it does now."""
        self._watched.append((read, read()))

    def refresh(self) -> bool:
        """Read the ops' settings again, as schedules change them. `False` if ops were added or replaced."""
        if not all(_identical(read(), seen) for read, seen in self._watched):
            return False
        for node in self.nodes:
            node.refresh_settings()
        return True


def _identical(ones: list[Any], others: list[Any]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))
