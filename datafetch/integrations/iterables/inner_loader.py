"""Instrument a `DataLoader` inside another iterable, and hold its records until that iterable yields."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, cast

from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.integrations.torch.loader import instrumented_class
from datafetch.ops.active import active_recorder
from datafetch.ops.subclass import base_of, lookalike, reduced_as, same
from datafetch.recording.loading import NoBatch
from datafetch.recording.request import RecordRequest
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import BatchLog
from datafetch.session.observers import Delivery, Observers

# Is called, in the thread that fetched it, with a batch's loader and number, the batch, and its log.
OnBatch = Callable[["InnerLoader", int, Any, BatchLog | None], None]


def own_class(loader: Any) -> type:
    """The class that a loader has while no iterable's iteration is recording it."""
    return cast(type, vars(type(loader)).get("_datafetch_before", type(loader)))


class InnerLoader:
    """The sink of such a loader. The loader has another class until `release`.

    `is_ours` says whether the code that is running works for the iterable, as others may use the loader meanwhile.
    The thread that iterates the loader, which may be the iterable's own, calls `next`, `request` and `deliver`. The
    loop's thread reads `count` and `seconds`, and any thread may call `release`.
    """

    def __init__(
        self, loader: Any, outer: LoaderInstrumentation, sink: Observers, on_batch: OnBatch, is_ours: Callable[[], bool]
    ) -> None:
        self._loader, self._sink, self._on_batch, self._is_ours = loader, sink, on_batch, is_ours
        self._log: BatchLog | None = None
        self.entry: JournalEntry | None = None  # of the latest batch, which enters the journal once it is yielded
        self.dataset: Any = None
        self.count = 0  # of its batches, however often it is started again
        self.seconds = 0.0  # spent in it
        self.facts: dict[str, Any] = {}
        self._before = own_class(loader)
        instrumentation = LoaderInstrumentation(cast(Observers, self), outer.split)
        instrumentation.stand_in_trainer, instrumentation.is_inner = outer.stand_in_trainer, True
        self._class = self._recording_class(instrumented_class(base_of(self._before), instrumentation), instrumentation)
        object.__setattr__(loader, "__class__", self._class)

    def release(self) -> None:
        if type(self._loader) is self._class:
            object.__setattr__(self._loader, "__class__", self._before)

    def _recording_class(self, instrumented: Any, instrumentation: LoaderInstrumentation) -> type:
        before = self._before
        base: Any = base_of(before)

        def __iter__(loader: Any) -> Any:
            with self._inside():
                iterator = instrumented.__iter__(loader)
            return _InnerIterator(iterator, self) if self._is_ours() else iterator

        def __reduce_ex__(loader: Any, protocol: Any) -> Any:
            return reduced_as(base.__reduce_ex__(loader, protocol), type(loader), same, base)

        methods = {"__iter__": __iter__, "__reduce_ex__": __reduce_ex__}
        marks = {"base": base, "before": before, "instrumentation": instrumentation}
        return lookalike(instrumented, methods | {f"_datafetch_{name}": mark for name, mark in marks.items()})

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """The loader's own work is not that of the iterable around it."""
        token, began = active_recorder.set(None), perf_counter()
        try:
            yield
        finally:
            active_recorder.reset(token)
            self.seconds += perf_counter() - began

    def next(self, iterator: Iterator[Any]) -> Any:
        """The loader's next batch. One that failed is passed over, since the iterable could do nothing with it."""
        while True:
            batch: Any = NoBatch
            self._log = self.entry = None
            with self._inside():
                try:
                    batch = next(iterator)
                finally:
                    log, self._log = self._log, None
                    if log is not None or batch is not NoBatch:
                        self.count += 1
                        self._on_batch(self, self.count - 1, batch, log)
            if batch is not NoBatch:
                return batch

    def request(self, batch: int, workers: int = 0) -> RecordRequest | None:
        request = self._sink.request(batch, workers) if self._is_ours() else None
        return request and request._replace(hook_follows=True)

    def deliver(self, delivery: Delivery) -> None:
        self.facts = delivery.facts or self.facts
        if delivery.entry is not None:
            self.entry, self.dataset = delivery.entry, delivery.dataset
        if delivery.log is not None:
            # A subclass's own __iter__ may take several batches for one.
            if self._log is not None:
                self.count += 1
                self._on_batch(self, self.count - 1, NoBatch, self._log)
            self._log = delivery.log

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sink"), name)


class _InnerIterator:
    """Stands for the loader's iterator."""

    def __init__(self, iterator: Any, inner: InnerLoader) -> None:
        self._iterator, self._inner = iterator, inner

    def __iter__(self) -> _InnerIterator:
        return self

    def __next__(self) -> Any:
        return self._inner.next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)
