"""Kept values in a file: the codec, with tensors, images and objects of unknown classes."""

from __future__ import annotations

import collections
import importlib.util
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from datafetch.files.rows import summary_node
from datafetch.files.typed import rebuilt
from datafetch.pickling import stored
from datafetch.values.arrays import base_tensor, bytes_of, decoded, is_image, is_tensor
from datafetch.values.codec import CodecError, Decoder, Encoder, checked_shape, is_plain_array
from datafetch.values.containers import mapping_items, sequence_items
from datafetch.values.describe import describe
from datafetch.values.packages import is_from
from datafetch.values.summary import Summary
from datafetch.values.views import LARGEST_KEPT_VIEW, View, expanded_view, restrided, span
from datafetch.values.walk import parts_of

_VISION = ("Image", "Mask", "Video", "BoundingBoxes")
_FREE_REPEATS = 4096


@stored
class Unknown(Summary):
    """The summary of an object whose class a file cannot name. `parts` has the fields that could be kept."""

    parts: dict[Any, Any]


class _FileEncoder(Encoder):
    """Neither expands a view nor reads a lazy container."""

    def __init__(self) -> None:
        super().__init__(_node)
        self._parts: dict[int, Any] = {}
        self._repeats = 0

    def _compound(self, value: Any) -> Any:
        # A file spells out a part each time that it occurs. Shared parts that share parts grow exponentially so.
        self._repeats += id(value) in self._parts
        self._parts[id(value)] = value
        if self._repeats > _FREE_REPEATS + len(self._parts) ** 2:
            raise CodecError("its parts are shared too often")
        if type(value) is np.ndarray and is_plain_array(value) and (view := expanded_view(value)):
            return _view_node(view, self)
        if isinstance(value, Mapping):
            if (items := mapping_items(value)) is None:
                return _node(value, self)
            value = dict(items[1])
        elif isinstance(value, list | tuple) and not hasattr(value, "_fields") and (items := sequence_items(value)):
            value = (list if isinstance(value, list) else tuple)(item for _, item in items[1])
        return super()._compound(value)


def encode_value(value: Any) -> tuple[Any, list[Any]]:
    encoder = _FileEncoder()
    try:
        return encoder.encode(value), encoder.buffers
    except CodecError:
        return {"$": "unknown", "summary": summary_node(describe(value)), "parts": {}}, []


def decode_value(node: Any, buffers: list[Any]) -> Any:
    kinds = {"tensor": _tensor, "view": _view, "sparse": _sparse, "image": _image, "named": _named, "unknown": _unknown}
    return Decoder(buffers, kinds).decode(node)


def _node(value: Any, encoder: Encoder) -> Any:
    if is_tensor(value) and not (value.is_meta or value.is_nested or value.is_quantized):
        return _tensor_node(value, encoder)
    if is_image(value):
        image = decoded(value)
        palette = [image.palette.mode, image.getpalette(None)] if image.palette else None
        about = {"palette": palette, "transparency": encoder.encode(image.info.get("transparency"))}
        return {
            "$": "image",
            "mode": image.mode,
            "size": list(image.size),
            "buffer": encoder.buffer(image.tobytes()),
            **about,
        }
    if isinstance(value, tuple) and not isinstance(value, Summary):
        return {"$": "named", "name": type(value).__name__, "fields": encoder.encode(value._asdict())}  # type: ignore[attr-defined]
    parts = parts_of(value)
    summary = value if isinstance(value, Summary) else describe(value)
    return {"$": "unknown", "summary": summary_node(summary), "parts": encoder.encode(dict(parts[1]) if parts else {})}


def _view_node(view: View, encoder: Encoder) -> Any:
    return {"$": "view", "memory": encoder.encode(view.memory), "shape": [*view.shape], "strides": [*view.strides]}


