"""Copies of values as immutable bytes, which no later op can reach and which cross processes cheaply.

These bytes are pickles, made and read by one run of one program. They are never written to a file.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import types
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from datafetch.interrupts import faults
from datafetch.pickling import stored
from datafetch.values.arrays import base_tensor, bytes_of, decoded, is_image, is_tensor
from datafetch.values.packages import package_of
from datafetch.values.pickles import pickle_without_secrets
from datafetch.values.views import LARGEST_KEPT_VIEW, View, expanded_view, restrided


@stored
@dataclass(frozen=True)
class Uncopied:
    """Stands in the place of something that could not be copied."""

    type: str
    reason: str


@stored
class Frozen(NamedTuple):
    skeleton: bytes
    buffers: tuple[bytes, ...]
    gaps: tuple[str, ...]

    def thaw(self) -> Any:
        """A new copy on each call, so that a caller's edits never reach the record."""
        try:
            return pickle.loads(self.skeleton, buffers=[bytearray(buffer) for buffer in self.buffers])
        except faults() as error:
            return Uncopied("value", f"could not be rebuilt: {type(error).__name__}: {error}")

    def without_secrets(self, more: Collection[str | bytes] = ()) -> Frozen:
        """This copy with its credentials hidden, and the texts in `more`. It is the same object if it has none."""
        skeleton = pickle_without_secrets(self.skeleton, more)
        return self if skeleton is self.skeleton else self._replace(skeleton=skeleton)


class TooLarge(Exception):
    pass


class NotCopyable(Exception):
    pass


def freeze(value: Any, room: float = float("inf"), pool: dict[bytes, bytes] | None = None) -> Frozen:
    """Copy a value. Buffers that equal one in `pool`, which has them by their hashes, are shared with it."""
    file, buffers, shared = _File(), list[bytes](), {} if pool is None else pool
    file.room = room

    def take(buffer: pickle.PickleBuffer) -> None:
        file.spend(buffer.raw().nbytes)
        # Python's own hash of so many bytes would take longer than copying them.
        digest = xxhash.xxh3_128_digest(buffer.raw())
        if digest not in shared:
            shared[digest] = buffer.raw().tobytes()
        buffers.append(shared[digest])

    pickler = _Pickler(file, protocol=5, buffer_callback=take)
    pickler.gaps, pickler.file = [], file
    try:
        pickler.dump(value)
    except TooLarge:
        raise
    except faults() as error:
        raise NotCopyable(f"{type(error).__name__}: {error}") from error
    for part, gap in pickler.gaps:
        if part is value:
            raise NotCopyable(gap.reason)
    return Frozen(file.getvalue(), tuple(buffers), tuple(dict.fromkeys(gap.type for _, gap in pickler.gaps)))


