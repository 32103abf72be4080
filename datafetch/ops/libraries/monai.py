"""MONAI's transforms, whose `randomize` method stores what it draws as attributes."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import FinishedCall, Library, constructor_arguments, constructor_attributes
from datafetch.values.packages import package_of
from datafetch.values.reach import attributes_of


class Monai(Library):
    covers_subclasses = True
    maps_over_lists = True

    def attributes(self, op: Any) -> dict[str, Any]:
        holders = (*self._array_ops(op), op)
        return {name: item for holder in holders for name, item in constructor_attributes(holder).items()}

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        if not hasattr(op, "randomize"):
            return {}
        params: dict[str, Any] = {"fired": bool(attributes_of(op).get("_do_transform", True))}
        for holder in (op, *self._array_ops(op)) if params["fired"] else ():
            params |= _set_by_randomize(holder)
        return params

    def _array_ops(self, op: object) -> list[Any]:
        """The array ops through which a dictionary op does its work and its drawing."""
        return [
            item
            for item in attributes_of(op).values()
            if callable(item) and any(package_of(cls) == self.package for cls in type(item).__mro__)
        ]


def _set_by_randomize(op: object) -> dict[str, Any]:
    code = getattr(getattr(type(op), "randomize", None), "__code__", None)
    named = set(code.co_names if code else ()) - constructor_arguments(type(op)) - {"R", "_do_transform"}
    state = attributes_of(op)
    return {name.lstrip("_"): state[name] for name in sorted(named & set(state)) if not callable(state[name])}
