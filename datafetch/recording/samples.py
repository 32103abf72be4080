"""Identify the samples of a batch: by index, by file and by fingerprint."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from datafetch.ops.datasets import locate
from datafetch.recording.probes import StoredRows
from datafetch.recording.sources import FileLists, named_file
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.plain import plain


class SampleTable:
    """A row for each sample of a batch. `dataset` is `None` for a stream, whose indices lead nowhere."""

    def __init__(self, dataset: Any, file_lists: FileLists, stored_rows: StoredRows | None) -> None:
        self._dataset, self._file_lists, self._stored_rows = dataset, file_lists, stored_rows
        self.indices: list[Any] = []
        self.datasets: list[tuple[int, ...]] = []  # the ids of the datasets that each passes through
        self.sources: list[str | None] = []
        self.fingerprints: list[int | None] = []
        self._finished: list[tuple[int, Any]] = []

    def __len__(self) -> int:
        return len(self.indices)

    def add(self, indices: Iterable[Any]) -> None:
        """Add the samples that are about to be loaded, with the files that their datasets list."""
        for given in indices:
            index = given if type(given) is int else _plain_index(given)
            passed: tuple[int, ...] = ()
            source = None
            # A dataset of any shape must load. Its files are a bonus.
            with suppress(Exception):
                if self._dataset is not None and isinstance(index, int):
                    passed, dataset, position = locate(self._dataset, index)
                    if self._stored_rows:
                        self._stored_rows.watch(len(self), dataset, position)
                    source = self._file_lists.file_of(dataset, position)
            self.indices.append(index)
            self.datasets.append(passed)
            self.sources.append(source)
            self.fingerprints.append(None)

    def truncate(self, size: int) -> None:
        del self.indices[size:], self.datasets[size:], self.sources[size:], self.fingerprints[size:]

    def finished(self, sample: int, value: Any) -> None:
        """Hold a sample that is ready for collation until `fingerprint` is called."""
        self._finished.append((sample, value))

    def fingerprint(self) -> None:
        """Fingerprint the finished samples. All in one go is quicker, as our code stays in the processor's caches."""
        for sample, value in self._finished:
            self.fingerprints[sample] = strided_fingerprint(value)
            self.sources[sample] = self.sources[sample] or named_file(value)
        self._finished.clear()

    def rewritten(self) -> tuple[int, ...]:
        """The samples whose stored data changed while the batch was made, where that was watched."""
        return self._stored_rows.rewritten() if self._stored_rows else ()


def _plain_index(index: Any) -> Any:
    if isinstance(index, list) or getattr(index, "ndim", 0) == 1:
        return [plain(one) for one in index]
    return plain(index)
