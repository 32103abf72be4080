"""Read a stack for the user's line, and for the sample and file that it is at."""

from __future__ import annotations

import io
import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

from datafetch.frames import local_values
from datafetch.recording.sources import named_file
from datafetch.records.entry import Line
from datafetch.values.packages import is_our_file, is_users_file
from datafetch.values.secrets import code_without_secrets, data_without_secrets

_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_FRAMES_SHOWN = 12


class StackFrame(NamedTuple):
    """One call of a stack. Stacks here run from the innermost call outwards."""

    file: str
    number: int
    function: str

    @property
    def is_users(self) -> bool:
        return is_users_file(self.file) and not self.file.startswith("<")


def frames_from(innermost: FrameType) -> list[FrameType]:
    """A running frame and its callers."""
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def described(frame: FrameType) -> StackFrame:
    return StackFrame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def raised_in(error: BaseException) -> list[StackFrame]:
    """The stack of an exception, up to where it has got."""
    calls = [(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return [StackFrame(code.co_filename, number or 0, code.co_name) for code, number in reversed(calls)]


def dumped_stacks(text: str) -> list[list[StackFrame]]:
    """The stack of each thread in what faulthandler wrote."""
    text = _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), text)
    threads = text.split("\n\n")
    stacks = [[StackFrame(file, int(at), name) for file, at, name in _DUMPED_FRAME.findall(part)] for part in threads]
    return list(filter(None, stacks))


def inside(stack: Sequence[StackFrame], function: str) -> list[StackFrame]:
    """The calls below a function. A forked worker's stack goes on with its parent's, which are not running."""
    names = [frame.function for frame in stack]
    return list(stack[: names.index(function)] if function in names else stack)


def users_line(stack: Sequence[StackFrame]) -> Line | None:
    """The innermost line of the user's own code or, if all of it is installed code, the innermost that is not ours."""
    others = [frame for frame in stack if not is_our_file(frame.file)]
    frame = next((one for one in others if one.is_users), next(iter(others), None))
    return frame and Line(frame.file, frame.number, text_of(frame))


def text_of(frame: StackFrame) -> str:
    return code_without_secrets(linecache.getline(frame.file, frame.number).strip())


def shown(stack: Sequence[StackFrame]) -> list[str]:
    """The lines to print for a stack, in the order of a traceback."""
    others = [frame for frame in stack if not is_our_file(frame.file)][:_FRAMES_SHOWN]
    return [f'File "{frame.file}", line {frame.number}, in {frame.function}' for frame in reversed(others)]


def file_in_use(frames: Sequence[FrameType]) -> str | None:
    """A file that a variable of the user's innermost frames names. The disk is not asked, as it may be what hangs."""
    for frame in frames:
        if described(frame).is_users and frame.f_code.co_name != "<module>":
            variables = local_values(frame).items()
            names = {name: item for name, item in variables if issubclass(type(item), str | PurePath)}
            names |= {name: item.name for name, item in variables if type(item) is io.BufferedReader}
            if found := named_file(names):
                return data_without_secrets(found)
    return None
