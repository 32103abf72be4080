"""The objective of a transformers model, from its class, and its preprocessing, from its processor's config file."""

from __future__ import annotations

import json
import math
from typing import Any

from torch import nn

from datafetch.integrations.models.weights import holds_weights, local_file
from datafetch.integrations.models.wrappers import class_of
from datafetch.values.packages import is_from

_PLACEHOLDERS = tuple(f"{what}_token_{end}" for what in ("image", "video", "audio") for end in ("id", "index"))
# These raise for another size than their config's, unless a call asks them to interpolate.
_OF_ONE_SIZE = ("ViTFor", "ViTModel", "DeiT", "CLIP")


def owns(module: nn.Module) -> bool:
    return _library_class(module) is not None and "config" in vars(module)


def _library_class(module: nn.Module) -> type | None:
    """The class of transformers that the module is, or that the user's class is derived from."""
    classes = type(module).__mro__
    if not any(one.__name__ == "PreTrainedModel" for one in classes):
        return None
    # The code of a model with `trust_remote_code` is imported under the second name.
    known = (
        one for one in classes if is_from(one, "transformers") or one.__module__.startswith("transformers_modules.")
    )
    return next(known, None)


def facts(model: Any, may_read_weights: bool) -> dict[str, Any]:
    name, config = getattr(_library_class(model), "__name__", ""), model.config
    ids = (getattr(config, key, None) for key in _PLACEHOLDERS)
    found: dict[str, Any] = {"placeholder_ids": tuple({one for one in ids if type(one) is int})}
    found |= {"is_transformers": True}
    if name.endswith(("Classification", "SemanticSegmentation")):
        # The head may have been replaced since the config was made.
        heads = [one for one in model.modules() if isinstance(one, nn.Linear | nn.Conv2d)]
        # A sharded weight has another shape, so the layer's own settings are read.
        widths = [one.out_features if isinstance(one, nn.Linear) else one.out_channels for one in heads]
        found["outputs_are_sure"] = widths[-1:] == [config.num_labels]
    elif name.endswith(("ObjectDetection", "Segmentation")):
        found |= {"outputs": config.num_labels, "outputs_are_sure": True}
    else:
        found |= {"outputs": None, "outputs_are_sure": False}
    found |= _objective(model, name) | _positions(model) | _preprocessing(model, may_read_weights)
    if type(positions := getattr(config, "max_target_positions", None)) is int:
        found["target_positions"] = positions
    if name.endswith("ForCTC") and hasattr(config, "conv_stride"):
        found["frame_stride"] = math.prod(config.conv_stride)
    side = getattr(getattr(config, "vision_config", config), "image_size", None)
    if name.startswith(_OF_ONE_SIZE) and type(side) is int:
        found |= {"image_size": (side, side), "is_size_fixed": True}
    return found


def _objective(model: Any, name: str) -> dict[str, Any]:
    if name.endswith("ForMaskedLM"):
        return {"objective": "masked", "shifts_labels": False}
    if not name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel")):
        return {}
    if getattr(model.config, "is_encoder_decoder", False):
        # mBART's family moves the language token to the front, and has no one start token.
        start = None if name.startswith(("MBart", "PLBart")) else getattr(model.config, "decoder_start_token_id", None)
        return {"objective": "seq2seq", "shifts_labels": False, "decoder_start": start if type(start) is int else None}
    # The decoders of BART's family, XLNet and a few more compute a loss of their own, which does not shift.
    forward = type(model).forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    code = forward.__code__
    shifts = "loss_function" in code.co_names or any(one.startswith("shift") for one in code.co_varnames)
    return {"objective": "causal", "shifts_labels": True if shifts else None}


def _positions(model: Any) -> dict[str, Any]:
    """Rotary and relative positions have no table, and so no hard limit."""
    tables = [
        one
        for name, one in model.named_modules()
        if class_of(one) is nn.Embedding and name.rpartition(".")[2] in ("wpe", "position_embeddings")
    ]
    is_absolute = getattr(model.config, "position_embedding_type", "absolute") == "absolute"
    if len(tables) != 1 or not is_absolute or model.main_input_name != "input_ids":
        return {}
    # RoBERTa's family numbers positions from after the padding id.
    unused = 0 if tables[0].padding_idx is None else tables[0].padding_idx + 1
    return {"positions": tables[0].num_embeddings - unused}


def _preprocessing(model: Any, may_read_weights: bool) -> dict[str, Any]:
    source = str(model.config.name_or_path)
    settings = _settings(source)
    found: dict[str, Any] = {"weights": source or None}
    if type(settings.get("sampling_rate")) is int:
        found["sample_rate"] = settings["sampling_rate"]
    if isinstance(settings.get("image_mean"), list) and settings.get("do_normalize", True):
        # The facts are in terms of pixels from 0 to 1.
        top = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
        found["mean"], found["std"] = (
            tuple(round(one / top, 6) for one in settings[key]) for key in ("image_mean", "image_std")
        )
    if "image_mean" in settings or "do_flip_channel_order" in settings:
        found["channel_order"] = "BGR" if settings.get("do_flip_channel_order") else "RGB"
        found["image_size"] = _size(settings)
        found["has_those_weights"] = may_read_weights and holds_weights(model, local_file(source, "model.safetensors"))
    return found


def _settings(source: str) -> dict[str, Any]:
    """The settings of the image processor or feature extractor that is stored beside the model."""
    if path := local_file(source, "preprocessor_config.json"):
        return dict(json.loads(path.read_text(encoding="utf-8")))
    if path := local_file(source, "processor_config.json"):
        parts = json.loads(path.read_text(encoding="utf-8"))
        return {**parts.get("feature_extractor", {}), **parts.get("image_processor", {})}
    return {}


def _size(settings: dict[str, Any]) -> tuple[int, ...]:
    """The one size that the processor gives, or nothing if it keeps each image's proportions."""
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    if isinstance(size, dict):
        return (int(size["height"]), int(size["width"])) if "height" in size else ()
    return (size, size) if type(size) is int and "max_size" not in settings else ()
