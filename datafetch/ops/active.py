"""The recorder that is at work in this thread. Every intercepted call asks for it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol


class CallRecorder(Protocol):
    """The part of `recording.Recorder` that this layer uses."""

    source: str | None  # a dataset that knows the name of the sample that it is loading puts it here

    def call_op(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `call(*args, **kwargs)`, and record it as a call of `op`."""

    def call_in_part(self, concat: Any, index: Any, load: Callable[[Any], Any]) -> Any:
        """Return `load(index)`, with the ops of that sample's part of a large `ConcatDataset` intercepted."""

    def is_running(self, op: object) -> bool:
        """Whether this is the innermost op that is running."""

    def drew(self, op: object, drawn: Any) -> None:
        """Take note of the random parameters that the running op drew."""


active_recorder: ContextVar[CallRecorder | None] = ContextVar("active_recorder", default=None)
