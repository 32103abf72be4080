"""Ops that are `nn.Module`s."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import Library
from datafetch.values.reach import attributes_of


class Torch(Library):
    def passes_values_directly(self, op: Any) -> bool:
        return type(op).__name__ == "Sequential"


def submodules_of(obj: object) -> dict[str, Any]:
    """A module's children by name. Unlike `named_children`, it lists a module that stands in two places twice."""
    children: dict[str, Any] = attributes_of(obj).get("_modules", {})
    return children


def is_bookkeeping(attribute: str) -> bool:
    """Whether an attribute is one in which `nn.Module` keeps its children or its hooks."""
    return attribute == "_modules" or "hooks" in attribute
