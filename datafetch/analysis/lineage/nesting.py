"""Rebuild the tree of what called what from a flat list of records."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from datafetch.records.entry import Entry
from datafetch.records.totals import RowTotal


class _Branch(Protocol):
    @property
    def inside(self) -> list[Any]: ...


Branch = TypeVar("Branch", bound=_Branch)


def nested_by_depth(branches: Iterable[Branch], record_of: Callable[[Branch], Entry | RowTotal]) -> list[Branch]:
    """The outermost branches, with the others moved `inside` them. An op is recorded after the ops that it calls."""
    top: list[Branch] = []
    for branch in branches:
        record = record_of(branch)
        while record.op and top and record_of(top[-1]).depth > record.depth:
            branch.inside.insert(0, top.pop())
        top.append(branch)
    return top
