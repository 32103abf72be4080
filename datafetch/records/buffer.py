"""The entries of a batch while they are recorded, and as the bytes that the store keeps."""

from __future__ import annotations

import pickle
import struct
import zlib
from array import array
from itertools import repeat
from typing import Any

from datafetch.records.entry import Entry
from datafetch.values.pickles import pickle_without_secrets

# float32 is precise enough for a duration, but not for an instant.
_ARRAY_TYPES = {"start": "d", "stop": "d", "duration": "f", "own": "f", "decode": "f"}
_DEFAULTS = Entry._field_defaults
# Past this size most of the bytes are summaries, which compress well. Times do not.
_COMPRESSED_FROM_BYTES_PER_ENTRY = 64


class EntryBuffer(list[Entry]):
    """A list of entries that can be packed."""

    def pack(self) -> bytes:
        """The columns that hold more than their default: a fraction of the entries' size, and one that is known.

        These bytes are a pickle that stays within one run of one program. They are never written to a capture file.
        """
        columns = {
            name: array(_ARRAY_TYPES[name], column) if name in _ARRAY_TYPES else column
            for name, column in zip(Entry._fields, zip(*self, strict=True), strict=False)
            if name not in _DEFAULTS or column.count(_DEFAULTS[name]) < len(column)
        }
        packed = pickle_without_secrets(pickle.dumps(columns, protocol=5))
        return zlib.compress(packed, 1) if len(packed) > _COMPRESSED_FROM_BYTES_PER_ENTRY * len(self) else packed


def unpack(packed: bytes) -> tuple[Entry, ...]:
    if not (columns := _unpickled(packed) if packed else None):
        return ()
    every = (columns[name] if name in columns else repeat(_DEFAULTS[name]) for name in Entry._fields)
    return tuple(map(Entry._make, zip(*every, strict=False)))


def upgrade(packed: bytes) -> bytes:
    """Pack anew what version 0.1 packed, for a fetcher that was pickled into a checkpoint."""
    entries, (shared, rows) = EntryBuffer(), _unpickled(packed) if packed else ((), b"")
    for (stage, op, depth, given, output, rare), row in zip(shared, struct.iter_unpack("=idfff", rows), strict=True):
        (sample, *times, decode), (params, error, draws, wrote) = row, rare or (None, None, None, False)
        values = given[0], output[0], given[1], output[1], params, error, output[2], draws, decode, wrote
        fields: Any = stage, op, None if sample < 0 else sample, depth, *times, *values
        entries.append(Entry(*fields))
    return entries.pack()


def _unpickled(packed: bytes) -> Any:
    return pickle.loads(packed if packed.startswith(pickle.PROTO) else zlib.decompress(packed))
