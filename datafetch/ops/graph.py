"""The ops that were found, where each stands, and the swaps that let us see them run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from datafetch.ops.libraries import family_of, raw_settings, settings_holders, settings_of
from datafetch.ops.marking import mark_of
from datafetch.records.entry import OpInfo

if TYPE_CHECKING:
    from datafetch.ops.interception import ClassSwap, SlotSwap


class OpNode:
    """One place of one op. An object that stands in two places has two sites."""

    def __init__(
        self, op: Any, info: OpInfo, parent: OpNode | None = None, section: str = "", owner: int | None = None
    ) -> None:
        self.op, self.info, self.parent = op, info, parent
        self.family = family_of(type(op))
        self.section = section  # the stage that holds it
        self.owner = owner  # the id of the dataset that holds it
        self.rank = 0  # in the order of discovery
        self.recorded = True
        self.trusted = False  # a chain that runs no code between its ops
        self.is_container = False
        self.is_only = True  # whether its op has no other site
        self.raw: dict[str, Any] | None = None  # the settings as the op holds them
        self.holders: list[dict[str, Any]] | None = None  # where it holds them
        self.held: list[Any] = []  # and all that was there when they were read

    def is_inside(self, other: OpNode | None) -> bool:
        return self.parent is other or (self.parent is not None and self.parent.is_inside(other))

    @property
    def maps_over_lists(self) -> bool:
        return self.family == "monai"


class OpGraph:
    def __init__(self) -> None:
        self.nodes: dict[int, list[OpNode]] = {}
        self.swaps: dict[object, ClassSwap | SlotSwap] = {}
        self.generators: dict[str, Any] = {}  # those that a transfer hook may draw from
        self.fitting: dict[object, list[OpNode]] = {}  # which of an op's sites fit a call, by its context
        self.networks: list[Any] = []  # modules that were found, but are not observed
        self._watched: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self.in_order: list[OpNode] = []  # as they were found, which is mostly as they run

    def add(self, node: OpNode) -> None:
        self.in_order.append(node)
        node.rank = len(self.in_order)
        places = self.nodes.setdefault(id(node.op), [])
        places.append(node)
        node.is_only = places[0].is_only = len(places) == 1

    def add_marked(self, function: Any) -> None:
        if id(function) not in self.nodes and (mark := mark_of(function)):
            self.add(OpNode(function, OpInfo(mark.name, mark.place, {})))

    def watch(self, read: Callable[[], list[Any]]) -> None:
        """The plan is stale once `read` gives other objects than it does now."""
        self._watched.append((read, read()))

    def is_stale(self) -> bool:
        return not all(_identical(read(), seen) for read, seen in self._watched)

    def refresh_settings(self) -> None:
        """Schedules change an op's settings between batches."""
        for node in self.in_order:
            if node.raw is None:
                continue
            held = [item for holder in node.holders for item in holder.values()] if node.holders else None
            if held is None or not _identical(held, node.held):
                raw, node.holders, node.held = raw_settings(node.op), settings_holders(node.op), held or []
                if not _identical(list(raw.values()), list(node.raw.values())):
                    node.raw, node.info = raw, node.info._replace(settings=settings_of(raw))


def _identical(ones: list[Any], others: list[Any]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))
