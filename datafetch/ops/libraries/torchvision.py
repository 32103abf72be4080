"""torchvision's transforms, v1 and v2."""

from __future__ import annotations

from typing import Any

from datafetch.ops.libraries.base import FinishedCall, Library

_BOX = ("top", "left", "height", "width")
# In v1, `get_params` returns a bare tuple. These are the names of its items.
_V1_PARAMS = {
    "RandomCrop": _BOX,
    "RandomResizedCrop": _BOX,
    "RandomErasing": (*_BOX, "value"),
    "RandomRotation": ("angle",),
    "GaussianBlur": ("sigma",),
    "RandomAffine": ("angle", "translate", "scale", "shear"),
    "RandomPerspective": ("startpoints", "endpoints"),
    "ColorJitter": ("order", "brightness", "contrast", "saturation", "hue"),
    "AutoAugment": ("policy", "probabilities", "signs"),
}


class Torchvision(Library):
    covers_subclasses = True
    drawing_methods = ("make_params", "_get_params", "get_params")
    choice_methods, choice_functions = ("_apply_image_or_video_transform",), ("_apply_op",)

    def params(self, op: Any, call: FinishedCall) -> dict[str, Any]:
        params = {"fired": call.drawn is not None or not call.returned_its_input} if call.has_chance else {}
        if call.drawn is None:
            return params
        return params | (call.drawn if isinstance(call.drawn, dict) else _named(op, call.drawn))

    def passes_values_directly(self, op: Any) -> bool:
        return type(op).__name__ == "Compose"


def _named(op: object, drawn: Any) -> dict[str, Any]:
    for cls in type(op).__mro__:
        if names := _V1_PARAMS.get(cls.__name__):
            return {names[0]: drawn} if len(names) == 1 else dict(zip(names, drawn, strict=False))
    return {"drawn": drawn}
