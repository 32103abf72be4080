"""Record the stages and ops of one batch. Every record of every pipeline, at every level, is made here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from time import perf_counter
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch

from datafetch.interrupts import faults, is_from_outside
from datafetch.ops.datasets import part_of
from datafetch.ops.description import params_of
from datafetch.ops.graph import OpGraph, OpNode
from datafetch.ops.interception import installed, run_intercepted
from datafetch.ops.libraries import conventions_of
from datafetch.recording.blocks import Block, block_at
from datafetch.recording.opened_files import OpenedFiles
from datafetch.recording.probes import Draws, was_written
from datafetch.recording.request import RecordRequest
from datafetch.recording.snapshots import Snapshotter
from datafetch.recording.statements.recorder import StatementRecorder
from datafetch.records.alerts import reason_for
from datafetch.records.buffer import EntryBuffer
from datafetch.records.entry import NO_SNAPSHOT, Entry, Line, Snapshot
from datafetch.records.log import PROBE, STATS, BatchLog
from datafetch.records.stages import LOAD
from datafetch.statements.lines import causes_of, innermost_line
from datafetch.values.describe import describe
from datafetch.values.finite import is_finite

_NOTHING: Any = object()
_INTERRUPTED = "A signal handler raised while a sample was being recorded, so some of its records may be missing."
_is_torch_tracing = torch._C._is_tracing
# Entry's own constructor is written in Python, and every call of every op would pay for it.
_make_entry = functools.partial(tuple.__new__, Entry)


class OpCall(NamedTuple):
    """A finished call of an op, with the positions of the entries that it made."""

    label: str
    given: Snapshot
    output: Any
    entries: range
    level: int


class Frame:
    """A stage or an op that is running. Most attributes keep these defaults."""

    value: Any = _NOTHING  # its input
    given = NO_SNAPSHOT  # and that input's snapshot
    last_node: OpNode | None = None  # the latest op that it called
    last_output: Any = _NOTHING  # what that op returned, which the next one is likely to get
    last_snapshot = NO_SNAPSHOT
    start = 0.0  # when it began
    net_start = 0.0  # the same, on a clock that stands still during our own work
    inside = 0.0  # the seconds of the recorded ops that it called
    decode = 0.0
    drawn: Any = None
    draws: dict[str, int] | None = None
    start_event: Any = None
    first_entry = level = 0
    line: Line | None = None  # the statement that called it
    statement_level = 0  # how many calls the StatementRecorder had open

    def __init__(self, node: OpNode | None = None, depth: int = 0) -> None:
        self.node, self.depth = node, depth


class Recorder:
    """Runs the stages of one batch, and receives the calls of their ops.

    The time of our own work is left out of every record. An exception in it sets `fault` and ends the recording,
    but never reaches the user's code.
    """

    def __init__(self, request: RecordRequest, graph: OpGraph) -> None:
        self.request, self.graph = request, graph
        self.snapshotter, self.entries = Snapshotter(request), EntryBuffer()
        self.failures: list[int] = []  # the entries whose exceptions ended a stage
        self.notes = dict(graph.notes)
        self.fault: str | None = None
        self.overhead = 0.0  # the seconds of our own work
        self.sample: int | None = None  # the position in the batch of the sample that is being made
        self.datasets: tuple[int, ...] = ()  # the ids of the datasets that it passes through
        self.source: str | None = None  # its name, where its dataset tells us
        # Callers set these where they need them.
        self.on_loaded: Callable[[Any], None] | None = None  # gets each output of load_sample
        self.on_part: Callable[[Any, int], None] | None = None  # gets each part of a large ConcatDataset that is used
        self.draws: Draws | None = None  # tells which generators each step advanced
        self.record_event: Callable[[], Any] | None = None  # records an event on the batch's device
        self.events: list[tuple[int, Any, Any]] = []  # each entry with the device events before and after it
        self.calls: list[OpCall] | None = None  # collected only while this is a list
        self.files = OpenedFiles()
        self.statements: StatementRecorder | None = None
        if request.lines and request.depth:
            snapshotter = self.snapshotter.for_statements()
            self.statements = StatementRecorder(
                self, snapshotter, graph.stored_ids, measures=request.depth >= STATS, seconds=request.seconds
            )
        self._is_busy = False  # with our own work, which may call the user's code in turn
        self._blocks: list[tuple[int, Block, Frame, Frame | None]] = []  # each with its Python frame's id
        self._graphs = [graph]  # and those of the parts that the sample is in, innermost first
        self._parts: dict[int, OpGraph] = {}
        self._frame: Frame | None = None  # the innermost
        self.stage = ""
        self._next_stage = ""  # while this is set, the first op ends the stage and begins that one
        self.stopped = 0.0  # when the user's code last stopped for our own work
        self._end_event: Any = None
        self._blamed: tuple[BaseException, int] | None = None

    def record(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function that makes the batch, with the graph's ops intercepted."""
        needs_ops = self.request.depth or LOAD in self.request.hooks
        return run_intercepted(self, self.graph.swaps_to_apply() if needs_ops else (), self._run, function, args)

    def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self.statements:
            self.guard(self.statements.tracer.trace_graph, self.graph)
        return function(*args)

    def run_stage(
        self, stage: str, sample: int | None, function: Callable[..., Any], *args: Any, then: str = ""
    ) -> Any:
        """Call `function` and record its output as a stage's.

        A dataset both loads and transforms. With `then`, `stage` ends and that one begins where the first op is called.
        """
        if self.draws:
            self.guard(self.draws.since)
        self.stage, self._next_stage, self.sample = stage, then, sample
        frame = Frame()
        if self.statements:
            self.guard(self.statements.begin_stage)
        if self.record_event:
            frame.start_event = self.guard(self.record_event)
        self._start(frame)
        try:
            output = function(*args)
        except StopIteration:
            raise
        except Exception as error:
            self.guard(self._fail_stage, frame, error)
            raise
        finally:
            self._frame = None
            if self.statements:
                self.guard(self.statements.end_stage)
        self.guard(self._end_stage, frame, output)
        return output

    def repeat(self, stage: str, sample: int | None, value: Any, snapshot: Snapshot | None = None) -> None:
        """Record a stage that did nothing to `value`. An earlier `snapshot` of the value spares another."""
        self.guard(self._repeat, stage, sample, value, snapshot)

    def call_op(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `call(*args, **kwargs)`, and record it as a call of `op`."""
        outer = self._frame
        frame = None if outer is None else self.guard(self._enter_op, outer, op, args, kwargs)
        if self.statements and id(op) in self.statements.tracer.compiled_ops:
            call = self.statements.tracer.untraced(call)
        if frame is None:
            return call(*args, **kwargs)
        self._start(frame)
        try:
            output = call(*args, **kwargs)
        except Exception as error:
            if not is_from_outside(error):
                self.guard(self._blame, frame, error)
            raise
        finally:
            self._return_to(outer, frame)
        self.guard(self._leave_op, outer, frame, output)
        return output

    def enter_block(self, name: str, python_frame: FrameType) -> None:
        """Begin a `with op(name):` block, which is recorded as a call of an op."""
        if self._frame is not None and (frame := self.guard(self._enter_block, self._frame, name, python_frame)):
            self._start(frame)

    def leave_block(self, python_frame: FrameType, error: BaseException | None) -> None:
        # A block that holds a `yield` ends in another sample than it began in, and is not recorded.
        if not self._blocks or self._blocks[-1][0] != id(python_frame):
            return
        _, block, outer, frame = self._blocks.pop()
        if frame is not None and frame is self._frame:
            if isinstance(error, Exception):
                self.guard(self._blame, frame, error)
            self._return_to(outer, frame)
            if error is None:
                self.guard(lambda: self._leave_op(outer, frame, block.output(python_frame)))

    def named(self, name: str | None, path: str | None) -> None:
        """Take note that a sample with this name, from this archive, is being loaded."""
        if self._frame is not None:
            self.files.names.setdefault(self.sample, []).append(name)
            self.reading(path)

    def reading(self, path: Any) -> None:
        """Take note that the user's code is opening a file to read it."""
        self.guard(self.add_file, path)

    def _start(self, frame: Frame) -> None:
        self._frame, frame.start = frame, perf_counter()
        frame.net_start = frame.start - self.overhead

    def _return_to(self, outer: Frame | None, frame: Frame) -> None:
        self._frame = outer
        if self.statements:
            self.guard(self.statements.leave_op, frame.statement_level)

    def call_in_part(self, concat: Any, index: Any, load: Callable[[Any], Any]) -> Any:
        """Return `load(index)`, with the ops of that sample's part of a large `ConcatDataset` intercepted."""
        outer = self._graphs
        self.guard(self._enter_part, concat, index)
        try:
            return load(index)
        finally:
            self._graphs = outer

    def decoded(self, seconds: float) -> None:
        """Take note that the running step spent so long on decoding an image that was opened lazily."""
        if self._frame:
            self._frame.decode += seconds

    def drew(self, op: object, drawn: Any) -> None:
        """Take note of the random parameters that the running op drew."""
        if self._frame is not None and self.is_running(op):
            self._frame.drawn = drawn

    def is_running(self, op: object) -> bool:
        """Whether this is the innermost op that is running."""
        return self._frame is not None and self._frame.node is not None and self._frame.node.op is op

    def guard(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do work of our own, whose time is no op's and whose exceptions are not the run's."""
        # While torch traces a function, all that we did with a tensor would become part of its graph.
        if self.fault or self._is_busy or _is_torch_tracing():
            return None
        stopped = self.stopped = perf_counter()
        try:
            self._is_busy = True
            return work(*args)
        except faults() as error:
            self.fault = reason_for(error)
            return None
        except Exception:
            # A signal handler of the program has raised. The program may catch that, and go on with the sample.
            self.notes[_INTERRUPTED] = None
            if self.statements:
                self.statements.drop_stage()
            raise
        finally:
            self._is_busy = False
            self.overhead += perf_counter() - stopped

    @property
    def last_snapshot(self) -> Snapshot | None:
        return self.entries[-1].snapshot if self.entries else None

    def add_statistics(self, position: int, value: Any) -> None:
        """Give one entry statistics after all, once its batch has turned out not to be finite."""
        if self.request.depth < STATS:
            self.entries[position] = self.entries[position]._replace(summary=describe(value))

    def check_finite(self, value: Any) -> bool | None:
        """Whether the value of the latest entry is finite. If it is not, that entry gets statistics."""
        finite = is_finite(value) if self.request.depth else None
        if finite is False and self.entries:
            self.add_statistics(len(self.entries) - 1, value)
        return finite

    def finish(self, **about: Any) -> BatchLog:
        """The log of the batch. `about` are its further attributes."""
        self._blamed = None  # its traceback would keep the samples alive
        # The two refer to each other, which would keep the batch's copies until the garbage collector runs.
        statements, self.statements = self.statements, None
        # Only now, since a value may have been copied before a later one showed it to be a credential.
        copies = self.snapshotter.values
        values = {slot: copy.without_secrets() for slot, copy in copies.items()}
        hidden = {slot: copy for slot, copy in copies.items() if copy is not values[slot]}
        return BatchLog(
            self.entries.pack(),
            len(self.entries),
            depth=self.request.depth,
            values=values,
            for_hooks=hidden if hidden and self.request.hooks else None,
            out_of_room=self.snapshotter.out_of_room,
            failures=tuple(self.failures),
            notes=tuple(self.notes),
            packed_statements=statements.entries.pack() if statements and statements.entries else b"",
            untraced=tuple(statements.tracer.notes) if statements else (),
            **about,
        )

    # The methods below run under `guard`.

    def add_file(self, path: Any) -> None:
        if self._frame is not None:
            self.files.add(self.sample, path)
        if self.statements:
            for name in self.files.check():
                self.statements.read_file(name)

    def _enter_block(self, outer: Frame, name: str, python_frame: FrameType) -> Frame | None:
        block = block_at(name, python_frame)
        frame = self._enter_op(outer, block.op, (block.input(python_frame),), {})
        self._blocks.append((id(python_frame), block, outer, frame))
        if frame is not None:
            frame.value = frame.last_output = _NOTHING  # the block may rebind its input, which must then be freed
        return frame

    def _end_stage(self, frame: Frame, output: Any) -> None:
        self._stop(frame)
        if self.on_loaded is not None and self.stage == LOAD:
            self.on_loaded(output)
        snapshot = self.snapshotter.take(output, self.stage, self._next_stage)
        self._add(frame, snapshot)
        if self._next_stage:
            self._repeat(self._next_stage, self.sample, output, snapshot)

    def _end_loading(self, frame: Frame, value: Any) -> Snapshot:
        """Record the first op's input as the loaded sample, and let the frame go on as the next stage."""
        snapshot = self.snapshotter.take(value, LOAD)
        frame.net_start += self._add(frame, snapshot)
        frame.start, frame.draws, frame.decode, frame.inside = self.stopped, None, 0.0, 0.0
        self.stage, self._next_stage = self._next_stage, ""
        if self.on_loaded is not None:
            self.on_loaded(value)
        return snapshot

    def _repeat(self, stage: str, sample: int | None, value: Any, snapshot: Snapshot | None) -> None:
        if snapshot is None or (snapshot.slot is None and stage in self.request.hooks):
            snapshot = self.snapshotter.take(value, stage)
        summary, slot, note = snapshot
        entry = Entry(stage, None, sample, start=self.stopped, summary=summary, slot=slot, note=note)
        self.entries.append(entry._replace(stop=self.stopped) if self.statements else entry)

    def _fail_stage(self, frame: Frame, error: BaseException) -> None:
        if not is_from_outside(error):
            self.failures.append(self._blame(frame, error))

    def _enter_part(self, concat: Any, index: Any) -> None:
        owner = next((graph for graph in self._graphs if id(concat) in graph.part_finders), None)
        if owner is None or not hasattr(index, "__index__") or not len(concat):
            return
        number, _ = part_of(concat, operator.index(index))
        part = concat.datasets[number]
        if id(part) not in self._parts:
            graph = self._parts[id(part)] = owner.graph_of_part(concat, part)
            installed.add(graph.swaps_to_apply())
            self.notes |= graph.notes
            if self.statements:
                self.statements.tracer.trace_graph(graph)
            if self.on_part is not None:
                self.on_part(concat, number)
        self._graphs = [self._parts[id(part)], *self._graphs]

    def _op_called(self, outer: Frame, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The node of the op that is being called, if it is known, and its input."""
        if args:
            value = args[0] if len(args) == 1 else args
        else:
            options = conventions_of(type(op)).call_options
            value = {name: item for name, item in kwargs.items() if name not in options}
        node = self._node_of(op, outer, value) if args or kwargs else None
        # A generator is the input of a stream's stage, such as WebDataset's. The ops that it calls see the samples.
        return (None if type(value) is GeneratorType and not (node and node.is_loading) else node), value

    def _enter_op(self, outer: Frame, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame | None:
        """The frame of a call, or `None` if it is not to be recorded."""
        node, value = self._op_called(outer, op, args, kwargs)
        if node is None or node.is_loading:
            return Frame(node) if node and self.request.depth else None
        self._stop(outer)
        outer.last_node, container = node, outer.node
        if self._next_stage:
            given = self._end_loading(outer, value)
        elif self.calls is not None:
            given = self.snapshotter.take(value, LOAD)
        elif not self.request.depth:
            return None
        elif container is not None and container.passes_values_directly and _same(value, outer.last_output):
            given = outer.last_snapshot
        else:
            given = self.snapshotter.take(value)
        frame = Frame(node, outer.depth + 1 if container is not None and container.has_record else outer.depth)
        frame.value = frame.last_output = value
        frame.given = frame.last_snapshot = given
        if self.statements:
            frame.line = self.statements.line
            frame.statement_level = self.statements.enter_op(
                node.info if node.has_record else None, value, given.summary
            )
        if self.calls is not None:
            frame.first_entry, frame.level = len(self.entries), outer.level + 1
        if self.record_event:
            frame.start_event = self.record_event()
        return frame

    def _node_of(self, op: Any, outer: Frame, value: Any) -> OpNode | None:
        """Which of an op's places is running: the next one that its container has not yet passed."""
        for graph in self._graphs:
            if nodes := graph.nodes_of(op):
                break
        else:
            nodes = graph.add_marked(op)
        if len(nodes) == 1:
            return nodes[0]
        if nodes:
            nodes = graph.candidates(nodes, outer.node, self._next_stage or self.stage, self.datasets)
        if len(nodes) <= 1:
            return nodes[0] if nodes else None
        last = outer.last_node
        if last in nodes and outer.node and outer.node.maps_over_lists and value is not outer.last_output:
            return last
        return next((node for node in nodes if last is None or node.position > last.position), nodes[0])

    def _leave_op(self, outer: Frame, frame: Frame, output: Any) -> None:
        node, container = frame.node, outer.node
        if node is None:
            return
        if type(output) is GeneratorType:
            if node.has_record and not node.is_loading:
                self.notes[f"{node.info.label} returns a generator, and so has no record."] = None
            return
        if node.is_loading:
            outer.inside += self._add(frame, NO_SNAPSHOT)
            return
        self._stop(frame)
        if node.passes_values_directly and _same(output, frame.last_output):
            snapshot = frame.last_snapshot
        elif node.has_record or (container is not None and container.passes_values_directly):
            snapshot = self.snapshotter.take(output)
        else:
            snapshot = NO_SNAPSHOT
        if node.has_record and self.request.depth:
            params = None
            if self.request.depth >= STATS:
                ran_inner_op = frame.last_node is not None if node.is_container else None
                params = params_of(node.op, node.conventions, frame.drawn, _same(output, frame.value), ran_inner_op)
            outer.inside += self._add(frame, snapshot, params)
        else:
            outer.inside += frame.inside
        if container is not None and (container.passes_values_directly or container.maps_over_lists):
            outer.last_output, outer.last_snapshot = output, snapshot
        if self.calls is not None:
            entries = range(frame.first_entry, len(self.entries))
            self.calls.append(OpCall(node.info.label, frame.given, output, entries, frame.level))

    def _stop(self, frame: Frame) -> None:
        """The frame's own code stops here, so whatever was drawn since the last call began or ended, it drew."""
        if self.record_event:
            self._end_event = self.record_event()
        if self.draws and (drawn := self.draws.since()):
            frame.draws = drawn | (frame.draws or {})

    def _add(
        self, frame: Frame, snapshot: Snapshot, params: dict[str, Any] | None = None, error: str | None = None
    ) -> float:
        """Add the entry of a frame that has ended, and return its duration."""
        duration = max(self.stopped - self.overhead - frame.net_start, 0.0)
        own, given = max(duration - frame.inside - frame.decode, 0.0), frame.given
        wrote = self.request.depth >= PROBE and frame.value is not _NOTHING and was_written(frame.value, given.summary)
        call = self.stage, frame.node.info if frame.node else None, self.sample, frame.depth, frame.start, duration, own
        values = given.summary, snapshot.summary, given.slot, snapshot.slot, params, error, snapshot.note
        rest = frame.draws, frame.decode, wrote, frame.line, self.stopped if self.statements else 0.0, None
        self.entries.append(_make_entry(call + values + rest))
        if frame.start_event is not None and frame.last_node is None:
            self.events.append((len(self.entries) - 1, frame.start_event, self._end_event))
        return duration

    def _blame(self, frame: Frame, error: BaseException) -> int:
        """The entry of an exception. Only the innermost op gets one, also where a container raises its own from it."""
        if self._blamed and any(cause is self._blamed[0] for cause in causes_of(error, with_contexts=True)):
            return self._blamed[1]
        if self.statements:
            frame.line = innermost_line(error) or frame.line
        self._add(frame, NO_SNAPSHOT, error=reason_for(error))
        self._blamed = error, len(self.entries) - 1
        return self._blamed[1]


def _same(one: Any, other: Any) -> bool:
    """Whether these are the same object, or tuples of the same objects, as a call with several arguments makes."""
    if one is other:
        return True
    return type(one) is type(other) is tuple and len(one) == len(other) and all(map(operator.is_, one, other))
