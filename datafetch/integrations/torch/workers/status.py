"""Set a worker process up to report what it is doing, beside torch's own signal handlers."""

from __future__ import annotations

import faulthandler
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datafetch.incidents.worker_status import StatusWriter
from datafetch.ops.datasets import loads_in_batches

_SEQUENCES = (list, tuple, range, np.ndarray)


class StatusReporter:
    """Reports each batch of one worker, from the first that someone listens to."""

    def __init__(self, folder: Path | None, worker: int, consumer: int) -> None:
        # A worker that is a thread shares its process, and its fate, with the consumer.
        self._path = folder / str(worker) if folder and consumer != os.getpid() else None
        self._writer: StatusWriter | None = None

    def open(self, *, is_starting: bool) -> None:
        path, self._path = self._path, None
        if path is None:
            return
        if is_starting and faulthandler.is_enabled():
            # It was inherited, and torch has since replaced its handlers. Ours must come first, and then call torch's.
            faulthandler.disable()
            torch._C._set_worker_signal_handlers()
        try:
            self._writer = StatusWriter(path)
        except (OSError, RuntimeError):
            return  # without a writable folder or a thread, incidents name no sample

    def begin(self, dataset: Any) -> None:
        """The worker begins an epoch."""
        if self._writer:
            self._writer.dataset = dataset
            self._writer.begin(None)

    def begin_batch(self, fetcher: Any, indices: Any, position: int) -> Any:
        """Report a batch, and return the indices to load it with. `position` is its start in a stream."""
        if self._path is not None:
            self.open(is_starting=False)
            self.begin(fetcher.dataset)
        writer, is_batched = self._writer, fetcher.auto_collation
        if writer is None:
            return indices
        if fetcher._is_stream:
            writer.begin(range(position, position + (len(indices) if is_batched else 1)))
        elif not is_batched:
            writer.begin([indices])
        else:
            writer.begin(indices)
        # The user's own `__getitems__` must get the very object that the sampler made.
        is_one_by_one = is_batched and (fetcher._is_stream or not loads_in_batches(fetcher.dataset))
        return writer.following(indices) if is_one_by_one and type(indices) in _SEQUENCES else indices

    def end(self) -> None:
        if self._writer:
            self._writer.end()
