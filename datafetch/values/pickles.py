"""Hide the credentials in a pickle. Records and copies are held as pickles, so one pass reaches each text in them."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from datafetch.values.secrets import HIDDEN, data_without_secrets, may_hold_secrets

_TEXTS, _BYTES = ("SHORT_BINUNICODE", "BINUNICODE"), ("SHORT_BINBYTES", "BINBYTES")
# Longer bytes are the contents of a file.
_LONGEST_BYTES = 8192


def pickle_without_secrets(data: bytes, more: Collection[str | bytes] = ()) -> bytes:
    """The pickle with the credentials in its texts hidden, and also each text that is one of `more`.

    Nothing is unpickled, so no code of the objects runs. If there is nothing to hide, the result is `data` itself.
    """
    if not (more or may_hold_secrets(data)):
        return data
    parts, is_changed = [], False
    steps: list[tuple[Any, Any, Any]] = [*pickletools.genops(data), (None, None, len(data))]
    for (opcode, value, start), (_, _, end) in pairwise(steps):
        part = data[start:end]
        if opcode.name in _TEXTS or (opcode.name in _BYTES and len(value) <= _LONGEST_BYTES):
            is_text = opcode.name in _TEXTS
            text = value if is_text else value.decode("latin-1")
            if (hidden := HIDDEN if value in more else data_without_secrets(text)) != text:
                raw, is_changed = hidden.encode("utf-8" if is_text else "latin-1", "surrogatepass"), True
                part = (pickle.BINUNICODE if is_text else pickle.BINBYTES) + len(raw).to_bytes(4, "little") + raw
        # Frames are optional, and state lengths that no longer hold.
        parts += [] if opcode.name == "FRAME" else [part]
    return b"".join(parts) if is_changed else data
