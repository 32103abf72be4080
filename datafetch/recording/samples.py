"""Identify the samples of a batch: by index, by file and by fingerprint."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import Any

from datafetch.interrupts import faults
from datafetch.ops.datasets import locate
from datafetch.recording.opened_files import OpenedFiles
from datafetch.recording.probes import StoredRows
from datafetch.recording.sources import FileLists, named_file, shard_of
from datafetch.records.journal.pages import plain_index
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.secrets import data_without_secrets


class SampleTable:
    """A row for each sample of a batch. `dataset` is `None` for a stream, whose indices lead nowhere."""

    def __init__(self, dataset: Any, file_lists: FileLists, stored_rows: StoredRows | None) -> None:
        self._dataset, self._file_lists, self._stored_rows = dataset, file_lists, stored_rows
        self.indices: list[Any] = []
        self.datasets: list[tuple[int, ...]] = []  # the ids of the datasets that each passes through
        self.sources: list[str | None] = []
        self.fingerprints: list[int | None] = []
        self._shards: dict[int, str] = {}
        self._finished: list[tuple[int, Any]] = []

    def __len__(self) -> int:
        return len(self.indices)

    def add(self, indices: Iterable[Any]) -> None:
        """Add the samples that are about to be loaded, with the files that their datasets list."""
        for given in indices:
            index = given if type(given) is int else plain_index(given)
            passed: tuple[int, ...] = ()
            source = None
            try:
                if self._dataset is not None and isinstance(index, int):
                    passed, dataset, position = locate(self._dataset, index)
                    if self._stored_rows:
                        self._stored_rows.watch(len(self), dataset, position)
                    source = self._file_lists.file_of(dataset, position)
            except faults():
                pass  # A dataset of any shape must load. Its files are a bonus.
            self.indices.append(index)
            self.datasets.append(passed)
            self.sources.append(source)
            self.fingerprints.append(None)

    def truncate(self, size: int) -> None:
        del self.indices[size:], self.datasets[size:], self.sources[size:], self.fingerprints[size:]
        self._finished = [one for one in self._finished if one[0] < size]

    def finished(self, sample: int, value: Any) -> None:
        """Hold a sample that is ready for collation until `fingerprint` is called."""
        self._finished.append((sample, value))

    def fingerprint(self) -> None:
        """Fingerprint the finished samples. All in one go is quicker, as our code stays in the processor's caches."""
        for sample, value in self._finished:
            self.fingerprints[sample] = strided_fingerprint(value)
            self.name(sample, value)
        self._finished.clear()

    def name(self, sample: int, value: Any) -> None:
        """Take the name and the shard that a finished sample carries."""
        self.sources[sample] = self.sources[sample] or named_file(value)
        if shard := shard_of(value):
            self._shards[sample] = shard

    def add_files(self, opened: OpenedFiles, failed: Collection[int | None] = ()) -> list[tuple[str, ...]]:
        """Give the samples their final names, without credentials, and return the files of each.

        One with no name is named after its only member of an archive or, if it `failed`, after a missing file.
        """
        if not (opened.by_sample or opened.names or failed or self._shards or any(self.sources)):
            return [()] * len(self)
        files = []
        for sample, source in enumerate(self.sources):
            if source is None and len(names := opened.names.get(sample, [])) == 1:
                self.sources[sample] = names[0]
            own = tuple(opened.by_sample.get(sample, ()))
            if sample in self._shards:
                # The shard that was opened meanwhile may be one that a shuffle buffer is being filled from.
                shard = self._shards[sample]
                own = (shard, *(one for one in own if os.path.splitext(one)[1] != os.path.splitext(shard)[1]))
            elif source and not own and source in opened.by_sample.get(None, ()):
                own = (source,)  # it was read in one call for the whole batch
            files.append(tuple(map(data_without_secrets, own)))
            if name := self.sources[sample] or (sample in failed and not own and opened.missing.get(sample)):
                self.sources[sample] = data_without_secrets(name)
        return files

    def rewritten(self) -> tuple[int, ...]:
        """The samples whose stored data changed while the batch was made, where that was watched."""
        return self._stored_rows.rewritten() if self._stored_rows else ()
