"""Ops that are `nn.Module`s."""

from __future__ import annotations

from typing import Any

from torch.jit import ScriptFunction, ScriptModule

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


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` or `torch.jit` runs this function or module."""
    attributes = attributes_of(function)
    is_dynamos = "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")
    by_dynamo = is_dynamos or attributes.get("_compiled_call_impl") or type(function).__name__ == "OptimizedModule"
    return bool(by_dynamo) or issubclass(type(function), (ScriptFunction, ScriptModule))


def compiled_name(function: object) -> str:
    inner = submodules_of(function).get("_orig_mod", function)
    names = (getattr(inner, name, None) for name in ("__name__", "name", "original_name"))
    return str(next(filter(None, names), type(inner).__name__))
