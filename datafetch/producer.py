"""Send samples to a `ProcessInput` from another program. It needs only NumPy and the standard library."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from datafetch.values.codec import CodecError, Encoder

__all__ = ["Producer"]

VERSION = 1
FD, SHARD, SHARDS = "DATAFETCH_FD", "DATAFETCH_SHARD", "DATAFETCH_SHARDS"
LENGTHS = struct.Struct("<QI")  # of the rest of the frame, and of its JSON


class Producer:
    """`with Producer() as out: out.send(name, input=..., target=...)`.

    One producer runs for each worker of each rank. By default each sends everything, and the reader keeps its share.
    To save that work, pass `sharded=True` and send only share number `shard` of `shards`.
    """

    def __init__(
        self,
        count: int | None = None,
        *,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        sharded: bool = False,
    ) -> None:
        if FD not in os.environ:
            raise RuntimeError(f"{FD} is not set. Start this program through datafetch.ProcessInput, which reads it.")
        self.shard, self.shards = int(os.environ[SHARD]), int(os.environ[SHARDS])
        self._fd, self._sent, self._is_open = int(os.environ[FD]), 0, False
        declared = {
            name: [None if size is None else int(size) for size in shape] for name, shape in (shapes or {}).items()
        }
        self._opening = {
            "version": VERSION,
            "count": None if count is None else int(count),
            "shapes": declared,
            "sharded": sharded,
        }

    def __enter__(self) -> Self:
        # The reader learns of our death by the pipe's end, so no child of ours may keep it open.
        os.set_inheritable(self._fd, False)
        self._write({"frame": "open", **self._opening}, [])
        self._is_open = True
        return self

    def send(self, name: str, /, **fields: Any) -> None:
        """Write one sample, and return once it is flushed. Fields are arrays, text, numbers or sparse triples."""
        if not self._is_open:
            raise RuntimeError("send() works inside `with Producer() as out:`.")
        encoder = Encoder(_other)
        nodes = {}
        for key, value in fields.items():
            try:
                nodes[key] = encoder.encode(value)
            except CodecError as error:
                raise TypeError(f"The field {key!r} of {name!r} cannot be sent: {error}.") from None
        self._write({"frame": "sample", "name": str(name), "fields": nodes}, encoder.buffers)
        self._sent += 1

    @staticmethod
    def sparse(indices: Any, values: Any, shape: Sequence[int]) -> _Sparse:
        """A COO triple: `indices` has a row for each axis. SciPy's sparse arrays can be sent as they are."""
        return _Sparse(np.asarray(indices, np.int64), np.asarray(values), [int(size) for size in shape])

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._is_open = False
        # After an exception there is no closing frame, so the reader does not take the stream for whole.
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self._write({"frame": "close", "count": self._sent}, [])
            os.close(self._fd)

    def _write(self, head: dict[str, Any], buffers: list[Any]) -> None:
        views = [memoryview(buffer) for buffer in buffers]
        text = json.dumps({**head, "buffers": [view.nbytes for view in views]}).encode()
        views.insert(0, memoryview(LENGTHS.pack(4 + len(text) + sum(map(len, views)), len(text)) + text))
        for view in views:
            while view:
                view = view[os.write(self._fd, view) :]


class _Sparse:
    def __init__(self, indices: np.ndarray, values: np.ndarray, shape: list[int]) -> None:
        self.indices, self.values, self.shape = indices, values, shape


def _other(value: Any, encoder: Encoder) -> Any:
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        value = Producer.sparse([matrix.row, matrix.col], matrix.data, matrix.shape)
    if isinstance(value, _Sparse):
        return {
            "$": "sparse",
            "indices": encoder.encode(value.indices),
            "values": encoder.encode(value.values),
            "shape": value.shape,
        }
    if isinstance(value, tuple):
        return encoder.encode(tuple(value))
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufc":
        return encoder.encode(array)
    raise CodecError(f"a {type(value).__name__} is no array, text or number")
