"""What a scan's screen saw of a batch. It goes from the worker to the rules, and is never stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from datafetch.values.sketches import Sketch
from datafetch.values.walk import Path


class Column(NamedTuple):
    """One field of those samples of a batch in which it has one form. Each list has an item for each of them."""

    path: Path
    type: str
    dtype: str | None
    shape: tuple[int, ...]
    rows: Sequence[int]  # the samples' positions in the batch
    fingerprints: Sequence[int | None]
    ranks: Sequence[int]  # as `identity.rank_of` gives them
    lows: Sequence[float] = ()  # these two are of the finite numbers, and empty for a field that has none
    highs: Sequence[float] = ()
    texts: Sequence[str | None] = ()
    spoilt: Sequence[tuple[int, bool]] = ()  # the positions with NaN or inf, each with whether it is NaN

    @property
    def is_float(self) -> bool:
        return "float" in (self.dtype or self.type)


class Sketched(NamedTuple):
    """One kind of sketch of some samples as they were loaded, with the fingerprints of what was sketched."""

    kind: str
    rows: Sequence[int]
    fingerprints: Sequence[int]
    sketch: Sketch


@dataclass(slots=True)
class Screen:
    """A row for each finished sample of a batch, held by column."""

    finished: list[int]  # the positions of the samples that did not raise
    columns: list[Column]
    contents: list[int]  # the hash of each finished sample as it was loaded
    sketches: list[Sketched] = field(default_factory=list)
    fingerprint: int = 0  # of the batch
    is_suspect: bool = False  # whether it is of a stream, and is to be made again in detail

    def of(self, path: Path | None) -> Iterator[Column]:
        return (column for column in self.columns if column.path == path)

    def labels(self, path: Path | None) -> dict[int, Any]:
        """By position, each sample's label as `label_of` gives it."""
        found: dict[int, Any] = {}
        for column in self.of(path):
            is_row = any(size != 1 for size in column.shape)
            labels = column.texts or (zip(column.fingerprints) if is_row else column.lows)
            found.update(zip(column.rows, labels, strict=False))
        return found
