"""What is known of a value once the value itself is gone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from datafetch.pickling import stored
from datafetch.values.fields.roles import is_additive_mask
from datafetch.values.plain import jsonable
from datafetch.values.walk import Path, name_of


@stored
class Field(NamedTuple):
    """The summary of one leaf of a nested value. What was not measured is `None`.

    Attributes:
        path: The keys and positions that lead to the leaf.
        type: The name of its class, or `PIL` and the mode for an image.
        shape: Its sizes.
        dtype: The type of its numbers.
        device: Where a tensor is.
        nbytes: Its size in memory.
        min: The lowest of its finite numbers.
        max: The highest of them.
        mean: Their mean.
        std: Their population standard deviation.
        nan: How many numbers are NaN.
        inf: How many are infinite.
        finite: How many are neither.
        fingerprint: A 64-bit hash of its content.
        text: The start of a string.
        note: What could not be measured, and why.
    """

    path: Path
    type: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    device: str | None = None
    nbytes: int | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int | None = None
    inf: int | None = None
    finite: int | None = None
    fingerprint: int | None = None
    text: str | None = None
    note: str | None = None
    bad_rows: tuple[int, ...] | None = None  # the first positions along the first axis that hold NaN or inf
    distinct: int | None = None  # how many different numbers there are, where a scan counted them
    counts: tuple[tuple[float, int], ...] | None = None  # the commonest of them, each with its count

    @property
    def size(self) -> int:
        """How many numbers an array has, and 1 for anything else."""
        return math.prod(self.shape) if self.shape is not None and self.dtype else 1

    @property
    def is_spoilt(self) -> bool:
        """Whether it holds NaN or inf. The -inf of a mask or bias that is added to attention scores does not count."""
        if self.nan or not self.inf:
            return bool(self.nan)
        return not (self.min == self.max == 0 or is_additive_mask(self.path, self.size))

    @property
    def name(self) -> str:
        """The path as one would type it, such as `boxes[0].area`."""
        return name_of(self.path)

    def to_dict(self) -> dict[str, Any]:
        """What was measured, as strict JSON types."""
        known = {key: value for key, value in self._asdict().items() if value is not None}
        if self.fingerprint is not None:
            # JSON readers round integers past 2**53.
            known["fingerprint"] = f"{self.fingerprint:016x}"
        return {"name": self.name, **jsonable(known)}


@stored
class Summary(NamedTuple):
    """The summary of a value: the name of its `type`, and in `fields` a `Field` for each of its leaves."""

    type: str
    fields: tuple[Field, ...]

    def to_dict(self) -> dict[str, Any]:
        """The type and the fields, as strict JSON types."""
        return {"type": self.type, "fields": [field.to_dict() for field in self.fields]}

    def __repr__(self) -> str:
        from datafetch.render.summaries import summary_text

        return summary_text(self).plain

    def __rich__(self) -> Any:
        from datafetch.render.summaries import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from datafetch.render.terminal import as_html

        return as_html(self)
