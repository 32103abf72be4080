"""The worker's side of the journal: what it notes of every batch, and when it stores the generators' states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from datafetch.records.journal.pages import JournalEntry, pack_indices, pack_stream
from datafetch.values.fingerprints import batch_fingerprint
from datafetch.values.generators import get_state, get_states

# Keyframes take about this many bytes of the file for each sample. A replay runs forward from the latest one.
_KEYFRAME_BYTES_PER_SAMPLE = 12
# Reading the states must stay rare also where batches are large.
_FEWEST_BATCHES_APART = 8


class EntryMaker:
    """Makes the entries of one worker's batches, for as long as it sees every one of them.

    A worker's generators move only as it loads, so a keyframe of all their states now and then is enough. Without
    workers the step may draw from them too, so `is_shared` also stores those that each batch drew from.
    """

    def __init__(self, generators: dict[str, Any], *, is_shared: bool) -> None:
        self.generators, self._is_shared = generators, is_shared
        self._stored: dict[str, bytes] = {}  # the latest state of each generator that the journal has
        self._samples_left = self._batches_left = 0  # until the next keyframe

    def begin(self) -> JournalEntry:
        """The entry of the batch that is about to be made."""
        if self._samples_left <= 0 and self._batches_left <= 0:
            self._stored = get_states(self.generators)
            self._samples_left = sum(map(len, self._stored.values())) // _KEYFRAME_BYTES_PER_SAMPLE
            self._batches_left = _FEWEST_BATCHES_APART
            return JournalEntry(states=dict(self._stored), is_keyframe=True)
        entry = JournalEntry()
        if self._is_shared:
            for name, generator in self.generators.items():
                if (state := get_state(generator)) != self._stored[name]:
                    entry.states[name] = state
        return entry

    def finish(
        self, entry: JournalEntry, indices: Sequence[Any], batch: Any, identities: list[int] | None
    ) -> JournalEntry:
        """`identities` are those of a stream's samples, whose `indices` are only positions."""
        if entry.states and not entry.is_keyframe:
            drawn = {name: one for name, one in entry.states.items() if get_state(self.generators[name]) != one}
            self._stored.update(drawn)
            entry.states = drawn
        self._samples_left -= len(indices)
        self._batches_left -= 1
        entry.packed_indices = pack_indices(indices) if identities is None else pack_stream(indices, identities)
        entry.fingerprint, entry.finite = batch_fingerprint(batch)
        return entry
