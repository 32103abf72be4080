"""Copy the numbers of arrays, tensors and images as bytes, and write back those that have changed."""

from __future__ import annotations

import functools
import math
import operator
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from datafetch.values.arrays import base_tensor, bytes_of, is_image, is_tensor
from datafetch.values.statistics import text_fingerprint

# Copies take this much memory at most. The rest go to a temporary file.
_MEMORY_BYTES = 1 << 26
# Numbers are copied and compared in blocks of about this size.
BLOCK_BYTES = 1 << 22


class Copies:
    """Keeps blocks of bytes: the first in memory, and the others in a temporary file that has no name."""

    def __init__(self) -> None:
        self.memory_left = _MEMORY_BYTES
        self._file: IO[bytes] | None = None

    def keep(self, data: bytes) -> Callable[[], bytes]:
        """Return a function that gives `data` back, or raises the `OSError` that says why it could not be kept."""
        if len(data) <= self.memory_left:
            self.memory_left -= len(data)
            return lambda: data
        try:
            return functools.partial(self._read, self._write(data), len(data))
        except OSError as error:
            return functools.partial(_refuse, str(error))

    def _write(self, data: bytes) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            # Other programs need the disk too.
            self._file_bytes = shutil.disk_usage(tempfile.gettempdir()).free // 2
        start = self._file.seek(0, 2)
        if start + len(data) > self._file_bytes or self._file.write(data) != len(data):
            raise OSError(f"{tempfile.gettempdir()} has too little room")
        return start

    def _read(self, start: int, size: int) -> bytes:
        assert self._file is not None
        self._file.seek(start)
        return self._file.read(size)


def _refuse(reason: str) -> bytes:
    raise OSError(f"it was changed in place, and no copy could be kept ({reason}).")


class SavedArrays:
    """The numbers of some arrays of one class, or some tensors of one dtype and device, or some images."""

    def __init__(self, arrays: list[Any], copies: Copies) -> None:
        self._arrays = arrays
        self._form = operator.attrgetter(*(("size", "mode") if is_image(arrays[0]) else ("shape", "dtype")))
        # Rows mostly have the same form, which is then held once.
        forms = list(map(self._form, arrays))
        distinct: dict[Any, Any] = {}
        self._forms: list[Any] = list(map(distinct.setdefault, forms, forms))
        data = _joined(arrays)
        self._fingerprint, self._copy = text_fingerprint(data), copies.keep(data)

    def restore(self) -> None:
        have_their_forms = list(map(self._form, self._arrays)) == self._forms
        if have_their_forms and text_fingerprint(_joined(self._arrays)) == self._fingerprint:
            return
        data, start = self._copy(), 0
        for array, form in zip(self._arrays, self._forms, strict=True):
            now = _joined([array])
            size = len(now) if self._form(array) == form else math.prod(form[0]) * form[1].itemsize
            before, start = data[start : start + size], start + size
            if before != now or self._form(array) != form:
                _write(array, before, *form)


def _joined(arrays: list[Any]) -> bytes:
    if is_image(arrays[0]):
        return b"".join(image.tobytes() for image in arrays)
    if not is_tensor(arrays[0]):
        return b"".join(map(np.ndarray.tobytes, arrays))
    torch = sys.modules["torch"]
    plain = arrays if type(arrays[0]) is torch.Tensor else map(base_tensor, arrays)
    with torch.no_grad():
        return bytes_of(torch.cat(list(map(torch.flatten, plain))).cpu()).tobytes()


def _write(array: Any, data: bytes, shape: Any, dtype: Any) -> None:
    if is_image(array):
        array.frombytes(data)
    elif is_tensor(array):
        torch = sys.modules["torch"]
        before = (torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(shape)
        if (array.shape, array.dtype) != (shape, dtype):
            array.data = before.to(array.device)
            return
        with torch.inference_mode(array.is_inference()):
            base_tensor(array).data.copy_(before)
    else:
        if array.shape != shape:
            array.resize(shape, refcheck=array.size != math.prod(shape))
        np.asarray(array)[...] = np.frombuffer(data, dtype).reshape(shape)


def blocks_of(array: Any) -> Iterator[Any]:
    """Views that cover a large array or tensor, none of them larger than a block."""
    array = base_tensor(array) if is_tensor(array) else np.asarray(array)
    if array.nbytes <= BLOCK_BYTES or not array.ndim:
        yield array
    elif len(array) == 1:
        yield from blocks_of(array[0, ...])
    else:
        step = max(1, BLOCK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from blocks_of(array[start : start + step])


def is_private(array: Any) -> bool:
    """Whether an array's memory is surely this process's own, so that a forked worker changes only its copy of it."""
    if is_tensor(array):
        return bool(array.is_cpu and not array.is_shared() and array.untyped_storage().resizable())
    return is_image(array) or _owner(array).base is None


def is_writable_memory(array: Any) -> bool:
    """Whether an array has numbers in memory that can be written. Those of a mapped file are the file's."""
    if is_tensor(array):
        is_dense = str(array.layout) == "torch.strided" and not (array.is_nested or array.is_meta or array.is_quantized)
        is_plain = type(array).__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__
        if not (is_dense and is_plain) or type(array).__name__.startswith("Uninitialized"):
            return False
        # An expanded view refuses to be written, and FSDP frees a storage while its tensor lives on.
        return bool(array.untyped_storage().nbytes() >= array.nbytes)
    return bool(array.flags.writeable) and not writes_to_file(array)


def writes_to_file(array: Any) -> bool:
    return isinstance(array, np.ndarray) and getattr(_owner(array), "mode", None) in ("r+", "w+")


def _owner(array: Any) -> Any:
    """The array of which this one is a view, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
