"""Views that show more numbers than their memory holds, such as broadcast tensors and sliding windows.

A contiguous copy of one may be far larger than the machine's memory, so nothing here makes one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datafetch.pickling import stored

# A view of up to this many numbers is cheaper to copy than to take apart.
SMALL_VIEW = 1 << 14
# Whoever reads a kept view may expand it, so no larger one is kept, or accepted from a file.
LARGEST_KEPT_VIEW = 1 << 28
_BLOCK = 1 << 18


@stored
class View(NamedTuple):
    """A flat tensor or array, and the shape and strides (in numbers, not bytes) with which a view shows it."""

    memory: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many places of memory lie between a view's first number and its last, both included."""
    return 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True))


def expanded_view(value: Any) -> View | None:
    """Take apart a plain strided tensor or array that repeats its memory. `None` for any other, or a small one."""
    shape = tuple(value.shape)
    size, is_numpy = math.prod(shape), isinstance(value, np.ndarray)
    if size <= SMALL_VIEW or (value.flags.forc if is_numpy else value.is_contiguous()):
        return None
    if 0 in (value.strides if is_numpy else value.stride()):
        once: Any = value[_first_of_repeats(value.strides if is_numpy else value.stride())]
        if math.prod(once.shape) < size and expanded_view(once) is None:
            once = np.ascontiguousarray(once) if is_numpy else once.contiguous()
            value = np.broadcast_to(once, shape) if is_numpy else once.expand(shape)
    if is_numpy and (value.dtype.hasobject or any(step < 0 or step % value.itemsize for step in value.strides)):
        return None
    strides = tuple(step // value.itemsize for step in value.strides) if is_numpy else value.stride()
    if (length := span(shape, strides)) >= size:
        return None
    return View(restrided(value, (length,), (1,)), shape, strides)


@stored
def restrided(memory: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A view of a tensor's or array's memory. Pickled copies name this function."""
    if isinstance(memory, np.ndarray):
        return np.lib.stride_tricks.as_strided(memory, shape, [step * memory.itemsize for step in strides])
    return memory.as_strided(shape, strides)


def _first_of_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(None) if stride else slice(1) for stride in strides)


def without_repeats(numbers: np.ndarray) -> np.ndarray:
    """The array with each broadcast axis cut to length 1."""
    return numbers[_first_of_repeats(numbers.strides)] if numbers.size and 0 in numbers.strides else numbers


def overlaps(numbers: np.ndarray) -> bool:
    """Whether a large array shows more numbers than its memory holds."""
    is_large = numbers.size > SMALL_VIEW and not numbers.flags.forc
    return is_large and span(numbers.shape, numbers.strides) < numbers.nbytes - numbers.itemsize


def blocks(numbers: np.ndarray) -> Iterator[np.ndarray]:
    """The array's numbers in C order, as flat pieces. Only a small piece is ever copied."""
    if numbers.flags.c_contiguous or numbers.size <= _BLOCK:
        yield numbers.ravel()
    elif (rows := _BLOCK // (numbers.size // len(numbers))) == 0:
        for row in numbers:
            yield from blocks(row)
    else:
        for start in range(0, len(numbers), rows):
            yield numbers[start : start + rows].ravel()
