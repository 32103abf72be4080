"""What only compiled code can do for an op's call. `trail.pyx` stands in for this module where it was built."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from datafetch.records.entry import Look
    from datafetch.tap.recorder import Recorder


class Trail(Protocol):
    """Notes the times and outlines of a batch's samples, for its recorder to work through in one go.

    Each op pushes our code out of the processor's caches, so at level `light` that is the cheaper way. Whatever
    needs more than a known outline goes to the recorder at once, which catches up first. The records are the same.
    """

    last_look: Look | None  # of the latest sample

    def load(self, sample: int, owners: tuple[int, ...], get: Callable[[Any], Any], index: Any) -> Any:
        """As the recorder runs `load_sample` and then `per_sample_transform`."""

    def catch_up(self) -> None: ...

    def close(self) -> None: ...


def open_trail(recorder: Recorder) -> Trail | None:
    """`None` where the recorder has to see each call as it happens."""
    return None


def route_calls(cls: type) -> None:
    """Have calls of an observing class's instances do what its `__call__` does, without the interpreter."""
