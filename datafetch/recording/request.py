"""What the consumer asks a worker to record of a batch."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from datafetch.pickling import stored
from datafetch.records.log import OFF

# Stands for the number of a batch whose loading was already recorded, when its transfer hooks ask for a request.
FOLLOW_UP = -1
# True while a loader pickles things for its workers, which callbacks and fetchers must stay out of.
starting_workers: ContextVar[bool] = ContextVar("starting_workers", default=False)


@stored
class RecordRequest(NamedTuple):
    """What to record for one batch. It travels with the indices, so that running workers follow `enable()` exactly."""

    depth: int = OFF
    room: int = 0  # bytes of values to copy
    hooks: frozenset[str] = frozenset()  # stages whose values a user's hook needs, whatever the room
    tolerant: bool = False  # leave out samples that raise
    restore: dict[str, bytes] | None = None  # generator states to start from, for a replay
    hook_follows: bool = False  # a transfer hook will be this batch's per_batch_transform
    lines: bool = False  # record the statements of the user's own code too
    journal: bool = False  # make the batch's entry for the journal, which needs no recorder
    seconds: float = 15.0  # lines are no longer traced once our own work on the batch has taken this long

    @property
    def is_empty(self) -> bool:
        """Whether it asks for no records."""
        return not (self.depth or self.hooks)

    def merged(self, other: RecordRequest) -> RecordRequest:
        """A request that satisfies both."""
        return RecordRequest(
            depth=max(self.depth, other.depth),
            room=max(self.room, other.room),
            hooks=self.hooks | other.hooks,
            tolerant=self.tolerant or other.tolerant,
            restore=self.restore or other.restore,
            lines=self.lines or other.lines,
            journal=self.journal or other.journal,
        )
