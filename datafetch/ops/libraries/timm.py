"""timm's transforms, whose `RandAugment` and `AutoAugment` choose among objects of one class."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import FinishedCall, Library
from datafetch.values.reach import attributes_of


class Timm(Library):
    covers_subclasses = True

    def name_of(self, op: Any) -> str:
        name, kind = attributes_of(op).get("name"), type(op).__name__
        return f"{kind}:{name}" if isinstance(name, str) else kind

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        return {"fired": not call.returned_its_input} if call.has_chance else {}
