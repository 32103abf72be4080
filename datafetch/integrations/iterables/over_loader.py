"""Record an iterable that takes its batches from a `DataLoader`, as a prefetcher or a `WebLoader` does."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from datafetch.integrations.instrumented import guarded
from datafetch.integrations.iterables.contents import Contents
from datafetch.integrations.iterables.inner_loader import InnerLoader, own_class
from datafetch.integrations.iterables.iteration import IterableIteration
from datafetch.integrations.iterables.sample_index import LoadedSample, keys_of_rows, keys_of_sample, lengths_in
from datafetch.integrations.torch.envelope import Envelope
from datafetch.integrations.torch.iteration import LoaderInstrumentation
from datafetch.ops.discovery import OpFinder
from datafetch.ops.graph import OpGraph
from datafetch.ops.interception import run_intercepted
from datafetch.recording.inferred_batch import Call, CallRouter, record_op
from datafetch.recording.loading import NoBatch
from datafetch.recording.probes import Draws
from datafetch.recording.recorder import Recorder
from datafetch.recording.request import FOLLOW_UP, RecordRequest
from datafetch.records.journal.pages import JournalEntry
from datafetch.records.log import PROBE, BatchLog, Origin
from datafetch.records.stages import PER_BATCH
from datafetch.session.arrivals import MOST_WAITING, Signature
from datafetch.session.observers import Delivery
from datafetch.values.finite import is_finite
from datafetch.values.generators import get_states, global_generators, owned_generators, restore_states

# The logs of so many batches are held back. Older ones are delivered, so that the budget counts them.
_MOST_HELD = 16
# So many batches are remembered after they were passed over or yielded, for an iterable that reorders or repeats them.
_MOST_PASSED = 16
# The prefix of the generator states with which the iterable got a batch.
_STATES = "iterable:"


@dataclass(eq=False)
class _Loaded:
    """A batch that an inner loader has handed to the iterable."""

    serial: int
    loader: int
    number: int
    log: BatchLog | None  # until it is delivered
    samples: dict[str, Any] = field(default_factory=dict)  # what its log says of them; empty if it has none
    signature: Signature | None = None
    length: int | None = None
    keys: list[tuple[Hashable, ...]] = field(default_factory=list)  # of each row
    states: dict[str, bytes] = field(default_factory=dict)
    entry: JournalEntry | None = None  # until it is yielded


@dataclass(eq=False)
class _Stretch:
    """The ops that the iterable called between two events: getting a batch, or being asked for one."""

    recorder: Recorder
    serial: int  # of the latest batch that it had got
    given: Signature  # the first op's input
    made: Signature | None = None  # the last op's output


class LoaderWrapperIteration(IterableIteration):
    """Records the inner loaders as usual, and what the iterable then does as `per_batch_transform`.

    The iterable may fetch ahead, in this thread or another, and may skip or regroup. So each batch that it yields is
    recognised by its rows or its tensors, and only failing that by its turn.

    The loop's thread calls `begin`, `next_batch` and `close`. Whichever thread takes a batch from an inner loader calls
    `_on_batch`. `_lock` guards the batches that wait, and is not held while the iterable's own code runs.
    """

    def __init__(self, instrumentation: LoaderInstrumentation, iterable: Any, contents: Contents) -> None:
        super().__init__(instrumentation, iterable)
        self.start = {}  # each inner loader has its own
        self._parts, self._lock, self._thread = contents.parts, threading.RLock(), threading.get_ident()
        self._waiting: deque[_Loaded] = deque()
        self._passed: deque[_Loaded] = deque(maxlen=_MOST_PASSED)
        self._stretches: list[_Stretch] = []
        self._open_stretch: _Stretch | None = None
        self._entry: JournalEntry | None = None  # of the batch that is being yielded
        self._follow_ups: list[BatchLog] = []
        self._serial, self._is_running, self._is_threaded = 0, False, False
        self._lead: int | None = None  # how many batches it had got when it first yielded
        self._graph: OpGraph | None = None
        self._generators: dict[str, Any] = {}
        for loader in contents.loaders:
            earlier = getattr(own_class(loader), "_datafetch_instrumentation", None)
            if earlier is not None and earlier.sink is not self.sink:
                self.sink = self.sink.merged(earlier.sink)
        # Weakly, as the loaders must not keep an abandoned iteration, and so its workers, alive.
        this = weakref.ref(self)

        def on_batch(*arguments: Any) -> None:
            if (iteration := this()) is not None:
                guarded(iteration.sink, iteration._on_batch, *arguments)

        def is_ours() -> bool:
            iteration = this()
            return iteration is not None and (iteration._is_running or threading.get_ident() != iteration._thread)

        self._inner = [InnerLoader(one, instrumentation, self.sink, on_batch, is_ours) for one in contents.loaders]
        self._release = [weakref.finalize(self, inner.release) for inner in self._inner]

    def begin(self, make_iterator: Callable[[], Iterator[Any]]) -> None:
        self.iterator = self._run(make_iterator)

    def close(self) -> None:
        super().close()
        for release in self._release:
            release()

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run the iterable's own code, with its ops intercepted if anyone listens."""
        graph = guarded(self.sink, self._find_ops) if self.sink.request(FOLLOW_UP) else None
        self._is_running, self._thread, self._open_stretch = True, threading.get_ident(), None
        try:
            if graph is None:
                return function(*args)
            return run_intercepted(CallRouter(self._on_call), graph.swaps_to_apply(), function, *args)
        finally:
            self._is_running = False

    def _follow_up(self) -> RecordRequest | None:
        """What to record of the iterable's own work. Of a batch that is only in the journal, that is nothing."""
        waiting, request = list(self._waiting), self.sink.request(FOLLOW_UP)
        if request and waiting and all(one.log and one.log.screen for one in waiting):
            return request.after_screening()
        return None if waiting and all(one.entry and not one.log for one in waiting) else request

    def _find_ops(self) -> OpGraph:
        if self._graph is None or not self._graph.refresh():
            self._graph = OpGraph()
            OpFinder(self._graph, PER_BATCH).in_parts(self._parts)
            ops = {node.info.label: node.op for node in self._graph.nodes}
            self._generators = global_generators() | owned_generators(ops)
        return self._graph

    def _recorder(self, request: RecordRequest) -> Recorder:
        recorder = Recorder(request, self._graph or OpGraph())
        if request.depth >= PROBE:
            recorder.draws = Draws(self._generators)
        return recorder

    def _on_call(self, op: Any, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stretch = self._open_stretch or guarded(self.sink, self._begin_stretch, args or kwargs)
        if stretch is None:
            return call(*args, **kwargs)
        output = record_op(stretch.recorder, PER_BATCH, op, call, args, kwargs)
        stretch.made = stretch.recorder.guard(Signature, output)
        return output

    def _begin_stretch(self, given: Any) -> _Stretch | None:
        request = self._follow_up()
        if request is not None and len(self._stretches) < MOST_WAITING:
            self._open_stretch = _Stretch(self._recorder(request), self._serial, Signature(given))
            self._stretches.append(self._open_stretch)
        return self._open_stretch

    def _on_batch(self, inner: InnerLoader, number: int, batch: Any, log: BatchLog | None) -> None:
        with self._lock:
            self._serial += 1
            loaded = _Loaded(self._serial, (self._origin.loader or 0) + self._inner.index(inner), number, log)
            self._facts, loaded.entry, self._dataset = inner.facts or self._facts, inner.entry, inner.dataset
            if batch is NoBatch:
                self._deliver_loaded(loaded)
                return
            if threading.get_ident() == self._thread:
                self._open_stretch = None
            else:
                self._is_threaded = True
            self._waiting.append(loaded)
            if len(self._waiting) > _MOST_HELD:
                self._deliver_loaded(self._waiting[-_MOST_HELD - 1])
            if len(self._waiting) > MOST_WAITING:
                self._waiting.popleft()
            request = self._follow_up()
            if request or self._transfers or self._loops():
                self._describe(loaded, batch)
            if (loaded.entry or (request and log)) and not self._is_threaded:
                restore_states(self._generators, request.restore if request else None, _STATES)
                loaded.states = get_states(self._generators, _STATES)

    def _describe(self, loaded: _Loaded, batch: Any) -> None:
        """Keep what a batch can be recognised by, and what its log says of its samples."""
        loaded.signature, loaded.length = Signature(batch), next(iter(lengths_in(batch)), None)
        loaded.keys, log = keys_of_rows(batch), loaded.log
        if log is None:
            identities = []
        else:
            loaded.samples = log.about_samples()
            failed = {log.entries[at].sample for at in log.failures}
            kept = [at for at in range(len(log.indices)) if at not in failed]
            identities = [(log.indices[at], log.sources[at], log.files_of(at)) for at in kept]
        # Without a batch size, a loader's one item is a sample, or else a whole batch that its dataset made.
        if len(identities) == 1:
            self._rows.add(keys_of_sample(batch), LoadedSample(loaded.serial, 0, identities[0]))
            identities *= len(loaded.keys)
        for at, keys in enumerate(loaded.keys):
            self._rows.add(
                keys, LoadedSample(loaded.serial, at, identities[at] if len(identities) == len(loaded.keys) else None)
            )

    def _deliver_loaded(self, loaded: _Loaded) -> None:
        log, loaded.log = loaded.log, None
        if log is not None:
            self._deliver(log, loaded.loader, loaded.number)

    def _fetch(self, iterator: Iterator[Any]) -> Any:
        began = perf_counter() - sum(inner.seconds for inner in self._inner)
        try:
            batch = self._run(next, iterator)
        except Exception as error:
            with self._lock:
                failure = guarded(self.sink, self._interrupted, error)
            if failure is None:
                raise
            return failure
        self._failures, seconds = 0, perf_counter() - sum(inner.seconds for inner in self._inner) - began
        if not self._serial:
            self._stretches.clear()
            return batch
        with self._lock:
            # Time spent waiting for another thread is no work of the iterable's.
            log = guarded(self.sink, self._yielded, batch, 0.0 if self._is_threaded else seconds)
            entry, self._entry = self._entry, None
            return Envelope(batch, log, entry=entry)

    def _interrupted(self, error: Exception) -> Envelope | None:
        """Deliver what is held, as the iterable has ended or raised. Returns the envelope if one of its ops raised."""
        for loaded in list(self._waiting):
            self._deliver_loaded(loaded)
        if isinstance(error, StopIteration):
            self._latest = (self._origin.loader, self._inner[0].count) if self._serial else None
            for release in self._release:
                release()
        stretch = self._open_stretch
        if stretch is None or not stretch.recorder.failures or not self._waiting or isinstance(error, StopIteration):
            return None
        loaded = max(self._waiting, key=lambda one: _shared(one.signature, stretch.given))
        is_sure = not self._regroups and (len(self._waiting) == 1 or any(_shared(loaded.signature, stretch.given)))
        self._stretches.remove(stretch)
        self._latest = (loaded.loader, loaded.number) if is_sure else (None, self.received)
        if is_sure:
            self._waiting.remove(loaded)
        log = stretch.recorder.finish(follows=True, **(loaded.samples if is_sure else {}))
        return self._failed(error, log, is_tolerated=stretch.recorder.request.tolerant)

    def _yielded(self, batch: Any, seconds: float) -> BatchLog | None:
        """Work out what a batch is made of. Returns its first log, and leaves any others in `_follow_ups`."""
        self._lead = self._lead or len(self._waiting)
        request = self._follow_up()
        signature = Signature(batch) if request or self._transfers or self._loops() else None
        rows = self._rows.take(batch) if signature else None
        loaded = self._recognise(batch, signature, rows)
        if loaded is None:
            for one in self._waiting:
                self._deliver_loaded(one)
            stretches, self._stretches = self._stretches, []
            if request is None:
                return None
            about = self._regrouped(rows)
            if not self.sink.request(self.received) or not request.depth:
                return None
            first, *self._follow_ups = self._logs_of(batch, request, stretches, seconds, about)
            return first
        while loaded in self._waiting:
            self._passed.append(passed := self._waiting.popleft())
            if passed is not loaded:
                self._deliver_loaded(passed)
        self._rows.forget(key for keys in loaded.keys for key in keys)
        self._latest, stretches = (loaded.loader, loaded.number), self._take_stretches(loaded, signature)
        if request and loaded.samples:
            about = {**loaded.samples, "generators": loaded.states}
            self._follow_ups = self._logs_of(batch, request, stretches, seconds, about)
        self._entry, loaded.entry = loaded.entry, None
        if self._entry is not None:
            now = get_states(self._generators, _STATES) if loaded.states else {}
            self._entry.states |= {name: state for name, state in loaded.states.items() if now.get(name) != state}
            self._entry.finite = is_finite(batch)
        log, loaded.log = loaded.log, None
        return log

    def _recognise(self, batch: Any, signature: Signature | None, rows: list[LoadedSample] | None) -> _Loaded | None:
        """The loaded batch whose samples this one holds, all and in order. `None` if there is no such batch."""
        known = [*self._waiting, *reversed(self._passed)]
        if rows is not None:
            loaded = next((one for one in known if one.serial == rows[0].batch), None)
            whole = [(loaded.serial, at) for at in range(len(loaded.keys))] if loaded else []
            return loaded if [row[:2] for row in rows] == whole and not self._regroups else None
        if self._regroups:
            return None
        best = max(known, key=lambda one: _shared(one.signature, signature), default=None)
        if best is not None and any(_shared(best.signature, signature)):
            return best
        # An iterable that has got further ahead than it began has skipped or merged batches.
        if not self._waiting or (len(self._waiting) > (self._lead or 1) and not self._is_threaded and signature):
            return None
        oldest, lengths = self._waiting[0], lengths_in(batch) if signature else []
        is_alone = all(one.loader == oldest.loader for one in self._waiting)
        return oldest if is_alone and (not lengths or oldest.length in (None, *lengths)) else None

    def _take_stretches(self, loaded: _Loaded, signature: Signature | None) -> list[_Stretch]:
        """The ops of this batch. Later ones have worked on the batches that the iterable has fetched ahead."""
        its_own = [
            at
            for at, one in enumerate(self._stretches, 1)
            if one.serial <= loaded.serial or _shared(one.made, signature)[0] or _shared(one.given, loaded.signature)[0]
        ]
        cut = max(its_own, default=0)
        taken, self._stretches = self._stretches[:cut], self._stretches[cut:]
        return taken

    def _logs_of(
        self, batch: Any, request: RecordRequest, stretches: list[_Stretch], seconds: float, about: dict[str, Any]
    ) -> list[BatchLog]:
        """The logs of the iterable's ops, the last of which ends with what it yields."""
        recorders = [stretch.recorder for stretch in stretches] or [self._recorder(request)]
        in_ops = sum(entry.duration for one in recorders for entry in one.entries if not entry.depth)
        own = max(seconds - in_ops - sum(one.overhead for one in recorders), 0.0)
        last = recorders[-1]
        finite = self._add_output(last, batch)
        for recorder in recorders:
            recorder.failures.clear()  # the iterable caught them
            if recorder.fault:
                self.sink.fail(recorder.fault)
        if last.entries:
            last.entries[-1] = last.entries[-1]._replace(duration=own + in_ops, own=own)
        return [one.finish(follows=True, finite=finite if one is last else None, **about) for one in recorders]

    def _announce(self, origin: Origin, batch: Any, log: BatchLog | None, entry: JournalEntry | None) -> None:
        follow_ups, self._follow_ups = self._follow_ups, []
        for follow_up in follow_ups:
            follow_up.origin = origin
            self.sink.deliver(Delivery(origin, follow_up))
        super()._announce(origin, batch, log, entry)


def _shared(one: Signature | None, other: Signature | None) -> tuple[int, int]:
    return one.shared_with(other) if one and other else (0, 0)
