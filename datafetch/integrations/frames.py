"""Look up the call stack, for what a library never tells a loader or a callback."""

from __future__ import annotations

import dis
import sys
from collections.abc import Hashable, Iterator
from types import FrameType

# Their iterators hand each batch straight on, or say how far they fetch ahead.
_PASSING_ON = {"datafetch", "torch", "torchdata", "tqdm", "rich", "lightning", "lightning_fabric", "accelerate"}
_FOR_ITER = dis.opmap["FOR_ITER"]


def calling_frames() -> Iterator[FrameType]:
    """This thread's frames, from the innermost out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def iterating_frame() -> Hashable:
    """A token for the user's frame whose `for` statement is fetching a batch now. `None` if no `for` is."""
    for frame in calling_frames():
        if module_of(frame).partition(".")[0] not in _PASSING_ON:
            return _token(frame) if frame.f_code.co_code[frame.f_lasti] == _FOR_ITER else None
    return None


def is_running(token: Hashable) -> bool:
    """Whether the frame with this token is among our callers, unlike that of a generator which has yielded."""
    return any(_token(frame) == token for frame in calling_frames())


def _token(frame: FrameType) -> Hashable:
    # The frame itself would keep its variables alive.
    return id(frame), id(frame.f_code)
