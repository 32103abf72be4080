"""Values as JSON and raw buffers. Decoding runs and imports nothing that the data names.

The producer uses this, so it imports only NumPy and the standard library.
"""

from __future__ import annotations

import enum
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

MAX_DEPTH, _MAX_AXES = 64, 32
_DTYPE = re.compile(
    r"[<>|=]?(?:[biufc]\d{1,2}|[SU]\d{1,6}|[mM]8(?:\[\w{1,8}\])?)|bool|u?int\d{1,2}|float\d{2}|complex\d{2,3}"
)


class CodecError(ValueError):
    pass


class Encoder:
    """Turns values into JSON nodes, and collects their raw data in `buffers`.

    `other` is called with each value that is of no built-in or NumPy type, and gives a node for it.
    """

    def __init__(self, other: Callable[[Any, Encoder], Any] | None = None) -> None:
        self.buffers: list[Any] = []
        self._other, self._depth = other, 0

    def buffer(self, data: Any) -> int:
        self.buffers.append(data)
        return len(self.buffers) - 1

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool or kind is str or (kind is int and abs(value) < 2**63):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": str(value)}
        if self._depth >= MAX_DEPTH // 2:
            raise CodecError(f"a value is nested more than {MAX_DEPTH // 2} deep, or holds itself")
        self._depth += 1
        try:
            return self._compound(value)
        finally:
            self._depth -= 1

    def _compound(self, value: Any) -> Any:
        if is_plain_array(value):
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {"$": kind, "dtype": value.dtype.str, "shape": list(value.shape), "buffer": self.buffer(data)}
        if isinstance(value, enum.Enum):
            return self.encode(value.value)
        if isinstance(value, str | os.PathLike):
            return str(value)
        if isinstance(value, bytes | bytearray):
            return {"$": "bytes", "buffer": self.buffer(value)}
        if type(value) is int:
            return {"$": "int", "text": hex(value)}
        if type(value) is complex:
            return {"$": "complex", "items": [self.encode(value.real), self.encode(value.imag)]}
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, tuple | set | frozenset) and not (self._other and hasattr(value, "_fields")):
            return {"$": "tuple" if isinstance(value, tuple) else "set", "items": list(map(self.encode, value))}
        if isinstance(value, Mapping):
            items = [(self.encode(key), self.encode(value[key])) for key in value.keys()]  # noqa: SIM118
            if all(isinstance(key, str) and key != "$" for key, _ in items):
                return dict(items)
            return {"$": "dict", "items": list(map(list, items))}
        if self._other is None:
            raise CodecError(f"a {type(value).__name__} cannot be encoded; use arrays, text, numbers, lists and dicts")
        return self._other(value, self)


def is_plain_array(value: Any) -> bool:
    """Whether a value is a NumPy array or scalar whose bytes are all there is to it."""
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy and bool(_DTYPE.fullmatch(value.dtype.str) and value.dtype.itemsize)


class Decoder:
    """Turns nodes back into values, with arrays as views of `buffers`. `kinds` decodes any further `$` tags."""

    def __init__(
        self, buffers: Sequence[Any] = (), kinds: Mapping[str, Callable[[Any, Decoder], Any]] | None = None
    ) -> None:
        self._buffers, self._kinds, self._depth = buffers, kinds or {}, 0

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list | dict):
            return node
        if self._depth >= MAX_DEPTH:
            raise CodecError(f"a value is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        try:
            if isinstance(node, list):
                return list(map(self.decode, node))
            return self._tagged(node) if "$" in node else {key: self.decode(item) for key, item in node.items()}
        except CodecError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError, SyntaxError) as error:
            raise CodecError(
                f"a malformed {str(node.get('$', 'value'))[:20] if isinstance(node, dict) else 'list'}: {error}"
            ) from None
        finally:
            self._depth -= 1

    def _tagged(self, node: dict[str, Any]) -> Any:
        kind = node["$"]
        if kind in ("array", "scalar"):
            if not _DTYPE.fullmatch(node["dtype"]):
                raise CodecError(f"{node['dtype'][:40]!r} is not a dtype")
            dtype = np.dtype(node["dtype"])
            array = np.frombuffer(self.sized(node, dtype.itemsize), dtype).reshape(node["shape"])
            return array[()] if kind == "scalar" else array
        if kind == "bytes":
            return bytes(self.buffer(node))
        if kind in ("float", "int"):
            return float(node["text"]) if kind == "float" else int(node["text"], 16)
        if kind in self._kinds:
            return self._kinds[kind](node, self)
        makers: dict[str, Any] = {"tuple": tuple, "set": set, "dict": dict, "complex": lambda parts: complex(*parts)}
        if kind not in makers:
            raise CodecError(f"{str(kind)[:40]!r} is not a kind of value")
        return makers[kind](map(self.decode, node["items"]))

    def buffer(self, node: dict[str, Any]) -> Any:
        number = node["buffer"]
        if type(number) is not int or not 0 <= number < len(self._buffers):
            raise CodecError(f"there is no buffer {str(number)[:20]}")
        return self._buffers[number]

    def sized(self, node: dict[str, Any], itemsize: int) -> Any:
        """The node's buffer, once it is known to hold just the declared shape. Nothing is allocated before."""
        data, shape = self.buffer(node), checked_shape(node["shape"])
        if math.prod(shape) * itemsize != len(data):
            raise CodecError(
                f"an array of shape {shape} needs {math.prod(shape) * itemsize} bytes, but has {len(data)}"
            )
        return data


def checked_shape(shape: Any) -> tuple[int, ...]:
    is_shape = isinstance(shape, list) and len(shape) <= _MAX_AXES
    if not (is_shape and all(type(size) is int and 0 <= size < 2**40 for size in shape)):
        raise CodecError(f"{str(shape)[:60]} is not a shape")
    return tuple(shape)
