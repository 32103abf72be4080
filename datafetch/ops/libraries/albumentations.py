"""albumentations' transforms, which keep the parameters of their last call in `params`."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import FinishedCall, Library, constructor_attributes
from datafetch.values.reach import attributes_of


class Albumentations(Library):
    covers_subclasses = True

    def attributes(self, op: Any) -> dict[str, Any]:
        return constructor_attributes(op)

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        params = attributes_of(op).get("params", {})
        return {"fired": bool(params), **params}
