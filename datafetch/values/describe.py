"""Summarise any nested value, leaf by leaf."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Iterator, Sized
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from datafetch.interrupts import faults
from datafetch.values.arrays import Unreadable, is_image, is_tensor, numbers_of
from datafetch.values.secrets import data_without_secrets
from datafetch.values.statistics import (
    Statistics,
    bad_rows,
    fingerprint,
    grid,
    may_be_non_finite,
    rgb_statistics,
    statistics,
    tally,
    text_fingerprint,
)
from datafetch.values.summary import Field, Summary
from datafetch.values.views import without_repeats
from datafetch.values.walk import MAX_LEAVES, NUMBERS, Cut, Path, all_leaves, is_series, is_unread, is_vector, leaves

# Statistics by fingerprint, dtype and size: most ops hand most fields on unchanged.
Memo = dict[tuple[int, np.dtype[Any], int], Statistics]

_PREVIEW = 80
_PLAIN_NUMBERS = (int, float, bool)
_BYTE = np.dtype(np.uint8)
# A memory-mapped array may be far larger than memory; past this size only a grid of it is read.
_MOST_NUMBERS = 1 << 28
# An image with more colours than this is a photo, whose values are not counted.
_MOST_COLOURS = 1024
_new: Callable[[type[Field], tuple[Any, ...]], Field] = tuple.__new__


def describe(value: Any) -> Summary:
    """The type, shape, dtype, range, mean, spread and NaN count of each field of a nested value."""
    return summarise(value, {})


def summarise(value: Any, memo: Memo | None, *, count: bool = False) -> Summary:
    """Summarise a value, reusing the statistics in `memo`. With `count`, also count the values of masks and ids.

    With no `memo`, give only the spec (types, shapes and dtypes), for which no number is read.
    """
    fields, is_cut = [], False
    for path, leaf in leaves(value):
        fields.append(_field(path, leaf, memo, count))
        is_cut = is_cut or type(leaf) is Cut
    if is_cut and memo is not None:
        shown = {field.path for field in fields if field.type != "..."}
        fields += islice(_non_finite_past_the_cut(value, shown, memo), MAX_LEAVES)
    return tuple.__new__(Summary, (type(value).__name__, tuple(fields)))


def _non_finite_past_the_cut(value: Any, shown: set[Path], memo: Memo) -> Iterator[Field]:
    """The fields with NaN or inf that the limits of the walk left out, so that a wide or long value hides none."""
    for path, leaf in all_leaves(value):
        try:
            is_suspect = path not in shown and may_be_non_finite(leaf)
        except faults():
            continue
        if is_suspect and ((field := _field(path, leaf, memo, False)).nan or field.inf):
            yield field


def _field(path: Path, leaf: Any, memo: Memo | None, count: bool) -> Field:
    field = None
    try:
        field = _spec(path, leaf)
        if memo is None:
            return field
        return (
            _without_dtype(field, leaf, memo, count) if field.dtype is None else _with_numbers(field, leaf, memo, count)
        )
    except faults() as error:
        reason = str(error) if isinstance(error, Unreadable) else f"not summarised: {type(error).__name__}"
        return (field or Field(path, type(leaf).__name__))._replace(note=reason)


def _spec(path: Path, leaf: Any) -> Field:
    kind = type(leaf).__name__
    if type(leaf) in _PLAIN_NUMBERS:
        return _number_spec(path, kind)
    if is_tensor(leaf):
        shape = (leaf.size(0),) if (is_nested := leaf.is_nested) else leaf.shape
        return _tensor_spec(
            path, kind, shape, leaf.dtype, "cpu" if leaf.is_cpu else leaf.device, leaf.layout, is_nested
        )
    if is_image(leaf):
        return _image_spec(path, leaf.mode, leaf.size)
    if isinstance(leaf, np.ndarray) or is_series(leaf):
        return Field(path, kind, leaf.shape, str(leaf.dtype), None, leaf.nbytes)
    if isinstance(leaf, Cut):
        return Field(path, "...", note=f"cut short: {leaf.reason}")
    if isinstance(leaf, np.generic) and not isinstance(leaf, str | bytes):
        return Field(path, kind, None, str(leaf.dtype), None, leaf.nbytes)
    if is_vector(leaf):
        rows = isinstance(leaf[0], list)
        shape = (len(leaf), *([len(leaf[0])] if rows else ()))
        kinds = {type(item).__name__ for row in (leaf if rows else [leaf]) for item in row}
        return Field(path, kind, shape, "float" if "float" in kinds else min(kinds))
    if is_unread(leaf):
        return Field(path, kind, note="not read: it may load or compute its contents when asked for them")
    if isinstance(leaf, Sized) and type(leaf).__module__ in ("builtins", "collections"):
        return Field(path, kind, (len(leaf),), nbytes=len(leaf) if isinstance(leaf, bytes | bytearray) else None)
    return Field(path, "None" if leaf is None else kind)


_number_spec = lru_cache(maxsize=1024)(Field)


@lru_cache(maxsize=1024)
def _tensor_spec(
    path: Path, kind: str, shape: tuple[int, ...], dtype: Any, device: Any, layout: Any, nested: bool
) -> Field:
    shape = tuple(shape)
    name, form = str(dtype).removeprefix("torch."), "nested" if nested else str(layout).removeprefix("torch.")
    if form != "strided":
        return Field(path, kind, shape, name, str(device), note=f"{form}: figures are of the stored values")
    return Field(path, kind, shape, name, str(device), math.prod(shape) * dtype.itemsize)


@lru_cache(maxsize=1024)
def _image_spec(path: Path, mode: str, size: tuple[int, int]) -> Field:
    from PIL import ImageMode

    about = ImageMode.getmode(mode)
    dtype = np.dtype(about.typestr)
    shape = (size[1], size[0], len(about.bands)) if len(about.bands) > 1 else (size[1], size[0])
    return Field(path, f"PIL {mode}", shape, dtype.name, None, math.prod(shape) * dtype.itemsize)


def _without_dtype(field: Field, leaf: Any, memo: Memo, count: bool) -> Field:
    """Measure a plain number or a text."""
    if type(leaf) in _PLAIN_NUMBERS and abs(leaf) < 2**63:
        figures = (leaf + 0, leaf + 0, float(leaf), 0.0, 0, 0, 1)
        return _new(Field, (*field[:6], *figures, text_fingerprint(repr(leaf)), None, None, None, None, None))
    if isinstance(leaf, str | enum.Enum | os.PathLike | range) or leaf is None:
        return _with_text(field, str(leaf))
    if isinstance(leaf, bytes | bytearray):
        return _with_text(field, repr(bytes(leaf[: 8 * _PREVIEW])))._replace(fingerprint=text_fingerprint(bytes(leaf)))
    if isinstance(leaf, NUMBERS):
        return _with_numbers(field, leaf, memo, count)
    return field._replace(fingerprint=0) if field.shape == (0,) else field


def _with_numbers(field: Field, leaf: Any, memo: Memo, count: bool) -> Field:
    found = rgb_statistics(leaf, field.nbytes or 0) if field.type == "PIL RGB" else None
    if found and (not count or leaf.getcolors(_MOST_COLOURS) is None):
        digest, figures = found
        memo[digest, _BYTE, figures.finite] = figures
        return _new(Field, (*field[:6], *figures, digest, None, None, None, None, None))
    numbers, note = numbers_of(leaf), field.note
    if numbers.dtype.kind not in "biufc":
        return _with_text(field, _words(numbers))
    sample = grid(numbers, _MOST_NUMBERS >> 8) if numbers.size > _MOST_NUMBERS else None
    if sample is not None and without_repeats(numbers).size > _MOST_NUMBERS:
        numbers, sample, note = sample, None, "too large to read: figures are of an even sample"
    elif numbers.dtype.kind == "c":
        note = "complex: figures are of the magnitudes"
    elif getattr(leaf, "requires_grad", False):
        note = note or "requires grad"
    # A huge broadcast view has few numbers to measure, but too many to hash.
    digest, figures = _figures(numbers, memo) if sample is None else (fingerprint(sample), statistics(numbers))
    rows = bad_rows(numbers) if figures.nan or figures.inf else None
    distinct, counts = tally(numbers) if count and numbers.size > 1 else (None, None)
    return _new(Field, (*field[:6], *figures, digest, None, note, rows, distinct, counts))


def _figures(numbers: np.ndarray, memo: Memo) -> tuple[int, Statistics]:
    """The fingerprint and statistics of an array. The dtype in the key includes the byte order."""
    key = fingerprint(numbers), numbers.dtype, numbers.size
    return key[0], memo.get(key) or memo.setdefault(key, statistics(numbers))


def _words(items: np.ndarray) -> str:
    # The text of an arbitrary object may hold its address.
    readable = (str, bytes, *NUMBERS, type(None), np.datetime64, np.timedelta64, np.void)
    return ", ".join(
        str(item) if isinstance(item, readable) else f"<{type(item).__name__}>" for item in items.flat[:100_000]
    )


def _with_text(field: Field, text: str) -> Field:
    text = data_without_secrets(text)
    preview = text if len(text) <= _PREVIEW else text[:_PREVIEW] + "..."
    return field._replace(text=preview, fingerprint=text_fingerprint(text))
