"""The recorder that is at work in this thread. Every intercepted call asks for it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol


class CallRecorder(Protocol):
    """The part of `recording.Recorder` that this layer uses."""

    source: str | None  # a dataset that knows the name of the sample that it is loading puts it here
    notes: dict[str, None]  # what could not be seen, as an ordered set
    statements: Any  # its StatementRecorder, or None unless lines are recorded

    def call_op(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `call(*args, **kwargs)`, and record it as a call of `op`."""

    def call_in_part(self, concat: Any, index: Any, load: Callable[[Any], Any]) -> Any:
        """Return `load(index)`, with the ops of that sample's part of a large `ConcatDataset` intercepted."""

    def enter_block(self, name: str, frame: FrameType) -> None:
        """A `with op(name):` block begins in this frame."""

    def leave_block(self, frame: FrameType, error: BaseException | None) -> None: ...

    def reading(self, path: Any) -> None:
        """Take note that the user's code is opening a file to read it."""

    def named(self, name: str | None, path: str | None) -> None:
        """Take note that a sample with this name, from this archive, is being loaded."""

    def guard(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do work of our own, whose time is no op's and whose exceptions are not the run's."""

    def is_running(self, op: object) -> bool:
        """Whether this is the innermost op that is running."""

    def drew(self, op: object, drawn: Any) -> None:
        """Take note of the random parameters that the running op drew."""


active_recorder: ContextVar[CallRecorder | None] = ContextVar("active_recorder", default=None)
