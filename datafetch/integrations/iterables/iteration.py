"""What the iterations of all iterables of batches have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from datafetch.integrations.iterables.sample_index import LoadedSample, SampleIndex
from datafetch.integrations.torch.envelope import Envelope
from datafetch.integrations.torch.iteration import LoaderInstrumentation, LoaderIteration
from datafetch.recording.loading import NoBatch
from datafetch.recording.recorder import Recorder
from datafetch.records.log import BatchLog, Origin
from datafetch.records.stages import PER_BATCH
from datafetch.session.observers import Delivery

# An iterable that raises this often in a row will never recover.
_MOST_FAILURES_IN_A_ROW = 64


class IterableIteration(LoaderIteration):
    """One iteration of an iterable of batches.

    A batch that holds just the samples of one loaded batch is recorded with that one. Any other is *regrouped*: it is
    recorded alone, with `loader=None`, and with the indices of its samples if they can be recognised.
    """

    def __init__(self, instrumentation: LoaderInstrumentation, iterable: Any) -> None:
        super().__init__(instrumentation, iterable)
        self.name = type(iterable).__name__
        self._iterable, self._rows = iterable, SampleIndex()
        self.iterator: Iterator[Any] = iter(())
        self._latest: tuple[int | None, int] | None = None  # the loader and number of the batch that is being yielded
        self._regroups = False
        self._failures = 0  # in a row

    def begin(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        raise NotImplementedError

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        """The next batch in an envelope, or bare if nothing but the batch was seen."""
        raise NotImplementedError

    def next_batch(self) -> Any:
        self._latest = None
        note = f"Only what {self.name} yielded was seen, as it is not a DataLoader, and no loading was seen inside it."
        return self.next(self._fetch, self.iterator, note)

    def close(self) -> None:
        """End the iteration early."""
        getattr(self.iterator, "close", lambda: None)()

    def _origin_of(self, batch: int) -> Origin:
        if self._latest is None:
            return super()._origin_of(batch)
        loader, number = self._latest
        return super()._origin_of(number)._replace(loader=loader)

    def _deliver(self, log: BatchLog, loader: int | None, number: int) -> None:
        """Deliver a log other than the one that is in the envelope."""
        log.origin = super()._origin_of(number)._replace(loader=loader)
        self.sink.deliver(Delivery(log.origin, log, None if log.follows else self._facts))

    def _failed(self, error: Exception, log: BatchLog, *, is_tolerated: bool) -> Envelope:
        """The envelope for an exception that was recorded."""
        self._failures += 1
        if not is_tolerated or self._failures > _MOST_FAILURES_IN_A_ROW:
            return Envelope(NoBatch, log, error)
        self.sink.note(f"An exception passed through {self.name}, which may have ended its epoch early.")
        return Envelope(NoBatch, log)

    def _add_output(self, recorder: Recorder, batch: Any) -> bool | None:
        """Record what the iterable yields, and say whether it is finite."""
        recorder.repeat(PER_BATCH, None, batch)
        return recorder.check_finite(batch)

    def _regrouped(self, rows: list[LoadedSample] | None) -> dict[str, Any]:
        """Take note that the batch is regrouped, and return what its log can say of its samples."""
        self._regroups, self._latest = True, (None, self.received)
        identities = [row.identity for row in rows or () if row.identity]
        if not rows or len(identities) < len(rows):
            self.sink.note(
                f"Some batches of {self.name} are not those that were loaded, and their samples could not be "
                "recognised. They are recorded with loader=None, and have no indices."
            )
            return {}
        self.sink.note(f"{self.name} regroups the samples that were loaded. Its batches are recorded with loader=None.")
        indices, sources, files = map(list, zip(*identities, strict=True))
        return {"indices": indices, "sources": sources, "files": files if any(files) else []}
