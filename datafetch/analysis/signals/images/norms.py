"""Recognise an op that standardises by its settings."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from datafetch.records.entry import OpInfo


class Norm(NamedTuple):
    """The constants of an op that computes `(x / top - mean) / std`."""

    op: str
    mean: np.ndarray
    std: np.ndarray
    top: float


def norm_of(op: OpInfo | None) -> Norm | None:
    """The op's constants, if it has a mean and a spread. An op that adds noise has them too, but is passed over."""
    if op is None or "nois" in op.name.lower() or op.settings.get("normalization") not in (None, "standard"):
        return None
    for names in (("mean", "std"), ("subtrahend", "divisor"), ("image_mean", "image_std")):
        try:
            mean, std = (np.asarray(op.settings[name], np.float32).reshape(-1) for name in names)
            top = float(op.settings.get("max_pixel_value") or 1)
        except (KeyError, TypeError, ValueError):
            continue
        if mean.size and np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all():
            return Norm(op.name, mean, std, top)
    return None
