"""Record the stages and ops of one batch. Every record of every pipeline is made here."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple

from datafetch.ops.graph import OpGraph, OpNode
from datafetch.ops.libraries import params_of
from datafetch.ops.marking import current
from datafetch.recording.probes import Draws, was_written
from datafetch.recording.request import RecordRequest, reason_for
from datafetch.recording.snapshots import Snapshotter
from datafetch.records.buffer import EntryBuffer
from datafetch.records.entry import NO_SNAPSHOT, OpInfo, Snapshot
from datafetch.records.log import LIGHT, PROBE, STATS, BatchLog
from datafetch.records.stages import LOAD
from datafetch.values.describe import describe
from datafetch.values.native import clock, recall

if TYPE_CHECKING:
    from datafetch.ops.interception import ClassSwap, SlotSwap

_NOTHING: Any = object()


class Call(NamedTuple):
    """An op call, with the entries that it made."""

    label: str
    given: Snapshot
    output: Any
    entries: range
    level: int


class _Frame:
    """A stage or op that is running. The next call at its level uses it again."""

    def __init__(self) -> None:
        self._inner: _Frame | None = None
        self.begin(None, 0, _NOTHING, NO_SNAPSHOT)

    def begin(self, node: OpNode | None, depth: int, value: Any, given: Snapshot) -> _Frame:
        self.node = node
        self.depth = depth
        # `last` is what the next op inside is likely to get.
        self.value = self.last = value
        self.given = self.last_snapshot = given
        self.last_node: OpNode | None = None
        self.inside = self.decode = self.start = self.began = 0.0
        self.drawn: Any = None
        self.draws: dict[str, int] | None = None
        self.event: Any = None
        self.first_entry = self.level = 0
        return self

    def take_inner(self) -> _Frame:
        """A thread that finds it taken gets its own."""
        inner, self._inner = self._inner, None
        return _Frame() if inner is None else inner

    def give_back(self, inner: _Frame) -> None:
        inner.value = inner.last = inner.drawn = None
        self._inner = inner


class Recorder:
    def __init__(self, request: RecordRequest, graph: OpGraph) -> None:
        self.request, self.graph = request, graph
        self.snapshotter = Snapshotter(request)
        self._looking, self._measuring, self._probing = (
            request.depth >= LIGHT,
            request.depth >= STATS,
            request.depth >= PROBE,
        )
        self._only_outlines = self.snapshotter.only_outlines
        self.entries = EntryBuffer()
        self.failures: list[int] = []
        self.fault: str | None = None
        self.overhead = self._paused = 0.0
        self.owners: tuple[int, ...] = ()  # the datasets that the present sample passes through
        self.on_loaded: Callable[[Any], None] | None = None
        self.draws: Draws | None = None  # watches the generators, where a scan wants that
        self.mark: Callable[[], Any] | None = None  # records an event on the device
        self.events: list[tuple[int, Any, Any]] = []  # by entry, those before and after it
        self._end_event: Any = None
        self.source: str | None = None  # the present sample's name, where its dataset tells us
        self.calls: list[Call] | None = None  # collected only while a list
        self._seen: Snapshot | None = None  # stands for the value of such a call
        self._stage = self._ops_stage = ""
        self._next = 0  # the site that is likely to run next
        self._loading = False  # whether the first op will end this stage
        self.sample: int | None = None
        self._root = _Frame()
        self._frame: _Frame | None = None  # the innermost
        self._blamed: tuple[BaseException, int] | None = None

    def record(self, function: Callable[..., Any], *args: Any) -> Any:
        """Observers stand in for one batch only, so that between batches the user's objects are untouched."""
        applied: list[ClassSwap | SlotSwap] = []
        token = current.set(self)
        try:
            for swap in self.graph.swaps.values() if self._looking or LOAD in self.request.hooks else ():
                if swap.apply(with_draws=self._measuring):
                    applied.append(swap)
            return function(*args)
        finally:
            for swap in reversed(applied):
                swap.undo()
            current.reset(token)

    def run(self, stage: str, sample: int | None, function: Callable[..., Any], *args: Any) -> Any:
        """Run a stage and record its output."""
        return self.run_with(stage, sample, function, args, "")

    def run_with(self, stage: str, sample: int | None, function: Callable[..., Any], args: Any, then: str) -> Any:
        """With `then`, this stage ends and that one begins where the first op is entered."""
        if self.draws:
            self.guard(self.draws.since)
        frame = self._frame = self._start(self._open_stage(stage, sample, then))
        try:
            output = function(*args)
        except StopIteration:
            raise
        except Exception as error:
            self.guard(self._stage_failed, frame, error)
            raise
        finally:
            self._frame = None
        if not self.fault:
            self._paused = clock()
            try:
                self._stage_ended(frame, output)
            except Exception as error:
                self.fault = reason_for(error)
            self.overhead += clock() - self._paused
        self._root.give_back(frame)
        return output

    def repeat(self, stage: str, sample: int | None, value: Any, like: Snapshot | None = None) -> None:
        """Record a stage that did nothing to `value`, of which `like` is an earlier look."""
        self.guard(self._repeat, stage, sample, value, like)

    def observe(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op and record what it did. This runs so often that `guard` is written out."""
        outer = self._frame
        if outer is None or self.fault:
            return call(*args, **kwargs)
        paused = self._paused = clock()
        try:
            frame = self._enter(outer, op, args, kwargs)
        except Exception as error:
            frame, self.fault = None, reason_for(error)
        if frame is None:
            self.overhead += clock() - paused
            return call(*args, **kwargs)
        self._frame, frame.began = frame, paused - self.overhead
        frame.start = clock()
        self.overhead += frame.start - paused
        try:
            output = call(*args, **kwargs)
        except Exception as error:
            self.guard(self._blame, frame, error)
            raise
        finally:
            self._frame = outer
        paused = self._paused = clock()
        try:
            self._leave(outer, frame, output)
        except Exception as error:
            self.fault = reason_for(error)
        self.overhead += clock() - paused
        outer.give_back(frame)
        return output

    def part_of_loading(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        outer = self._frame
        if outer is None or not self._looking:
            return function(*args)
        frame = self._start(_Frame().begin(OpNode(function, OpInfo(name, LOAD, {})), 0, _NOTHING, NO_SNAPSHOT))
        output = function(*args)
        outer.inside += self.guard(self._add, frame, NO_SNAPSHOT) or 0.0
        return output

    def decoded(self, seconds: float) -> None:
        if self._frame:
            self._frame.decode += seconds

    def drew(self, op: object, drawn: Any) -> None:
        frame = self._frame
        if frame is not None and frame.node is not None and frame.node.op is op:
            frame.drawn = drawn

    def guard(self, step: Callable[..., Any], *args: Any) -> Any:
        """Do work of our own: its time is no op's, and its faults are not the run's."""
        if self.fault:
            return None
        self._paused = clock()
        try:
            return step(*args)
        except Exception as error:
            self.fault = reason_for(error)
            return None
        finally:
            self.overhead += clock() - self._paused

    def _open_stage(self, stage: str, sample: int | None, then: str) -> _Frame:
        self._stage, self._ops_stage, self.sample = stage, then or stage, sample
        self._loading, self._next = bool(then), 0
        return self._root.take_inner().begin(None, 0, _NOTHING, NO_SNAPSHOT)

    def _look(self, value: Any, stage: str, or_stage: str) -> Snapshot:
        known: Snapshot | None = self._seen or (recall(value) if self._only_outlines else None)
        return known or self.snapshotter.snapshot(value, stage, or_stage)

    def _start(self, frame: _Frame) -> _Frame:
        if self.mark:
            frame.event = self.guard(self.mark)
        frame.start = clock()
        frame.began = frame.start - self.overhead
        return frame

    def _add(
        self, frame: _Frame, snapshot: Snapshot, params: dict[str, Any] | None = None, error: str | None = None
    ) -> float:
        duration = self._paused - self.overhead - frame.began
        own = duration - frame.inside - frame.decode
        wrote = self._probing and was_written(frame.value, frame.given[0])
        more = (params, error, frame.draws, wrote) if params or error or frame.draws or wrote else None
        if frame.node is None:
            self.entries.add(self._stage, self._stage, None, frame.depth, frame.given, snapshot, more)
        else:
            self.entries.add(frame.node, self._stage, frame.node.info, frame.depth, frame.given, snapshot, more)
        self.entries.timed(self.sample, frame.start, max(duration, 0.0), max(own, 0.0), frame.decode)
        if self.mark and frame.event is not None and frame.last_node is None:
            self.events.append((len(self.entries) - 1, frame.event, self._end_event))
        return duration

    def _pause(self, frame: _Frame) -> None:
        """A frame's own code stops here. Whatever was drawn since the last call began or ended, it drew."""
        if self.mark:
            self._end_event = self.mark()
        if self.draws and (drawn := self.draws.since()):
            frame.draws = drawn | (frame.draws or {})

    def _stage_ended(self, frame: _Frame, output: Any) -> None:
        if self.mark or self.draws:
            self._pause(frame)
        if self.on_loaded is not None and self._stage == LOAD:
            self.on_loaded(output)
        self._add(frame, self._look(output, self._stage, self._ops_stage))
        if self._loading:
            self._repeat(self._ops_stage, self.sample, output, self.entries.last_snapshot())

    def _repeat(self, stage: str, sample: int | None, value: Any, like: Snapshot | None) -> None:
        if like is None or (like[1] is None and stage in self.request.hooks):
            like = self.snapshotter.snapshot(value, stage)
        self.entries.add(stage, stage, None, 0, NO_SNAPSHOT, like, None)
        self.entries.timed(sample, self._paused, 0.0, 0.0, 0.0)

    def _stage_failed(self, frame: _Frame, error: BaseException) -> None:
        self._blame(frame, error)
        assert self._blamed
        self.failures.append(self._blamed[1])

    def _enter(self, outer: _Frame, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Frame | None:
        node, nodes = self.graph.in_order[self._next] if self._next < len(self.graph.in_order) else None, None
        if node is None or node.op is not op or not node.is_only:
            nodes = self.graph.nodes.get(id(op))
            node = nodes[0] if nodes else None
        if node is None or not (args or kwargs):
            return None
        if args:
            value = args[0] if len(args) == 1 else args
        else:
            value = {key: item for key, item in kwargs.items() if key != "force_apply"}
        if type(value) is GeneratorType:
            # A stage of a stream, such as WebDataset's: the ops that it calls are what see samples.
            return None
        if self.mark or self.draws:
            self._pause(outer)
        around = outer.node
        if nodes and not node.is_only:
            node = self._resolve(nodes, outer, value)
        outer.last_node, self._next = node, node.rank
        if self._loading:
            given = self._loaded(outer, value)
        elif self.calls is not None:
            given = self.snapshotter.snapshot(value, LOAD)
        elif not self._looking:
            return None
        elif around is not None and around.trusted and (value is outer.last or _same(value, outer.last)):
            given = outer.last_snapshot
        else:
            given = self._look(value, "", "")
        depth = outer.depth + 1 if around is not None and around.recorded else outer.depth
        frame = outer.take_inner().begin(node, depth, value, given)
        if self.calls is not None:
            frame.first_entry, frame.level = len(self.entries), outer.level + 1
        if self.mark:
            frame.event = self.mark()
        return frame

    def _loaded(self, frame: _Frame, value: Any) -> Snapshot:
        if self.on_loaded is not None:
            self.on_loaded(None if self._seen else value)
        snapshot = self._look(value, LOAD, "")
        frame.began += self._add(frame, snapshot)
        frame.start, frame.draws, frame.decode, self._stage = self._paused, None, 0.0, self._ops_stage
        self._loading = False
        return snapshot

    def _resolve(self, nodes: list[OpNode], outer: _Frame, value: Any) -> OpNode:
        """Which of an object's places is running: the next one that its container has not yet passed."""
        key = (nodes[0], outer.node, self._ops_stage, self.owners)
        nodes = self.graph.fitting.get(key) or self.graph.fitting.setdefault(key, _fitting(nodes, *key[1:]))
        if len(nodes) == 1:
            return nodes[0]
        last = outer.last_node
        if last in nodes and outer.node and outer.node.maps_over_lists and value is not outer.last:
            return last
        return next((node for node in nodes if last is None or node.rank > last.rank), nodes[0])

    def _leave(self, outer: _Frame, frame: _Frame, output: Any) -> None:
        node = frame.node
        if node is None or type(output) is GeneratorType:
            return
        if self.mark or self.draws:
            self._pause(frame)
        if node.trusted and (output is frame.last or _same(output, frame.last)):
            snapshot = frame.last_snapshot
        else:
            is_wanted = node.recorded or (outer.node is not None and outer.node.trusted)
            snapshot = self._look(output, "", "") if is_wanted else NO_SNAPSHOT
        if not (node.recorded and self._looking):
            outer.inside += frame.inside
        elif not self._measuring:
            outer.inside += self._add(frame, snapshot)
        else:
            ran_inside = frame.last_node is not None if node.is_container else None
            params = params_of(node.op, node.family, frame.drawn, _same(output, frame.value), ran_inside)
            outer.inside += self._add(frame, snapshot, params)
        outer.last, outer.last_snapshot = output, snapshot
        if self.calls is not None:
            entries = range(frame.first_entry, len(self.entries))
            self.calls.append(Call(node.info.label, frame.given, output, entries, frame.level))

    def _blame(self, frame: _Frame, error: BaseException) -> None:
        """Only the innermost op gets the error, also where a container raises its own from it."""
        cause: BaseException | None = error
        for _ in range(16):
            if cause is None or self._blamed is None:
                break
            if cause is self._blamed[0]:
                return
            cause = cause.__cause__ or cause.__context__
        self._add(frame, NO_SNAPSHOT, error=reason_for(error))
        self._blamed = (error, len(self.entries) - 1)

    def look_closer(self, position: int, value: Any) -> None:
        """Give one entry statistics after all, once its batch has turned out to be faulty."""
        if self.request.depth < STATS:
            self.entries.set_summary(position, describe(value))

    def finish(self, **about: Any) -> BatchLog:
        self._blamed = None  # its traceback would keep the samples alive
        return BatchLog(
            self.entries.pack(),
            len(self.entries),
            depth=self.request.depth,
            values=self.snapshotter.values,
            out_of_room=self.snapshotter.out_of_room,
            failures=tuple(self.failures),
            **about,
        )


def _fitting(nodes: list[OpNode], outer: OpNode | None, stage: str, owners: tuple[int, ...]) -> list[OpNode]:
    for fits in (
        lambda node: node.section == stage,
        lambda node: node.owner in owners,
        lambda node: node.is_inside(outer),
        lambda node: node.parent is outer,
    ):
        nodes = list(filter(fits, nodes)) or nodes
    return nodes


def _same(one: Any, other: Any) -> bool:
    """The same object, or a new tuple of the same objects, as a call with several arguments makes."""
    if one is other:
        return True
    return type(one) is type(other) is tuple and len(one) == len(other) and all(map(operator.is_, one, other))
