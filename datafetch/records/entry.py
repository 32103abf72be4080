"""The data of one record: what was seen of one call of a stage or an op."""

from __future__ import annotations

from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.values.summary import Field, Summary


class Snapshot(NamedTuple):
    """A value as it was at one moment."""

    summary: Summary | None = None
    slot: int | None = None  # the key of its copy in BatchLog.values
    note: str | None = None  # why it was not copied, or not whole


NO_SNAPSHOT = Snapshot()
# Iterators end by raising.
_NO_ERRORS = ("StopIteration", "GeneratorExit", "EOFError", "Empty")


@stored
class OpInfo(NamedTuple):
    """An op's name, the path of attributes that leads to it, and its settings."""

    name: str
    place: str
    settings: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.name} ({self.place})"


@stored
class Line(NamedTuple):
    """A statement of the user's code. Of one that spans several lines, `text` has all, and `number` is the first."""

    file: str
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


@stored
class Statement(NamedTuple):
    """What the entry of a statement has, and that of an op has not."""

    names: tuple[str, ...] = ()  # the variables that it bound or changed; the value is a dict if there are several
    result: str = ""  # "return", "yield" or "discarded" if the value is that of its expression
    runs: int = 1  # how many runs the entry stands for
    files: tuple[str, ...] = ()  # those that it read, or else those that its inputs came from


@stored
class Entry(NamedTuple):
    """One record, without what it shares with the rest of its batch. Times are in seconds.

    The entry of a statement has a `statement`. Its `op` is the op whose body it is in, its `depth` counts statements
    and ops, its `given` is a dict of the local variables that it read, and it has no `summary` if it changed nothing.
    It has an `error` if it raised one that its own function caught.
    """

    stage: str
    op: OpInfo | None = None
    sample: int | None = None  # the position in the batch
    depth: int = 0  # how many recorded ops enclose this one
    start: float = 0.0
    duration: float = 0.0
    own: float = 0.0  # the duration, less that of the ops recorded inside
    given: Summary | None = None  # of the input
    summary: Summary | None = None  # of the output
    given_slot: int | None = None  # keys into BatchLog.values
    slot: int | None = None
    params: dict[str, Any] | None = None
    error: str | None = None
    note: str | None = None
    draws: dict[str, int] | None = None  # each generator that this step itself advanced, with its state's fingerprint
    decode: float = 0.0  # the part of the duration that PIL spent decoding a lazily opened image
    wrote: bool = False  # whether the op changed its input in place
    # These are set only where lines are recorded.
    line: Line | None = None  # the statement itself; for an op, the one that called it, or the one that raised
    stop: float = 0.0  # when it ended, which orders ops and statements
    statement: Statement | None = None

    @property
    def fields(self) -> tuple[Field, ...]:
        """Those of the output."""
        return self.summary.fields if self.summary else ()

    @property
    def given_fields(self) -> tuple[Field, ...]:
        return self.given.fields if self.given else ()

    @property
    def is_caught(self) -> bool:
        """Whether it is a statement whose error its own function caught."""
        return bool(self.statement and self.error and not self.error.startswith(_NO_ERRORS))

    @property
    def exception(self) -> str:
        """The name of the class of its error, if it has one."""
        return (self.error or "").partition(":")[0]

    @property
    def snapshot(self) -> Snapshot:
        """Of the output."""
        return Snapshot(self.summary, self.slot, self.note)
