"""The preprocessing of a timm model, from its `pretrained_cfg`."""

from __future__ import annotations

from typing import Any

from torch import nn

from datafetch.integrations.models.weights import holds_weights, local_file


def owns(module: nn.Module) -> bool:
    return isinstance(vars(module).get("pretrained_cfg"), dict)


def facts(model: Any, may_read_weights: bool) -> dict[str, Any]:
    config, patches = model.pretrained_cfg, getattr(model, "patch_embed", None)
    checkpoint = local_file(config.get("hf_hub_id") or "", "model.safetensors")
    # A transformer may have been built for another size than its checkpoint's.
    built_for = getattr(patches, "img_size", None)
    return {
        "weights": ".".join(filter(None, (config.get("architecture"), config.get("tag")))) or None,
        "has_those_weights": may_read_weights and holds_weights(model, checkpoint),
        "image_size": tuple(map(int, built_for or config.get("input_size", ())[1:])),
        "is_size_fixed": bool(built_for and getattr(patches, "strict_img_size", False)),
        "mean": tuple(map(float, config.get("mean", ()))),
        "std": tuple(map(float, config.get("std", ()))),
        "channel_order": "RGB",
    }