class _File(io.BytesIO):
    room: float

    def spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise TooLarge

    def write(self, data: Any) -> int:
        self.spend(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(pickle.Pickler):
    gaps: list[tuple[object, Uncopied]]
    file: _File

    def reducer_override(self, obj: Any) -> Any:
        try:
            return self._reduce(obj)
        except TooLarge:
            raise
        except faults() as error:
            gap = Uncopied(type(obj).__name__, str(error) or type(error).__name__)
            self.gaps.append((obj, gap))
            return gap.__reduce_ex__(5)

    def _reduce(self, obj: Any) -> Any:
        if isinstance(obj, type):
            if _importable(obj) or obj.__module__ == "builtins":
                return NotImplemented
            _LOCAL_CLASSES[id(obj)] = obj
            return _local_class, (id(obj), obj.__qualname__)
        if isinstance(obj, types.FunctionType):
            if not _importable(obj):
                raise NotCopyable("a local function")
            return NotImplemented
        # As Python's own texts, in which credentials can be hidden.
        if type(obj) in (np.str_, np.bytes_):
            return type(obj), (obj.item(),)
        if type(obj) is np.ndarray and obj.dtype.kind in "US" and 0 < obj.nbytes <= self.file.room:
            return np.array, (obj.tolist(), obj.dtype)
        if isinstance(obj, np.ndarray):
            if type(obj) is np.ndarray and (view := _kept_view(obj)):
                return restrided, tuple(view)
            if obj.nbytes > self.file.room:
                raise TooLarge
            return np.ascontiguousarray(obj).__reduce_ex__(5) if _scattered(obj) else NotImplemented
        if is_tensor(obj):
            return _reduce_tensor(obj, self.file.room)
        if is_image(obj):
            image = decoded(obj)
            palette = (image.palette.mode, image.getpalette(None)) if image.palette else None
            info = {key: item for key, item in image.info.items() if key == "transparency"}
            return _image, (image.mode, image.size, pickle.PickleBuffer(image.tobytes()), palette, info)
        if type(obj) is defaultdict and not _importable(obj.default_factory):
            return defaultdict, (None,), None, None, iter(obj.items())
        if type(obj) in copyreg.dispatch_table or package_of(type(obj)).startswith("torch"):
            return NotImplemented
        if hasattr(type(obj), "__del__"):
            raise NotCopyable("it owns a resource that a copy would release")
        if _iterates_its_own_way(obj):
            # Pickle would ask the object for its items, which may load them. These are the ones that it stores.
            items = (iter(list.copy(obj)), None) if isinstance(obj, list) else (None, iter(dict.items(obj)))
            return copyreg.__newobj__, (type(obj),), obj.__getstate__(), *items  # type: ignore[attr-defined]
        return obj.__reduce_ex__(5)


def _iterates_its_own_way(obj: Any) -> bool:
    """Whether a subclass of list or dict overrides the method through which pickle gets its items."""
    kind = type(obj)
    if not issubclass(kind, list | dict) or kind.__reduce__ is not object.__reduce__:
        return False
    method = kind.items if issubclass(kind, dict) else kind.__iter__
    return isinstance(method, types.FunctionType) and kind.__reduce_ex__ is object.__reduce_ex__


def _kept_view(value: Any) -> View | None:
    view = expanded_view(value)
    if view and value.nbytes > LARGEST_KEPT_VIEW:
        raise NotCopyable(f"a view that expands to {value.nbytes / 2**20:,.0f} MiB")
    return view


def _scattered(array: np.ndarray) -> bool:
    return type(array) is np.ndarray and not array.flags.forc


def _importable(obj: Any) -> bool:
    found: Any = sys.modules.get(getattr(obj, "__module__", ""))
    for name in getattr(obj, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is obj


# Classes defined inside functions have no importable name, but they keep their address across a fork.
_LOCAL_CLASSES: dict[int, type] = {}


@stored
def _local_class(address: int, name: str) -> type:
    waiting: list[type] = [] if address in _LOCAL_CLASSES else [object]
    while waiting:
        cls = waiting.pop()
        if id(cls) == address and cls.__qualname__ == name:
            _LOCAL_CLASSES[address] = cls
            break
        waiting.extend(type.__subclasses__(cls))
    if address not in _LOCAL_CLASSES:
        raise LookupError(f"the class {name} exists only in the worker")
    return _LOCAL_CLASSES[address]


def _reduce_tensor(tensor: Any, room: float) -> Any:
    import torch

    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        return (tensor.detach() if tensor.is_meta else tensor.detach().cpu()).__reduce_ex__(5)
    if view := _kept_view(base_tensor(tensor)):
        return _tensor_view, (view, type(tensor), vars(tensor))
    if base_tensor(tensor).nbytes > room:
        raise TooLarge
    dense = base_tensor(tensor).cpu().resolve_conj().resolve_neg().contiguous()
    raw = bytes_of(dense)
    return _tensor, (pickle.PickleBuffer(raw.data), dense.dtype, tuple(dense.shape), type(tensor), vars(tensor))


@stored
def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], cls: type, attributes: dict[str, Any]) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.numel():
        source = memoryview(data)
        raw = torch.frombuffer(bytearray(source) if source.readonly else source, dtype=torch.uint8)
        tensor.view(-1).view(torch.uint8).copy_(raw)
    return _as_class(tensor, cls, attributes)


@stored
def _tensor_view(view: View, cls: type, attributes: dict[str, Any]) -> Any:
    return _as_class(restrided(*view), cls, attributes)


def _as_class(tensor: Any, cls: type, attributes: dict[str, Any]) -> Any:
    if cls is not type(tensor):
        tensor = tensor.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor


@stored
def _image(mode: str, size: tuple[int, int], data: Any, palette: Any, info: dict[Any, Any]) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, bytes(data))
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info.update(info)
    return image
