"""Read the variables of a frame without keeping their values alive."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

# Code that uses one of these may hold the frame's dict of variables itself.
_SEE_THE_DICT = {"locals", "vars", "exec", "eval"}


def local_values(frame: FrameType, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Those of these local variables that are bound, or all of them. Use this in the place of `frame.f_locals`."""
    variables, code = frame.f_locals, frame.f_code
    found = dict(variables) if names is None else {name: variables[name] for name in names if name in variables}
    # Before Python 3.13 the frame keeps this dict, and with it values that the function has long let go of. A
    # debugger writes the dict back into the frame, so there it must stay.
    is_copy = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None and _SEE_THE_DICT.isdisjoint(code.co_names):
        variables.clear()
    return found


def local_value(frame: FrameType, name: str) -> Any:
    """One local variable, or `None` if it is not bound."""
    return local_values(frame, (name,)).get(name)