def _tensor_node(value: Any, encoder: Encoder) -> Any:
    import torch

    if value.layout is not torch.strided:
        entries = value.to_sparse_coo().coalesce()
        parts = [_tensor_node(part, encoder) for part in (entries.indices(), entries.values())]
        return {"$": "sparse", "shape": list(value.shape), "indices": parts[0], "values": parts[1]}
    if view := expanded_view(base_tensor(value)):
        node = _view_node(view, encoder)
    else:
        buffer = encoder.buffer(bytes_of(base_tensor(value).contiguous()))
        node = {"$": "tensor", "dtype": str(value.dtype)[6:], "shape": list(value.shape), "buffer": buffer}
    if type(value).__name__ in _VISION and is_from(type(value), "torchvision"):
        node["vision"] = type(value).__name__
        if node["vision"] == "BoundingBoxes":
            node |= {"format": value.format.name, "canvas": list(value.canvas_size)}
    return node


def _tensor(node: dict[str, Any], decoder: Decoder) -> Any:
    import torch

    dtype = vars(torch).get(node["dtype"])
    if not isinstance(dtype, torch.dtype) or "q" in node["dtype"]:
        raise CodecError(f"{node['dtype'][:40]!r} is not a dtype of this torch")
    data = decoder.sized(node, dtype.itemsize)
    tensor = (
        torch.frombuffer(data, dtype=dtype).reshape(node["shape"])
        if len(data)
        else torch.empty(node["shape"], dtype=dtype)
    )
    return _as_vision_type(tensor, node)


def _view(node: dict[str, Any], decoder: Decoder) -> Any:
    memory, shape, strides = (
        decoder.decode(node["memory"]),
        checked_shape(node["shape"]),
        checked_shape(node["strides"]),
    )
    is_flat = node["memory"]["$"] in ("array", "tensor") and memory.ndim == 1
    if not is_flat or 0 in shape or span(shape, strides) > len(memory):
        raise CodecError(f"a view of shape {shape} does not fit its memory")
    if math.prod(shape) * memory.itemsize > LARGEST_KEPT_VIEW:
        raise CodecError(f"a view of shape {shape} is too large")
    view = restrided(memory, shape, strides)
    return _as_vision_type(view, node) if is_tensor(view) else view


def _as_vision_type(tensor: Any, node: dict[str, Any]) -> Any:
    # A fixed list of ours, not a class that the file names.
    if node.get("vision") in _VISION and importlib.util.find_spec("torchvision"):
        from torchvision import tv_tensors

        if node["vision"] == "BoundingBoxes":
            return tv_tensors.BoundingBoxes(tensor, format=node["format"], canvas_size=tuple(node["canvas"]))
        return tensor.as_subclass(getattr(tv_tensors, node["vision"]))
    return tensor


def _sparse(node: dict[str, Any], decoder: Decoder) -> Any:
    import torch

    indices, values = (_tensor(node[part], decoder) for part in ("indices", "values"))
    return torch.sparse_coo_tensor(indices, values, checked_shape(node["shape"]), check_invariants=True).coalesce()


def _image(node: dict[str, Any], decoder: Decoder) -> Any:
    from PIL import Image

    (width, height), data = checked_shape(node["size"]), decoder.buffer(node)
    if width * height > 8 * len(data) or max(width, height) > 2**20:
        raise CodecError(f"an image of {width}×{height} cannot be in {len(data)} bytes")
    image = Image.frombytes(node["mode"], (width, height), bytes(data))
    if node["palette"]:
        image.putpalette(node["palette"][1], node["palette"][0])
    if node["transparency"] is not None:
        image.info["transparency"] = decoder.decode(node["transparency"])
    return image


@lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """`namedtuple` accepts nothing but identifiers."""
    return collections.namedtuple(name, fields, rename=True)


def _named(node: dict[str, Any], decoder: Decoder) -> Any:
    fields = decoder.decode(node["fields"])
    return _named_tuple(node["name"], tuple(fields))(*fields.values())


def _unknown(node: dict[str, Any], decoder: Decoder) -> Unknown:
    summary = Unknown(*rebuilt(Summary, node["summary"]))
    summary.parts = dict(decoder.decode(node["parts"]))
    return summary
