"""Name the files of the journal's samples, from the lists that their dataset keeps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from datafetch.interrupts import ignoring
from datafetch.ops.datasets import locate
from datafetch.recording.sources import FileLists
from datafetch.records.journal.pages import JournalEntry

# A dataset that names none of so many samples lists no files, unless it is made of several.
_MOST_NAMELESS = 1024
# An index past this is not remembered, and is named each time.
_MOST_REMEMBERED = 1 << 28


class FileNames:
    """Looks up the files of one dataset in the consuming process, and remembers which indices it has named."""

    def __init__(self, dataset: Any) -> None:
        self._dataset: Callable[[], Any] = lambda: dataset  # a list cannot be referred to weakly
        with ignoring(TypeError):
            self._dataset = weakref.ref(dataset)
        self._lists = FileLists()
        self._is_named = np.zeros(0, bool)
        self._tries_left = 0 if dataset is None or isinstance(dataset, IterableDataset) else _MOST_NAMELESS
        self._never_gives_up = isinstance(dataset, ConcatDataset)

    @property
    def dataset(self) -> Any:
        return self._dataset()

    def file_of(self, index: Any) -> str | None:
        # A dataset of any shape must load. Its files are a bonus.
        with ignoring():
            if type(index) is int and self._tries_left > 0:
                return self._lists.file_of(*locate(self.dataset, index)[1:])
        return None

    def of_entry(self, entry: JournalEntry, *, only_new: bool) -> dict[int, str] | None:
        """The files of a batch by index or, with `only_new`, those that no earlier call has given."""
        if self._tries_left <= 0 or entry.packed_indices[:1] != b"I":
            return None
        indices = np.frombuffer(entry.packed_indices, np.uint32, offset=1)
        if only_new and (highest := int(indices.max(initial=0))) < _MOST_REMEMBERED:
            if highest >= len(self._is_named):
                self._is_named = np.concatenate([self._is_named, np.zeros(highest + 1, bool)])
            indices = indices[~self._is_named[indices]]
            self._is_named[indices] = True
        names = {index: name for index in indices.tolist() if (name := self.file_of(index))}
        self._never_gives_up |= bool(names)
        if not self._never_gives_up:
            self._tries_left -= len(entry.packed_indices) // indices.itemsize
        return names
