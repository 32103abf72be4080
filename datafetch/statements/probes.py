"""The objects that rewritten code calls. They are constants of that code, so it needs no name of ours.

Outside a recorded batch, each method does nothing but hand on its argument.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType
from typing import Any, TypeVar

from datafetch.ops.active import active_recorder
from datafetch.records.entry import Line
from datafetch.statements.variables import Effects

T = TypeVar("T")


# Stands for the probes of functions and calls, as a loop's own probe stands for those of its statements.
CALLS = "calls"


def _report(event: str, part: object, *args: Any) -> Any:
    """Call a method of the active `StatementRecorder` with the user's frame, unless it skips this event or part."""
    recorder = active_recorder.get()
    if recorder is None or (method := getattr(recorder.statements, event, None)) is None:
        return None
    return None if part in recorder.statements.skipped else recorder.guard(method, sys._getframe(2), *args)


class FunctionProbe:
    """Reports that a function begins and ends, and what it calls. Its body runs in a `with` block of this probe."""

    def __init__(self, parameters: tuple[str, ...]) -> None:
        self.parameters = parameters

    def enter(self, *arguments: Any) -> None:
        _report("enter_function", CALLS, self.parameters, arguments)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _report("exit_function", None)

    def caught(self) -> None:
        """Begins each `except` block."""
        _report("catch", None, sys.exception())

    def callee(self, function: Any) -> Any:
        """Gets what is about to be called, and returns what to call."""
        replacement = None if type(function) is BuiltinFunctionType else _report("calling", CALLS, function)
        return function if replacement is None else replacement

    def function(self, value: T) -> T:
        """Gets an argument, which may be a function that the callee will call."""
        if callable(value):
            _report("handing_over", CALLS, value)
        return value

    def path(self, value: T) -> T:
        """Gets the first argument of a call whose name says that it reads a file."""
        _report("reading", None, value)
        return value


class StatementProbe:
    """Reports that one statement begins and ends. Of a compound statement, that is its header."""

    def __init__(
        self, line: Line, effects: Effects, loop: LoopProbe | None, result: str = "", known_as: str = ""
    ) -> None:
        self.line, self.effects, self.names = line, effects, effects.names
        self.loop = loop  # the outermost loop around it
        self.result = result  # "return", "yield" or "discarded" if the value of its expression is to be recorded
        self.known_as = known_as  # the name that says what this value is

    def begin(self) -> None:
        _report("begin_statement", self.loop, self)

    def end(self, result: T, *values: Any) -> T:
        """Gets the value of the statement's expression, if any, and those of `effects.names`."""
        _report("end_statement", self.loop, self, result, values)
        return result

    def leave(self, result: T, *values: Any) -> T:
        """As `end`, where the function's frame stops too: at a `yield`, and at the end of a lambda."""
        _report("end_statement", self.loop, self, result, values)
        _report("exit_function", None)
        return result


class LoopProbe(StatementProbe):
    """Stands for the rounds of a loop that are not traced, as one statement with the effects of all of them."""

    catches = False  # whether the loop has a `try` in it

    def is_traced(self) -> bool:
        """Whether the round that begins is to run the rewritten body, and not the user's own."""
        recorder = active_recorder.get()
        if recorder is None or recorder.statements is None or self in recorder.statements.skipped:
            return False
        return bool(_report("begin_round", None, self))
