"""Accelerate's loaders, which it builds anew from the arguments of the loader that it is given."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from itertools import islice
from typing import Any

# Accelerate's loaders fetch one batch before they yield one, to know which is the last.
BATCHES_AHEAD = 1
_MOST_FRAMES = 12


class PrepareProbe:
    """A class attribute that Accelerate's `prepare` reads just before it rebuilds a loader.

    Reading it makes `prepare` call `on_prepared(loader, prepared)` from then on, so Accelerate is patched only in a
    program that gives it a wrapped loader.
    """

    NAME = "_is_accelerate_prepared"

    def __init__(self, on_prepared: Callable[[Any, Any], None]) -> None:
        self._on_prepared = on_prepared

    def __get__(self, loader: object, cls: type) -> bool:
        module: Any = sys.modules.get("accelerate.accelerator")
        if loader is not None and module and not hasattr(module.prepare_data_loader, "_datafetch_follows"):
            module.prepare_data_loader = _reporting(module.prepare_data_loader, self._on_prepared)
        raise AttributeError(self.NAME)


def _reporting(prepare: Any, on_prepared: Callable[[Any, Any], None]) -> Any:
    @functools.wraps(prepare)
    def prepare_and_report(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(dataloader, *args, **kwargs)
        on_prepared(dataloader, prepared)
        return prepared

    vars(prepare_and_report)["_datafetch_follows"] = True
    return prepare_and_report


def is_iterating() -> bool:
    """Whether the caller was reached from one of Accelerate's loaders."""
    frames = islice(traceback.walk_stack(None), _MOST_FRAMES)
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame, _ in frames)
