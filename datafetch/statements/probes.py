"""The objects that rewritten code calls. They are constants of that code, so it needs no name of ours.

Outside a recorded batch, each method does nothing but hand on its argument.
"""

from __future__ import annotations

import sys
from typing import Any, TypeVar

from datafetch.ops.active import active_recorder
from datafetch.records.entry import Line
from datafetch.statements.variables import Effects

T = TypeVar("T")


def _report(event: str, *args: Any) -> Any:
    """Call a method of the active recorder's `StatementRecorder`, with the frame of the user's function first."""
    recorder = active_recorder.get()
    if recorder is not None and recorder.statements is not None:
        return recorder.guard(getattr(recorder.statements, event), sys._getframe(2), *args)
    return None


class FunctionProbe:
    """Reports that a function begins and ends, and what it calls."""

    def __init__(self, parameters: tuple[str, ...]) -> None:
        self.parameters = parameters

    def enter(self, *arguments: Any) -> None:
        _report("enter_function", dict(zip(self.parameters, arguments, strict=True)))

    def exit(self) -> None:
        _report("exit_function")

    def caught(self) -> None:
        """Begins each `except` block."""
        _report("catch", sys.exception())

    def callee(self, function: Any) -> Any:
        """Gets what is about to be called, and returns what to call."""
        replacement = _report("calling", function)
        return function if replacement is None else replacement

    def function(self, value: T) -> T:
        """Gets an argument, which may be a function that the callee will call."""
        if callable(value):
            _report("handing_over", value)
        return value

    def path(self, value: T) -> T:
        """Gets the first argument of a call whose name says that it reads a file."""
        _report("reading", value)
        return value


class StatementProbe:
    """Reports that one statement begins and ends. Of a compound statement, that is its header."""

    def __init__(self, line: Line, effects: Effects, loop: int | None, result: str = "") -> None:
        self.line, self.effects = line, effects
        self.loop = loop  # the line of the outermost loop around it
        self.result = result  # "return", "yield" or "discarded" if the value of its expression is to be recorded
        self._names = effects.names

    def begin(self) -> None:
        _report("begin_statement", self)

    def end(self, result: T, *values: Any) -> T:
        """Gets the value of the statement's expression, if any, and those of `effects.names`."""
        _report("end_statement", self, result, dict(zip(self._names, values, strict=True)))
        return result

    def leave(self, result: T, *values: Any) -> T:
        """As `end`, where the function's frame stops too: at a `yield`, and at the end of a lambda."""
        _report("end_statement", self, result, dict(zip(self._names, values, strict=True)))
        _report("exit_function")
        return result
