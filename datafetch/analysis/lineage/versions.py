"""The states that a field passes through, each linked to the state and the step that it came from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datafetch.interrupts import faults
from datafetch.records.entry import Entry, Line, OpInfo
from datafetch.records.totals import FieldTotal
from datafetch.values.arrays import numbers_of
from datafetch.values.fields.roles import is_planar
from datafetch.values.frozen import Frozen
from datafetch.values.statistics import FEW, tally
from datafetch.values.summary import Field
from datafetch.values.walk import Path, leaves

# The names under which ops hold their chance to apply.
CHANCES = ("p", "prob", "probability")


class Maker(NamedTuple):
    """The code that made a value: a statement of the user's, an op, or else the code of a stage that is in neither.

    Rules only compare steps by `key` and print them by `name`, so they work with any kind of step.
    """

    stage: str
    op: OpInfo | None  # of a statement, the op whose body it is in
    line: Line | None = None  # the statement itself, or the one that called the op, or the one that raised
    is_statement: bool = False

    @classmethod
    def of(cls, entry: Entry) -> Maker:
        return cls(entry.stage, entry.op, entry.line, entry.statement is not None)

    @property
    def label(self) -> str | None:
        """As `Finding.op` has it."""
        return self.op.label if self.op else None

    @property
    def name(self) -> str:
        """As the subject of a sentence."""
        if self.op:
            return self.op.name
        if self.line:
            return "This line"
        return "The dataset" if self.stage == "load_sample" else f"The code of {self.stage}"

    @property
    def place(self) -> str:
        """For a message that mentions a step besides the one that it is about."""
        if self.is_statement and self.line:
            return f"{os.path.basename(self.line.file)}:{self.line.number}"
        return self.label or self.stage

    @property
    def is_plain_loading(self) -> bool:
        """Whether it is the dataset's own code, before any op."""
        return self.stage == "load_sample" and self.op is None

    @property
    def is_by_chance(self) -> bool:
        """Whether it is in an op that is set to apply to some samples only."""
        chances = (self.op.settings.get(name) for name in CHANCES) if self.op else ()
        return any(isinstance(one, int | float) and 0 < one < 1 for one in chances)

    @property
    def key(self) -> tuple[object, ...]:
        return (self.stage, self.label, self.line) if self.is_statement else (self.stage, self.label)


class KeptValue:
    """A copied value. It is thawed at most once, and only if a rule asks for its numbers."""

    def __init__(self, frozen: Frozen) -> None:
        self._frozen: Frozen | None = frozen
        self._leaves: dict[Path, Any] | None = None
        self._numbers: dict[Path, np.ndarray | None] = {}
        self.measurements: dict[object, Any] = {}  # what signals derive from it, so that it goes when the value does

    def numbers(self, path: Path) -> np.ndarray | None:
        """The real numbers of one field, or `None` if it has none."""
        if path not in self._numbers:
            self._numbers[path] = self._read(path)
        return self._numbers[path]

    def leaf(self, path: Path) -> Any:
        """One field as the object that it was."""
        if self._leaves is None:
            self._leaves = dict(leaves(self._frozen.thaw())) if self._frozen else {}
        return self._leaves.get(path)

    def _read(self, path: Path) -> np.ndarray | None:
        try:
            numbers = numbers_of(self.leaf(path))
        except faults():
            return None
        return numbers if numbers.dtype.kind in "biuf" and numbers.size else None

    def release(self) -> None:
        """Free the memory, even while a rule still holds a version that points here."""
        self._frozen, self._leaves, self._numbers, self.measurements = None, {}, {}, {}


