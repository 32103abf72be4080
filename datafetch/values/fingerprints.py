"""Fingerprints of a sample and of a batch that are cheap enough for every one, as they read few numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import xxhash

from datafetch.interrupts import faults
from datafetch.values.arrays import is_array, is_tensor, numbers_of
from datafetch.values.finite import is_finite
from datafetch.values.statistics import grid, may_be_non_finite, text_fingerprint
from datafetch.values.walk import NUMBERS, Cut, all_leaves, is_series, is_unread, is_vector, leaves

_NUMBERS_PER_FIELD = 64
# An array of up to this many bytes is hashed whole. Of a larger one, so many evenly spaced numbers are.
_WHOLE_BYTES, _SPACED_NUMBERS = 1 << 16, 1024


def strided_fingerprint(value: Any) -> int:
    """Hash a sample by a few dozen numbers of each field. Saved captures hold these, so the result must not change."""
    parts = []
    for _, leaf in leaves(value):
        if type(leaf) is int or isinstance(leaf, (str, bytes)):
            parts.append(repr(leaf).encode())
            continue
        try:
            if is_tensor(leaf) and not leaf.is_cpu:
                raise LookupError
            if is_array(leaf) or isinstance(leaf, float | np.generic) or is_vector(leaf) or is_series(leaf):
                numbers = numbers_of(leaf)
                if not numbers.dtype.hasobject:
                    parts += (repr(numbers.shape).encode(), grid(numbers, _NUMBERS_PER_FIELD).tobytes())
        except faults():
            parts.append(type(leaf).__name__.encode())
    return text_fingerprint(b"|".join(parts))


def is_strided_whole(leaf: Any) -> bool:
    """Whether `strided_fingerprint` depends on all of the contents of this leaf in host memory."""
    if type(leaf) is int or isinstance(leaf, str | bytes):
        return True
    if not (is_array(leaf) or isinstance(leaf, float | np.generic) or is_vector(leaf) or is_series(leaf)):
        return False
    numbers = numbers_of(leaf)
    return not numbers.dtype.hasobject and grid(numbers, _NUMBERS_PER_FIELD).size == numbers.size


def batch_fingerprint(batch: Any) -> tuple[int, bool | None]:
    """A batch's fingerprint, and what `is_finite` says of it. Journals hold these, so the result must not change.

    It never waits for a device, whose tensors count by their shapes.
    """
    shapes: list[object] = []
    # Small arrays are joined by their dtype, since a call for each would cost more than their numbers do.
    pieces: dict[Any, list[bytes]] = defaultdict(list)
    is_sure = True
    for _, leaf in all_leaves(batch):
        try:
            if leaf.is_cpu if is_tensor(leaf) else _has_numbers(leaf):
                numbers = numbers_of(leaf)
                shapes.append(numbers.shape)
                if numbers.nbytes > _WHOLE_BYTES:
                    is_sure = is_sure and not may_be_non_finite(numbers)
                    numbers = grid(numbers, _SPACED_NUMBERS)
                pieces[numbers.dtype].append(numbers.tobytes())
            elif is_tensor(leaf):
                shapes.append(tuple(leaf.shape))
                is_sure = False
            elif isinstance(leaf, str | bytes) or is_vector(leaf):
                shapes.append(leaf)
            else:
                is_sure = is_sure and not (type(leaf) is Cut or is_unread(leaf))
        except faults():
            is_sure = False
    digest = xxhash.xxh3_64(ascii(shapes).encode())
    for dtype, some in pieces.items():
        if dtype.hasobject:
            is_sure = False
            continue
        digest.update(data := b"".join(some))
        if dtype.kind in "fc":
            numbers = np.frombuffer(data, dtype)
            is_sure = is_sure and math.isfinite(abs(np.vdot(numbers, numbers)))
    return digest.intdigest(), is_sure or is_finite(batch)


def is_hashed_whole(leaf: Any) -> bool:
    """Whether `batch_fingerprint` depends on all of the contents of this leaf in host memory."""
    if is_tensor(leaf) or _has_numbers(leaf):
        numbers = numbers_of(leaf)
        return numbers.nbytes <= _WHOLE_BYTES and not numbers.dtype.hasobject
    return isinstance(leaf, str | bytes) or is_vector(leaf)


def _has_numbers(leaf: Any) -> bool:
    if is_array(leaf) or isinstance(leaf, NUMBERS) or is_series(leaf):
        return True
    return is_vector(leaf) and not isinstance(leaf[0], str)
