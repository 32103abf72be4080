"""torchdata's `StatefulDataLoader`, which can resume in the middle of an epoch."""

from __future__ import annotations

import copy
from typing import Any

from datafetch.integrations.frames import calling_frames, module_of
from datafetch.values.reach import attributes_of


def pending_state(loader: Any) -> Any:
    """The state that a loader was given, and has yet to start from."""
    return attributes_of(loader).get("next_iter_state")


def resumes_at(loader: Any) -> int:
    """The number of the batch at which a loader will go on: 0 unless it was given a state."""
    state = vars(loader).get("next_iter_state") or {}
    if "_snapshot" in state:
        return int(state["_snapshot"].get("_snapshot_step", 0) + state.get("_steps_since_snapshot", 0))
    return int(state.get("_num_yielded", 0))


def is_asked_for_state() -> bool:
    """Whether the iterator that is being made is for `state_dict()`. The loader keeps it for its first epoch."""
    frames = (frame for frame in calling_frames() if module_of(frame).startswith("torchdata."))
    return any(frame.f_code.co_name == "state_dict" for frame in frames)


def early_iterator(loader: Any) -> Any:
    """The iterator that a loader made for `state_dict()`, if it has yet to use it."""
    return vars(loader).get("_iterator") if vars(loader).get("_initial_iter_for_state_dict") else None


def detach_state(attributes: dict[str, Any]) -> None:
    """Give a copy of a loader's attributes a state of its own, since iterating uses the state up."""
    if "_initial_iter_for_state_dict" in attributes:
        attributes["_initial_iter_for_state_dict"] = False
        attributes["next_iter_state"] = copy.deepcopy(attributes["next_iter_state"])
