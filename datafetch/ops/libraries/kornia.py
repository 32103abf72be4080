"""kornia's augmentations, which work on batches and keep the parameters of their last call in `_params`."""

from __future__ import annotations

from typing import Any

from torch import nn

from datafetch.ops.libraries.base import FinishedCall, Library
from datafetch.ops.libraries.torch import submodules_of
from datafetch.values.reach import attributes_of


class Kornia(Library):
    covers_subclasses = True
    has_large_containers = True

    def attributes(self, op: Any) -> dict[str, Any]:
        own = super().attributes(op)
        flags = own.pop("flags", {})
        return {**attributes_of(submodules_of(op).get("_param_generator")), **own, **flags}

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        params = dict(attributes_of(op).get("_params") or {})
        if "batch_prob" in params:
            return {"fired": bool((params["batch_prob"] > 0.5).any()), **params}
        return params

    def must_keep_its_class(self, module: Any) -> bool:
        # kornia enters a nested container through other methods than __call__, and tests its exact type.
        return isinstance(module, nn.Sequential)
