"""All that level `light` looks at. It runs for every op of a training run, so it reads as little as it can."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from datafetch.values.arrays import is_image, is_tensor, numbers_of
from datafetch.values.describe import summarise
from datafetch.values.statistics import grid, text_fingerprint
from datafetch.values.summary import Summary
from datafetch.values.walk import is_vector, leaves

_PRINTED_NUMBERS = 64
_MOST_OUTLINES, _MOST_PARTS = 4096, 16
_outlines: dict[object, Summary] = {}


def outline(value: Any) -> Summary:
    """Types, shapes and dtypes. Values of one form share one summary."""
    form = _form(value, 3)
    found = _outlines.get(form)
    if found is None:
        found = summarise(value, None)
        if len(_outlines) >= _MOST_OUTLINES:
            _outlines.clear()
        if form is not None:
            _outlines[form] = found
    return found


def _form(value: Any, depth: int) -> object:
    """All that the outline of a common kind of value depends on, or else `None`."""
    kind = type(value)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return None if value.is_nested else (value.shape, value.dtype, value.device, value.layout)
    if kind is int or kind is float:
        return kind
    if kind is tuple or kind is dict:
        if not depth or len(value) > _MOST_PARTS:
            return None
        forms = [_form(item, depth - 1) for item in (value if kind is tuple else value.values())]
        return None if None in forms else (kind, *forms, *(() if kind is tuple else value))
    if kind is np.ndarray:
        return kind, value.shape, value.dtype
    if kind is str:
        return kind, len(value)
    return (kind, value.mode, value.size) if is_image(value) else None


def _flat(value: Any) -> Any:
    is_flat = type(value) is tuple and len(value) <= 4 and all(type(one) is int or is_tensor(one) for one in value)
    return value if is_flat else [leaf for _, leaf in leaves(value)]


def glance(value: Any) -> tuple[int, bool]:
    """A cheap fingerprint of a whole sample, by a few dozen numbers of each field, and whether it is surely finite."""
    parts, surely_finite = [], True
    for leaf in _flat(value):
        if type(leaf) is int or isinstance(leaf, str | bytes):
            parts.append(repr(leaf).encode())
            continue
        try:
            if is_tensor(leaf) and not leaf.is_cpu:
                raise LookupError
            numbers = numbers_of(leaf) if isinstance(leaf, float) or is_vector(leaf) or hasattr(leaf, "size") else None
            if numbers is None or numbers.dtype.kind == "O":
                surely_finite &= leaf is None
                continue
            parts += (repr(numbers.shape).encode(), grid(numbers, _PRINTED_NUMBERS).tobytes())
            surely_finite = surely_finite and _surely_finite(numbers)
        except Exception:
            parts.append(type(leaf).__name__.encode())
            surely_finite = False
    return text_fingerprint(b"|".join(parts)), surely_finite


def _surely_finite(numbers: np.ndarray) -> bool:
    """One fast pass. The squares of large finite numbers overflow, so `False` needs a second opinion."""
    if numbers.dtype.kind not in "fc":
        return True
    flat = numbers.ravel(order="K")
    return bool(np.isfinite(np.vdot(flat, flat)))


def is_finite(value: Any) -> bool | None:
    """Whether no field of a value is spoilt by NaN or inf. `None` if only a wait for a device could tell."""
    verdict: bool | None = True
    for path, leaf in leaves(value):
        if is_tensor(leaf):
            if not (leaf.is_floating_point() or leaf.is_complex()):
                continue
            if not leaf.is_cpu:
                verdict = None
                continue
        elif not (isinstance(leaf, float | np.ndarray | np.floating) or is_vector(leaf)):
            continue
        try:
            if not _surely_finite(numbers_of(leaf)) and summarise(leaf, {}).fields[0]._replace(path=path).is_spoilt:
                return False
        except Exception:
            verdict = None
    return verdict