@dataclass(eq=False)
class FieldVersion:
    """One state of one field. A field that a step hands on unchanged stays the same version."""

    field: Field
    step: Maker
    parent: FieldVersion | None = None
    value: KeptValue | None = None
    turn: int = 0  # counts up through a sample; the versions that one call made share it
    is_batch: bool = False
    is_counted: bool = False  # whether `field.counts` was measured, so that its absence means many levels
    members: Sequence[FieldVersion] = ()  # the samples' versions, where this one stands for them all
    given_role: str | None = None  # from the user's `roles=`
    files: tuple[str, ...] = ()  # those that it came from, where statements were recorded
    # These are set only where a statement made it.
    variable: str = ""  # the one that it was first bound to
    inputs: Sequence[FieldVersion] = ()  # all that the statement read, of which `parent` is the main one
    parts: Sequence[FieldVersion] = ()  # those that were joined or stacked into it
    is_written: bool = False  # whether the statement wrote it into an array that was there
    written_into: FieldVersion | None = None  # that array as it was before, where it is known
    is_made_up: bool = False  # whether it stems from noise or a constant, and from no data
    whole: FieldVersion | None = None  # see `by_op`

    @property
    def by_op(self) -> FieldVersion:
        """The same state in the lineage that leaves statements out, where a whole op or stage is one step.

        It is this version itself where no statement was recorded, and where no op or stage saw the state.
        """
        return self.whole or self

    @property
    def names(self) -> list[str]:
        """The keys under which it was made, or else its variable."""
        return names_in(self.field.path) or ([self.variable] if self.variable else [])

    @property
    def numbers(self) -> np.ndarray | None:
        return self.value.numbers(self.field.path) if self.value else None

    @property
    def rows(self) -> np.ndarray | None:
        """The numbers as rows along their last axis. A single number has none."""
        numbers = self.numbers
        return numbers.reshape(-1, numbers.shape[-1]) if numbers is not None and numbers.ndim else None

    @property
    def leaf(self) -> Any:
        return self.value.leaf(self.field.path) if self.value else None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Empty for what is no array."""
        return (self.field.shape or ()) if self.field.dtype else ()

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape without the batch axis."""
        return self.shape[self.is_batch :]

    @property
    def is_float(self) -> bool:
        return "float" in (self.field.dtype or self.field.type)

    @cached_property
    def is_picture(self) -> bool:
        """Whether it has a height and a width, as an image, a mask or a spectrogram has."""
        return self.given_role in (None, "image", "mask") and is_planar(self.sample_shape)

    @property
    def has_known_levels(self) -> bool:
        """Whether `levels` can be trusted when it is `None`."""
        field = self.field
        is_constant = field.min is not None and field.min == field.max
        return is_constant or self.is_counted or field.counts is not None or self.value is not None

    @cached_property
    def levels(self) -> frozenset[float] | None:
        """The distinct numbers, if they are few."""
        field = self.field
        if field.min is not None and field.min == field.max and not (field.nan or field.inf):
            return frozenset([field.min])
        distinct, counts = field.distinct, field.counts
        if counts is None and not self.is_counted and self.numbers is not None:
            distinct, counts = tally(self.numbers)
        return frozenset(level for level, _ in counts) if counts and distinct and distinct <= FEW else None

    def lineage(self) -> Iterator[FieldVersion]:
        """This version and those that it came from, latest first. A batch goes on with its first sample."""
        version: FieldVersion | None = self
        while version is not None:
            if not version.members:
                yield version
            version = version.members[0] if version.members else version.parent

    def history(self) -> list[FieldVersion]:
        """The lineage within the sample, or within the batch stages for a batch, earliest first."""
        return [version for version in self.lineage() if version.is_batch == self.is_batch][::-1]


def names_in(path: Path) -> list[str]:
    """The keys of a path, without its positions in lists."""
    return [key for key in path if isinstance(key, str)]


def pooled(samples: Sequence[dict[Path, FieldVersion]]) -> list[FieldVersion]:
    """Each field of a batch's samples as one version, for the output of collation to descend from."""
    pools = []
    for path, first in samples[0].items() if samples else ():
        members = [sample[path] for sample in samples if path in sample]
        total = FieldTotal()
        for member in members:
            total.add_numbers(member.field)
        shape = (len(members), *first.shape)
        figures = (total.min, total.max, total.mean, total.std) if total.finite else (None,) * 4
        field = Field(path, first.field.type, shape, first.field.dtype or first.field.type, None, None, *figures)
        field = field._replace(nan=total.nan, inf=total.inf, finite=total.finite)
        pools.append(FieldVersion(field, first.step, is_batch=True, members=members))
    return pools
