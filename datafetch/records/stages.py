"""The names of splits and stages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from enum import StrEnum

from datafetch.pickling import public

SPLITS = ("train", "val", "test", "predict")

LOAD = "load_sample"
PER_SAMPLE = "per_sample_transform"
COLLATE = "collate"
PER_BATCH = "per_batch_transform"
PER_SAMPLE_ON_DEVICE = "per_sample_transform_on_device"
PER_BATCH_ON_DEVICE = "per_batch_transform_on_device"
STAGES = (LOAD, PER_SAMPLE, COLLATE, PER_BATCH, PER_SAMPLE_ON_DEVICE, PER_BATCH_ON_DEVICE)


def function_of(stage: str) -> str:
    """The stage that stands for the function in which this one runs: a call of a dataset spans the first two."""
    return LOAD if stage == PER_SAMPLE else stage


@public
class RunningStage(StrEnum):
    """A split, as Flash and Lightning spell it. Members equal those of Lightning's own enum."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


_RUNNING = {
    "train": RunningStage.TRAINING,
    "val": RunningStage.VALIDATING,
    "test": RunningStage.TESTING,
    "predict": RunningStage.PREDICTING,
}
_SPLITS = {"val": "val", "sanity_check": "val", **{stage.value: split for split, stage in _RUNNING.items()}}
_SPELLINGS = {
    **dict.fromkeys(("valid", "validation", "eval", "evaluation", "dev"), "val"),
    "training": "train",
    "testing": "test",
}


def split_named(name: str) -> str | None:
    """The split that has this name in any of the usual spellings."""
    return _SPLITS.get(name) or _SPELLINGS.get(name)


def split_of(stage: object) -> str:
    """The split for its own name, a `RunningStage` or Lightning's enum."""
    name = getattr(stage, "value", stage)
    if not isinstance(name, str) or name not in _SPLITS:
        raise ValueError(unknown("split", name, SPLITS))
    return _SPLITS[name]


def running_stage_of(split: str) -> RunningStage:
    return _RUNNING[split]


def checked_stage(name: object) -> str:
    if name not in STAGES:
        raise ValueError(unknown("stage", name, STAGES))
    return str(name)


def unknown(what: str, given: object, known: Iterable[str]) -> str:
    """The message for a name that is none of `known`."""
    known = list(known)
    close = difflib.get_close_matches(str(given), known, n=1, cutoff=0.5)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {what} {given!r}.{guess} Choose from: {', '.join(known)}."
