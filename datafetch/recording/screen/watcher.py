"""Stand in for the recorders while a batch is only screened. They note exceptions and files, and summarise nothing."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from datafetch.interrupts import is_from_outside
from datafetch.ops.graph import OpGraph
from datafetch.recording.blocks import block_at
from datafetch.recording.recorder import Frame, Recorder
from datafetch.recording.request import RecordRequest
from datafetch.records.alerts import reason_for
from datafetch.records.buffer import EntryBuffer
from datafetch.records.entry import Entry, Line, Snapshot, Statement
from datafetch.records.stages import LOAD
from datafetch.statements.probes import CALLS, LoopProbe, StatementProbe
from datafetch.statements.tracer import Tracer

# For each sample, so many rounds of a loop are followed: more if it catches exceptions. The rest run at full speed.
_ROUNDS, _ROUNDS_WITH_TRY = 1, 256
# After so many calls in one sample, as in a long comprehension, further ones are not looked into.
_MOST_CALLS = 64
_MOST_CAUGHT = 4  # in one sample


class Watcher(Recorder):
    """Runs the stages of a batch. Of the ops, it looks only at the first one's input, which is the sample as loaded."""

    def __init__(self, request: RecordRequest, graph: OpGraph) -> None:
        super().__init__(request._replace(lines=False), graph)
        self.statements: Any = StatementWatcher(self) if request.lines else None
        self.inputs: dict[int, list[Any]] | None = None  # what each op got, collected only while this is a dict
        self._stage_frame = Frame()

    def run_stage(
        self, stage: str, sample: int | None, function: Callable[..., Any], *args: Any, then: str = ""
    ) -> Any:
        self.stage, self._next_stage, self.sample, self._frame = stage, then, sample, self._stage_frame
        if self.statements and self.statements.has_reports:
            self.statements.begin_stage()
        try:
            output = function(*args)
        except StopIteration:
            raise
        except Exception as error:
            self.guard(self._fail_stage, Frame(), error)
            raise
        finally:
            self._frame = None
        if self.stage == LOAD and self.on_loaded is not None:
            self.guard(self.on_loaded, output)
        return output

    def repeat(self, stage: str, sample: int | None, value: Any, snapshot: Snapshot | None = None) -> None:
        """A stage that did nothing leaves no entry."""

    def call_op(self, op: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._next_stage or self.inputs is not None:
            self.guard(self._meet, op, args, kwargs)
        if self.statements and id(op) in self.statements.tracer.compiled_ops:
            call = self.statements.tracer.untraced(call)
        return call(*args, **kwargs)

    def enter_block(self, name: str, python_frame: FrameType) -> None:
        if self._next_stage and (block := self.guard(block_at, name, python_frame)):
            self.guard(lambda: self._meet(block.op, (block.input(python_frame),), {}))

    def _meet(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        node, value = self._op_called(self._frame, op, args, kwargs) if self._frame else (None, None)
        if node is None or node.is_loading:
            return
        if self.inputs is not None:
            self.inputs.setdefault(id(op), []).append(value)
        elif self.on_loaded is not None:
            self.stage, self._next_stage = self._next_stage, ""
            self.on_loaded(value)


class StatementWatcher:
    """Gets the reports of rewritten code, and keeps which lines ran and which exceptions were caught."""

    def __init__(self, watcher: Watcher) -> None:
        self.tracer, self.entries, self._watcher = Tracer(), EntryBuffer(), watcher
        self.lines: set[Line] = set()
        self._known: dict[int, tuple[Any, bool]] = {}  # by id: each function that was called, and if it is compiled
        self.begin_stage()

    def begin_stage(self) -> None:
        self.skipped: set[object] = set()
        self._rounds: dict[LoopProbe, int] = {}
        self._running: dict[int, Line] = {}  # by frame
        self._calls = self._caught = 0
        self.has_reports = False

    def begin_statement(self, frame: FrameType, probe: StatementProbe) -> None:
        self.has_reports, self._running[id(frame)] = True, probe.line
        self.lines.add(probe.line)

    def begin_round(self, frame: FrameType, loop: LoopProbe) -> bool:
        self.has_reports = True
        self._rounds[loop] = self._rounds.get(loop, 0) + 1
        if self._rounds[loop] > (_ROUNDS_WITH_TRY if loop.catches else _ROUNDS):
            self.skipped.add(loop)
        return loop not in self.skipped

    def catch(self, frame: FrameType, error: BaseException) -> None:
        watcher, line = self._watcher, self._running.get(id(frame))
        self._caught += 1
        if line and watcher.sample is not None and self._caught <= _MOST_CAUGHT and not is_from_outside(error):
            entry = Entry(watcher.stage, None, watcher.sample, error=reason_for(error), line=line)
            self.entries.append(entry._replace(statement=Statement()))

    def calling(self, frame: FrameType, function: Any) -> Callable[..., Any] | None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.skipped.add(CALLS)
        # A bound method is a new object each time, and would keep its sample alive.
        own = function.__func__ if type(function) is MethodType else function
        if id(own) not in self._known:
            self._known[id(own)] = own, self.tracer.trace(function)
        return self.tracer.untraced(function) if self._known[id(own)][1] else None

    handing_over = calling

    def reading(self, frame: FrameType, path: Any) -> None:
        self._watcher.files.add(self._watcher.sample, path)

    def read_file(self, *report: Any) -> None:
        """Which statement read a file is for records."""

    drop_stage = read_file
