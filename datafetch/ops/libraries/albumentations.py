"""The transforms of albumentations and of its successor AlbumentationsX, which has the same package name."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import FinishedCall, Library, constructor_attributes
from datafetch.values.reach import attributes_of


class Albumentations(Library):
    covers_subclasses = True
    keyword_call_methods = ("apply_in_invocation", "apply_without_invocation")
    call_options = frozenset({"force_apply", "publish_observation"})
    # The first is called whenever an op fires, and the second after it if the op is random.
    drawing_methods = ("update_transform_params", "_sample_parameters")

    def attributes(self, op: Any) -> dict[str, Any]:
        return constructor_attributes(op)

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        # albumentations keeps the parameters of an op's last call. AlbumentationsX keeps none.
        if (params := attributes_of(op).get("params")) is not None:
            return {"fired": bool(params), **params}
        sampled = getattr(call.drawn[1], "params", {}) if isinstance(call.drawn, tuple) else {}
        return {"fired": call.drawn is not None, **sampled}
