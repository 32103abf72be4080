"""Small descriptions of samples, by which related ones are found in other splits after their records are gone."""

from __future__ import annotations

from typing import Any

import numpy as np

from datafetch.pickling import stored
from datafetch.values.sketches import ROW_WIDTH, STRETCHES, THUMBNAIL_SIDE

NO_LABEL = -1
# Sketches take up to 230 bytes a sample, outside the budget, so only so many samples of a loader get them on each rank.
MOST_SKETCHED = 250_000

_SAMPLE = [("index", "<i8"), ("content", "<u4"), ("label", "<i4")]
# The layout of one sample's sketch, for each kind. Capture files hold these bytes.
LAYOUTS: dict[str, np.dtype[Any]] = {
    "picture": np.dtype([*_SAMPLE, ("is_rich", "?"), ("vector", "i1", THUMBNAIL_SIDE**2)]),
    "row": np.dtype([*_SAMPLE, ("vector", "<f4", ROW_WIDTH)]),
    "window": np.dtype([*_SAMPLE, ("is_rich", "?"), ("hashes", "<u4", STRETCHES), ("starts", "<u4", STRETCHES)]),
    # `noun` is a position in `values.subjects.NOUNS`, and `rest` a hash of what follows the subject in a file's path.
    "subject": np.dtype([*_SAMPLE, ("noun", "u1"), ("subject", "<u4"), ("rest", "<u4")]),
    # The hash of a finished sample of which a scan has no records. A `worker` of -1 is none.
    "served": np.dtype([*_SAMPLE, ("hash", "<u8"), ("worker", "<i2")]),
}


@stored
class Sketches(dict[tuple[str, int | None, int, str], bytearray]):
    """The sketches of each split, loader, rank and kind, one after another."""

    def add(self, loader: tuple[str, int | None], rank: int, kind: str, **columns: Any) -> None:
        """Add the samples that have a sketch by `is_made`, or all. A column may be one value for all of them."""
        sketches = np.zeros(len(columns["index"]), LAYOUTS[kind])
        is_made = columns.pop("is_made", slice(None))
        for name, column in columns.items():
            sketches[name] = column
        if len(sketches := sketches[is_made]):
            self.setdefault((*loader, rank, kind), bytearray()).extend(sketches.tobytes())

    def of(self, loader: tuple[str, int | None], kind: str) -> np.ndarray:
        """Those of all ranks, with each sample once."""
        parts = [data for key, data in self.items() if key[:2] == loader and key[3] == kind]
        sketches = np.frombuffer(b"".join(parts), LAYOUTS[kind])
        keys = sketches["index"].view(np.uint64) << np.uint64(32) | sketches["content"]
        return sketches[np.unique(keys, return_index=True)[1]]
