"""Tell whether a Lightning Trainer is iterating a loader, and what it is doing."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from datafetch.integrations.lightning.packages import PACKAGES
from datafetch.records.stages import split_of


def driving_trainer() -> tuple[Any, list[Any]]:
    """The Trainer whose loop is calling us, with the loaders of that loop.

    A loader that is passed to `fit` is told nothing, and a datamodule keeps its `trainer` after the run,
    so only the call stack can say.
    """
    frame: FrameType | None = sys._getframe(1)
    loaders = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(PACKAGES):
            owner = frame.f_locals.get("self")
            if loaders is None:
                if not module.endswith("combined_loader"):
                    break
                loaders = getattr(owner, "iterables", None)
            elif ".loops." in module and hasattr(owner, "trainer"):
                return getattr(owner, "trainer", None), list(loaders)
        frame = frame.f_back
    return None, []


def running_split(trainer: Any) -> str | None:
    """The split that a Trainer is running, if any."""
    stage = getattr(getattr(trainer, "state", None), "stage", None)
    return None if stage is None else split_of(stage)
