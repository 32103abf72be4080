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
    """The sending end of a `ProcessInput`. Use it as `with Producer() as out:` in the program that makes samples.

    One copy of the program runs for each worker of each rank. By default each copy sends every sample, in the same
    order, and its reader keeps its own share. If the block ends with an exception, the reader raises too.

    Args:
        count: The number of samples that this copy will send. The reader checks it.
        shapes: The shape of some fields, by name, with `None` for an axis of any size. The reader checks them.
        sharded: Whether this copy sends only its own share of the samples, which saves making the others.

    Attributes:
        shard: The number of this copy's share, from 0.
        shards: The number of shares.

    Raises:
        RuntimeError: If the program was not started by a `ProcessInput`.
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
        """Send one sample. The call returns once the sample is in the pipe, so a slow reader holds the program back.

        Args:
            name: The sample's name, which becomes the `source` of its records.
            **fields: Arrays, text, numbers, lists or dicts of these, SciPy sparse arrays, or results of `sparse`.

        Raises:
            TypeError: If a field is of a type that cannot be sent.
            RuntimeError: If called outside the `with` block.
        """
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
        """Return a field for `send` that arrives as a sparse COO tensor.

        Args:
            indices: The coordinates of the entries, with one row for each axis.
            values: The value of each entry.
            shape: The shape of the whole tensor.
        """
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
    """Encode the types that the codec does not know: sparse arrays, named tuples and array-like objects."""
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
