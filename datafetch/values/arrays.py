"""Read the numbers of a tensor, array or image without disturbing it."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from typing import Any

import numpy as np

# Known once the user has imported their libraries.
_tensor_type: Any = None
_image_type: Any = None


class Unreadable(Exception):
    """A value has no numbers that can be read. The message says why."""


def is_tensor(value: object) -> bool:
    global _tensor_type
    if _tensor_type is None:
        _tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return _tensor_type is not None and isinstance(value, _tensor_type)


def image_type() -> Any:
    global _image_type
    if _image_type is None:
        _image_type = getattr(sys.modules.get("PIL.Image"), "Image", None)
    return _image_type


def is_image(value: object) -> bool:
    return image_type() is not None and isinstance(value, _image_type)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_image(value)


def base_tensor(tensor: Any) -> Any:
    """The same memory as a plain tensor, so that no subclass's `__torch_function__` runs."""
    import torch

    if type(tensor) is not torch.Tensor and not tensor.is_nested:
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def bytes_of(tensor: Any) -> np.ndarray:
    """The memory of a contiguous CPU tensor, whatever its dtype."""
    import torch

    return np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def numbers_of(value: Any) -> np.ndarray:
    """A view where one is possible. Of a sparse or nested tensor, the stored values."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.dtype in (torch.float32, torch.uint8, torch.int64)
        if is_plain and value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_neg()):
            return _view(value.detach() if value.requires_grad else value)
        return _tensor_numbers(base_tensor(value))
    if is_image(value):
        return _pixels(decoded(value))
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.compressed())
    return np.asarray(value)


def _tensor_numbers(tensor: Any) -> np.ndarray:
    import torch

    if tensor.is_meta:
        raise Unreadable("holds no data")
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        tensor = tensor.float()
    elif dtype is torch.complex32:
        tensor = tensor.to(torch.complex64)
    return _view(tensor)


class _Capsule:
    """Spares the checks of `Tensor.__dlpack__`, which take longer than the rest of a look."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return sys.modules["torch"].to_dlpack(self._tensor)


def _view(tensor: Any) -> np.ndarray:
    # Tensor.numpy() would mark the user's storage as not resizable for good.
    return np.from_dlpack(_Capsule(tensor))


def _pixels(image: Any) -> np.ndarray:
    """PIL's own way packs a photo in pieces and joins them. One piece saves a copy."""
    if image.mode == "RGB":
        with suppress(Exception):
            image.load()
            width, height = image.size
            encoder = sys.modules["PIL.Image"]._getencoder("RGB", "raw", "RGB")
            encoder.setimage(image.im, (0, 0, width, height))
            return np.ndarray((height, width, 3), np.uint8, encoder.encode(height * width * 3)[2])
    return np.asarray(image)


def pixel_array(image: Any) -> object | None:
    """A decoded RGB image's memory as an Arrow array, where Pillow can show it rightly."""
    # The export takes rows for unpadded, and crashes on memory that Pillow has borrowed.
    if image.mode != "RGB" or is_lazy(image) or image.readonly or not (image.width and image.height):
        return None
    try:
        return image.im.__arrow_c_array__() if sys.modules["PIL.Image"].core.get_alignment() == 1 else None
    except Exception:
        return None


def is_lazy(image: Any) -> bool:
    """Whether PIL has yet to decode this image."""
    return bool(getattr(image, "tile", None))


def decoded(image: Any) -> Any:
    """The image's pixels, from a second handle if it is still lazy.

    Decoding the user's own object would move its errors and its cost, and would defeat `draft()`.
    """
    if not is_lazy(image):
        return image
    from PIL import Image

    if isinstance(image.fp, io.BytesIO):
        origin: Any = io.BytesIO(image.fp.getvalue())
    else:
        origin = image.filename or getattr(image.fp, "name", None)
        if not isinstance(origin, str | bytes) or not origin:
            raise Unreadable("not decoded yet")
    try:
        with Image.open(origin) as twin:
            twin.seek(image.tell())
            twin.draft(image.mode, image.size)
            if (twin.mode, twin.size) != (image.mode, image.size):
                raise Unreadable("not decoded yet")
            return twin.copy()
    except OSError as error:
        raise Unreadable(f"cannot be decoded: {error}") from error
