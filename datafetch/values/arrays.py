"""Read the numbers of a tensor, array or image without disturbing it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np

from datafetch.interrupts import faults, ignoring
from datafetch.values.views import expanded_view, restrided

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
    """The same memory as a plain tensor, so that no subclass's `__torch_function__` runs. May be `Unreadable`."""
    import torch

    if type(tensor) is not torch.Tensor and not tensor.is_nested:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            # Its own memory is empty. Asking a DTensor for its numbers would make this rank wait for the others.
            raise Unreadable(f"not read: a {type(tensor).__name__} keeps its numbers elsewhere, perhaps on other ranks")
        tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def host_numbers(value: Any) -> np.ndarray | None:
    """The numbers of a dense tensor in host memory. `None` for any other, as reading one may wait for a device."""
    if is_tensor(value) and value.is_cpu and not value.is_nested and str(value.layout) == "torch.strided":
        with ignoring(Unreadable, BufferError, TypeError, RuntimeError):  # NumPy lacks the type, or it has no memory
            return numbers_of(value)
    return None


def bytes_of(tensor: Any) -> np.ndarray:
    """The memory of a contiguous CPU tensor, whatever its dtype."""
    import torch

    return np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def numbers_of(value: Any) -> np.ndarray:
    """The value as a NumPy array, without a copy where possible. A sparse or nested tensor gives its stored values."""
    if type(value) is _tensor_type or is_tensor(value):
        torch = sys.modules["torch"]
        is_plain = type(value) is _tensor_type and value.dtype in (
            torch.float32,
            torch.uint8,
            torch.int64,
            torch.float64,
        )
        if is_plain and value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_neg()):
            return _view(value.detach() if value.requires_grad else value)
        return _tensor_numbers(base_tensor(value))
    if is_image(value):
        return np.asarray(decoded(value))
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
    if view := expanded_view(tensor):
        # Moving or converting the view itself would expand it.
        numbers: np.ndarray = restrided(_tensor_numbers(view.memory), view.shape, view.strides)
        return numbers
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        tensor = tensor.float()
    elif dtype is torch.complex32:
        tensor = tensor.to(torch.complex64)
    return _view(tensor)


class _Capsule:
    """Hands a tensor to `np.from_dlpack` without `Tensor.__dlpack__`, whose checks cost more than the view."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return sys.modules["torch"].to_dlpack(self._tensor)


def _view(tensor: Any) -> np.ndarray:
    # Tensor.numpy() would mark the user's storage as not resizable for good.
    return np.from_dlpack(_Capsule(tensor))


def arrow_pixels(image: Any) -> object | None:
    """A decoded RGB image's memory as the capsule of an Arrow array, or `None` where Pillow cannot export it safely."""
    if not _has_arrow_export() or is_lazy(image):
        return None
    try:
        memory = image.im
        # The export crashes on memory that Pillow has borrowed, and ignores the padding of aligned rows.
        if (
            memory.mode != "RGB"
            or 0 in memory.size
            or image.readonly
            or sys.modules["PIL.Image"].core.get_alignment() != 1
        ):
            return None
        return cast(object, memory.__arrow_c_array__())
    except ValueError:  # The image is closed, or lies in several blocks of memory.
        return None


@cache
def _has_arrow_export() -> bool:
    """Pillow 11.2 has the export too, but never frees an image that went through it."""
    import PIL

    return tuple(map(int, PIL.__version__.split(".")[:2])) >= (11, 3)


def is_lazy(image: Any) -> bool:
    """Whether PIL has yet to decode this image."""
    attributes = vars(image)
    if attributes.get("tile"):
        return True
    if "fp" not in attributes:
        return False
    # WebP, ICNS and a few other formats list no tiles until they are loaded. `_im` was `im` before Pillow 11.
    has_pixels = attributes.get("_im", attributes.get("im")) is not None
    return not has_pixels or (image.format == "WEBP" and attributes.get("_WebPImageFile__loaded", 0) != image.tell())


def decoded(image: Any) -> Any:
    """The image's pixels, from a second handle if it is still lazy.

    Decoding the user's own object would move its errors and its cost, and would defeat `draft()`.
    """
    if not is_lazy(image):
        return image
    from PIL import Image

    try:
        with _origin_of(image) as origin, Image.open(origin) as twin:
            twin.seek(image.tell())
            twin.draft(image.mode, image.size)
            if (twin.mode, twin.size) != (image.mode, image.size):
                raise Unreadable("not decoded yet")
            return twin.copy()
    except faults(OSError) as error:
        raise Unreadable(f"cannot be decoded: {error}") from error


@contextmanager
def _origin_of(image: Any) -> Iterator[Any]:
    """The path of a lazy image, or else its stream, whose position is put back afterwards.

    A stream's `name` is of no use: that of a member of an archive is not a path.
    """
    if image.filename:
        yield image.filename
        return
    if image.fp is None or getattr(image.fp, "closed", False):
        raise Unreadable("not decoded yet")
    position = image.fp.tell()
    try:
        yield image.fp
    finally:
        image.fp.seek(position)
