"""Look up the call stack, for what a library never tells a loader or a callback."""

from __future__ import annotations

import dis
import sys
import traceback
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

# Their iterators hand each batch straight on, or say how far they fetch ahead.
_PASSING_ON = {"datafetch", "torch", "torchdata", "tqdm", "rich", "lightning", "lightning_fabric", "accelerate"}
_LOADING = ("torch.utils.data.", "datafetch.integrations.torch.iter")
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
            return (_token(frame), frame.f_lasti) if frame.f_code.co_code[frame.f_lasti] == _FOR_ITER else None
    return None


def is_running(token: Any) -> bool:
    """Whether the frame with this token is among our callers, unlike that of a generator which has yielded."""
    return bool(token) and any(_token(frame) == token[0] for frame in calling_frames())


def modules_passed(error: BaseException) -> list[str]:
    """The modules that an exception has come through."""
    return [module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_from_loader(error: BaseException) -> bool:
    """Whether a loader raised this. torch tells of a dead worker from a signal handler, so also within a step."""
    return any(module.startswith(_LOADING) for module in modules_passed(error))


def is_in_loop(error: BaseException, token: Any) -> bool | None:
    """Whether an exception came from the body of the `for` with this token. `None` if it did not pass that frame."""
    trace = error.__traceback__ if token else None
    while trace is not None and _token(trace.tb_frame) != token[0]:
        trace = trace.tb_next
    if trace is None:
        return None
    instructions = list(dis.get_instructions(trace.tb_frame.f_code))
    start, end = next((one.offset, one.argval) for one in instructions if one.offset == token[1])
    # By lines, since the compiler moves the code of `except` and `with` to the function's end.
    inside = [one.positions for one in instructions if start <= one.offset < end and one.positions]
    # From Python 3.12 on, a `break` may be followed by a copy of the code after the loop.
    after = {one.positions for one in instructions if one.offset >= end}
    first = inside[0].lineno or 0
    return bool(first <= trace.tb_lineno <= max((one.lineno or 0 for one in inside if one not in after), default=first))


def _token(frame: FrameType) -> Hashable:
    # The frame itself would keep its variables alive.
    return id(frame), id(frame.f_code)
