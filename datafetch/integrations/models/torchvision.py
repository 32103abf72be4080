"""The preprocessing of a torchvision model. It does not remember its weights, so downloaded ones are compared."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from datafetch.integrations.models.weights import holds_weights
from datafetch.integrations.models.wrappers import class_of
from datafetch.values.packages import is_from

# Detectors resize and normalise inside the model, and take pixels from 0 to 1.
_UNIT_RANGE = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}


def owns(module: nn.Module) -> bool:
    return is_from(class_of(module), "torchvision.models")


def facts(model: Any, may_read_weights: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if type(getattr(model, "image_size", None)) is int:
        found = {"image_size": (model.image_size,) * 2, "is_size_fixed": True}
    if type(getattr(model, "transform", None)).__name__ == "GeneralizedRCNNTransform":
        # An untrained detector expects the same, and its last layer gives boxes, not classes.
        scores = [one for name, one in model.named_modules() if name.endswith("box_predictor.cls_score")]
        outputs = scores[0].out_features if scores else None
        found = {"outputs": outputs, "outputs_are_sure": bool(scores)}
        if max(model.transform.image_mean) <= 1 and any(model.transform.image_mean):
            found |= _UNIT_RANGE | {
                "weights": class_of(model).__name__,
                "has_those_weights": True,
                "channel_order": "RGB",
            }
        return found
    weights = _weights_of(model) if may_read_weights else None
    preset: Any = weights and weights.transforms()
    if not hasattr(preset, "mean"):
        return found
    return {
        "weights": str(weights),
        "has_those_weights": True,
        "image_size": tuple(getattr(preset, "crop_size", ())[:1]) * 2,
        "mean": tuple(map(float, preset.mean)),
        "std": tuple(map(float, preset.std)),
        "channel_order": "RGB",
    } | found


def _weights_of(model: nn.Module) -> Any:
    """The member of a weights enum of the model's family whose downloaded file the model holds."""
    folder = Path(torch.hub.get_dir(), "checkpoints")
    for name, enum in vars(sys.modules[class_of(model).__module__]).items():
        for weights in enum if name.endswith("_Weights") else ():
            if holds_weights(model, folder / weights.url.rpartition("/")[2]):
                return weights
    return None
