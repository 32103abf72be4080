"""What the consumer asks a worker to record of a batch."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from datafetch.pickling import stored
from datafetch.records.log import LIGHT, OFF, STATS
from datafetch.values.sketches import KINDS

# Stands for the number of a batch whose loading was already recorded, when its transfer hooks ask for a request.
FOLLOW_UP = -1
# True while a loader pickles things for its workers, which callbacks and fetchers must stay out of.
starting_workers: ContextVar[bool] = ContextVar("starting_workers", default=False)


class Screening(NamedTuple):
    """What a scan asks of the screen."""

    in_detail: bool | None = None  # whether to record the batch too. `None` leaves that to the worker
    sketches: frozenset[str] = KINDS  # the kinds that the rules compare
    indices: frozenset[int] = frozenset()  # a batch with any of these is to be recorded in detail
    measures: bool = True  # whether the samples get rows at all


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
    screening: Screening | None = None  # with it, the rest applies only to the batches that are recorded in detail

    @property
    def is_empty(self) -> bool:
        """Whether it asks for no records."""
        return not (self.depth or self.hooks)

    def after_screening(self, *, does_work: bool = True) -> RecordRequest:
        """The request for a hook whose batch was only screened. A hook is not run twice, so it keeps its statistics."""
        return self if self.hooks else self._replace(depth=min(self.depth, STATS if does_work else LIGHT), room=0)

    def merged(self, other: RecordRequest) -> RecordRequest:
        """A request that satisfies both."""
        screening = self.screening or other.screening
        if screening and any(not one.screening and (one.journal or not one.is_empty) for one in (self, other)):
            screening = screening._replace(in_detail=True)
        return RecordRequest(
            depth=max(self.depth, other.depth),
            room=max(self.room, other.room),
            hooks=self.hooks | other.hooks,
            tolerant=self.tolerant or other.tolerant,
            restore=self.restore or other.restore,
            lines=self.lines or other.lines,
            journal=self.journal or other.journal,
            screening=screening,
        )
