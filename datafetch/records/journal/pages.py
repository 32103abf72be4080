"""The journal's entries, and the pages in which a few hundred of them are packed."""

from __future__ import annotations

import json
import math
import struct
import zlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from datafetch.pickling import stored
from datafetch.records.log import Origin
from datafetch.values.codec import Decoder, Encoder
from datafetch.values.plain import plain

# A row's step or worker where it has none.
NONE = -1
# The bits of a row's flags.
FINITE, NOT_FINITE, HAS_LOSS, KEYFRAME, DETAILED, SANITY, FAILED = (1 << bit for bit in range(7))
ROW = np.dtype(
    [
        *[(name, "<i8") for name in ("step", "batch")],
        ("fingerprint", "<u8"),
        ("loss", "<f8"),
        *[(name, "<f4") for name in ("wait", "busy")],
        ("epoch", "<i4"),
        ("end", "<u4"),  # of its indices, in the page's
        ("worker", "<i2"),
        ("flags", "u1"),
    ]
)
PARTS = ("rows", "indices", "states", "names")
_MOST_BYTES, _MOST_POSITIONS = 1 << 28, 1 << 22
_STREAM = struct.Struct("<cIQ")


def pack_indices(indices: Sequence[Any]) -> bytes:
    """A letter for the type, and then the indices: as unsigned 32-bit numbers where they fit, or else as JSON."""
    try:
        return b"I" + array("I", indices).tobytes()
    except (TypeError, OverflowError):
        return b"J" + json.dumps(Encoder().encode([plain_index(index) for index in indices])).encode()


def pack_stream(positions: Sequence[int], identities: Sequence[int]) -> bytes:
    """The consecutive positions of a stream's samples, and then what each is known by."""
    return _STREAM.pack(b"S", len(positions), positions[0] if positions else 0) + array("Q", identities).tobytes()


def identities_in(data: bytes) -> np.ndarray:
    """For each sample of packed indices, a number that is the same whenever that sample comes."""
    if data[:1] == b"S":
        return np.frombuffer(data, np.uint64, offset=_STREAM.size)
    if data[:1] == b"I":
        return np.frombuffer(data, np.uint32, offset=1).astype(np.uint64)
    indices = unpack_indices(data)
    indices = indices[0] if len(indices) == 1 and isinstance(indices[0], list) else indices
    return np.array([one if type(one) is int and 0 <= one < 2**63 else _hashed(one) for one in indices], np.uint64)


def _hashed(index: Any) -> int:
    return xxhash.xxh3_64_intdigest(ascii(index).encode())


def unpack_indices(data: bytes) -> list[Any]:
    if data[:1] == b"S":
        _, count, first = _STREAM.unpack_from(data)
        return list(range(first, first + min(count, _MOST_POSITIONS)))
    if data[:1] == b"J":
        return list(Decoder().decode(json.loads(data[1:])))
    return array("I", data[1:]).tolist()


def plain_index(index: Any) -> Any:
    """An index in built-in types. With `batch_size=None`, it may be a list of any length."""
    if isinstance(index, list) or getattr(index, "ndim", 0) == 1:
        return [plain(one) for one in index]
    return plain(index)


@stored
@dataclass(slots=True, eq=False)
class JournalEntry:
    """What the journal holds of one batch. The worker fills in the first part, and the consumer the rest."""

    packed_indices: bytes = b""
    fingerprint: int = 0
    finite: bool | None = None
    making: float = 0.0  # seconds
    states: dict[str, bytes] = field(default_factory=dict)  # of generators, before the batch
    is_keyframe: bool = False  # whether `states` has all that the loader can draw from
    has_failed: bool = False
    worker: int | None = None

    origin: Origin = field(default_factory=Origin)
    wait: float = 0.0  # the seconds for which the loop waited for it
    busy: float = 0.0  # and for which it had worked since the batch before
    is_detailed: bool = False  # whether the batch has records too
    names: dict[int, str] | None = None  # the files of those indices that the journal has not named yet
    step: int | None = None
    loss: float | None = None
    _digested: tuple[dict[str, bytes], dict[str, str]] | None = None

    def digested_states(self) -> tuple[dict[str, bytes], dict[str, str]]:
        """The states and their digests. A live file asks for those of each open entry at every commit."""
        if self._digested is None or self._digested[0] != self.states:
            states = dict(self.states)
            self._digested = states, {name: xxhash.xxh3_128_hexdigest(state) for name, state in states.items()}
        return self._digested

    @property
    def indices(self) -> list[Any]:
        return unpack_indices(self.packed_indices)

    @property
    def size(self) -> int:
        """How many samples the batch is known to have."""
        packed = self.packed_indices
        return (len(packed) - 1) // array("I").itemsize if packed[:1] == b"I" else len(self.indices)


@stored
class PageHead(NamedTuple):
    """Whose a page is. Each loader has pages of its own, numbered from 0 in each attempt at the run."""

    attempt: int
    rank: int
    split: str
    loader: int | None
    number: int
    size: int  # how many batches it has
    first: int  # their lowest step, or NONE
    last: int

    @property
    def key(self) -> str:
        return "/".join(map(str, self[:5]))


class NoAnswerError(TimeoutError):
    """The file that holds a page did not answer in time."""


class PageSource(Protocol):
    """Holds the contents of pages, in memory or in a file."""

    def part(self, head: PageHead, name: str) -> bytes: ...

    def state(self, digest: str) -> bytes: ...


@stored
class InMemory(NamedTuple):
    """The contents of one page."""

    parts: dict[str, bytes]
    states: dict[str, bytes]  # by digest

    def part(self, head: PageHead, name: str) -> bytes:
        return self.parts[name]

    def state(self, digest: str) -> bytes:
        return self.states[digest]


@stored
@dataclass(slots=True, eq=False)
class Page:
    """Consecutive batches of one loader."""

    head: PageHead
    source: PageSource
    copy: PageSource | None = None  # the file that has it too, so that it can leave the memory

    @property
    def bytes_in_memory(self) -> int:
        source = self.source
        return sum(map(len, (*source.parts.values(), *source.states.values()))) if isinstance(source, InMemory) else 0

    def part(self, name: str) -> bytes:
        return self.source.part(self.head, name)

    def parts(self) -> dict[str, bytes]:
        return {name: self.part(name) for name in PARTS}

    def rows(self) -> np.ndarray:
        return np.frombuffer(self.part("rows"), ROW)

    def indices(self) -> list[bytes]:
        """The packed indices of each row."""
        data, ends = self.part("indices"), self.rows()["end"].tolist()
        return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def digests(self) -> dict[int, dict[str, str]]:
        """By row and by generator, the digests of the states that are stored."""
        return dict(unzipped(self.part("states")))

    def distinct_digests(self) -> list[str]:
        return list(dict.fromkeys(digest for of_row in self.digests().values() for digest in of_row.values()))

    def names(self) -> dict[int, str]:
        return dict(unzipped(self.part("names")))


def without_states(page: Page) -> InMemory:
    """The contents of a page but for its generator states, which are most of its bytes and serve only replays."""
    rows = page.rows().copy()
    rows["flags"] &= 0xFF ^ KEYFRAME
    return InMemory(page.parts() | {"rows": rows.tobytes(), "states": b""}, {})


@stored
class AtStepZero(NamedTuple):
    """The contents of a page whose batches have turned out to come before the first step."""

    page: Page

    def part(self, head: PageHead, name: str) -> bytes:
        if name != "rows":
            return self.page.part(name)
        rows = self.page.rows().copy()
        rows["step"] = np.minimum(rows["step"], 0)
        return rows.tobytes()

    def state(self, digest: str) -> bytes:
        return self.page.source.state(digest)


def pack_page(attempt: int, number: int, entries: Sequence[JournalEntry]) -> Page:
    rows, end = [], 0
    digests: list[tuple[int, dict[str, str]]] = []
    states: dict[str, bytes] = {}
    for at, entry in enumerate(entries):
        end += len(entry.packed_indices)
        rows.append(_row(entry, end))
        if entry.states:
            own, named = entry.digested_states()
            digests.append((at, named))
            states.update(zip(named.values(), own.values(), strict=True))
    steps, origin = [row[0] for row in rows if row[0] != NONE] or [NONE], entries[0].origin
    parts = {
        "rows": np.array(rows, ROW).tobytes(),
        "indices": b"".join([entry.packed_indices for entry in entries]),
        "states": _zipped(digests),
        "names": _zipped(pair for entry in entries if entry.names for pair in entry.names.items()),
    }
    head = PageHead(attempt, origin.rank, origin.split, origin.loader, number, len(rows), min(steps), max(steps))
    return Page(head, InMemory(parts, states))


def _row(entry: JournalEntry, end: int) -> tuple[Any, ...]:
    origin, step, loss = entry.origin, entry.step, entry.loss
    flags = (
        (0 if entry.finite is None else FINITE if entry.finite else NOT_FINITE)
        + HAS_LOSS * (loss is not None)
        + KEYFRAME * entry.is_keyframe
        + DETAILED * entry.is_detailed
        + SANITY * origin.sanity
        + FAILED * entry.has_failed
    )
    return (
        NONE if step is None else step,
        origin.batch,
        entry.fingerprint,
        math.nan if loss is None else loss,
        entry.wait,
        entry.busy,
        origin.epoch,
        end,
        NONE if entry.worker is None else entry.worker,
        flags,
    )


def _zipped(pairs: Iterable[tuple[int, Any]]) -> bytes:
    listed = list(pairs)
    return zlib.compress(json.dumps(listed, separators=(",", ":")).encode(), 1) if listed else b""


def unzipped(data: bytes) -> Any:
    """The pairs in a page's `states` or `names`."""
    return json.loads(zlib.decompressobj().decompress(data, _MOST_BYTES)) if data else []
