"""Record the statements of the user's functions, as `Recorder` records the ops."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple, Protocol

from datafetch.frames import local_values
from datafetch.interrupts import is_from_outside
from datafetch.recording.probes import Draws
from datafetch.recording.snapshots import Snapshotter
from datafetch.recording.statements.runs import Runs
from datafetch.recording.statements.values import VariableValues, joined
from datafetch.records.alerts import reason_for
from datafetch.records.buffer import EntryBuffer
from datafetch.records.entry import NO_SNAPSHOT, Entry, Line, OpInfo, Snapshot, Statement
from datafetch.statements.probes import CALLS, LoopProbe, StatementProbe
from datafetch.statements.tracer import Tracer
from datafetch.statements.variables import Variable
from datafetch.values.arrays import is_array
from datafetch.values.secrets import remember_environment
from datafetch.values.summary import Summary

_MOST_FILES = 8
# So many statements and calls of a sample are traced, at some microseconds each. If a sample has more, the others of
# its batch are likely to, and get fewer.
_MOST_REPORTS, _MOST_REPORTS_AFTERWARDS = 1 << 14, 1 << 10
_TOO_MANY = (
    "Some samples run too many statements to trace them all. From there on, the rest of each loop is one record, "
    "counts of runs are lower bounds, and further calls are not followed."
)
_TOO_LONG = "Tracing the lines of a batch took too long, so its later samples have none."
_MOST_ITEMS_SEARCHED = 16


class Position(Protocol):
    """Where the batch's `Recorder` stands."""

    stage: str
    sample: int | None
    stopped: float
    overhead: float

    def add_file(self, path: Any) -> None: ...


class _Known(NamedTuple):
    """What is known of a variable. It does not hold the value, which must live no longer than it would have."""

    summary: Summary | None
    address: int
    files: tuple[str, ...] = ()  # those that it came from
    writer: StatementProbe | None = None


class _Call:
    """One call of a traced function. With no `frame`, it stands for an op, whose time is no statement's."""

    def __init__(self, frame: int | None, op: OpInfo | None, depth: int, now: float, start: float) -> None:
        self.frame, self.op, self.depth = frame, op, depth
        self.caller: StatementProbe | None = None  # a helper's runs are folded apart for each statement that calls it
        self.variables: dict[str, _Known] = {}
        self.unmeasured: dict[StatementProbe, None] = {}  # folded statements whose last value is still to be taken
        self.restart(None, now, start)

    def restart(self, probe: StatementProbe | None, now: float, start: float) -> None:
        self.probe, self.net_start, self.start = probe, now, start  # the statement that is running, and since when
        self.own = 0.0
        self.files: list[str] = []


class StatementRecorder:
    """Gets the reports of one batch's rewritten code. All of its methods run under the `Recorder`'s guard."""

    def __init__(
        self, position: Position, snapshotter: Snapshotter, stored: Collection[int], *, measures: bool, seconds: float
    ) -> None:
        self.tracer, self.entries = Tracer(), EntryBuffer()
        self.draws: Draws | None = None
        self._position, self._measures = position, measures
        self._values = VariableValues(snapshotter, stored, measures=measures)
        self._thread = get_ident()
        self._calls: list[_Call] = []  # empty outside a stage
        self._runs: dict[tuple[StatementProbe | None, StatementProbe], Runs] = defaultdict(Runs)
        self._checkpoint = 0.0
        self.skipped: set[object] = (
            set()
        )  # the loops, and perhaps `CALLS`, whose probes are silent until the stage ends
        self._seconds, self._allowance, self._reports = seconds, _MOST_REPORTS, 0
        remember_environment()

    @property
    def line(self) -> Line | None:
        """The innermost statement that is running."""
        return next((call.probe.line for call in reversed(self._calls) if call.probe), None)

    # From the Recorder.

    def begin_stage(self) -> None:
        if self.draws:
            self.draws.since()
        self.drop_stage()
        if self._position.overhead < self._seconds:
            self._calls, self.skipped, self._reports = [_Call(None, None, -1, 0.0, 0.0)], set(), 0
            self.tracer.resume()
        else:
            self._stop_tracing(_TOO_LONG)

    def drop_stage(self) -> None:
        """Forget the statements of the running stage, and record no more of them."""
        self._calls, self._runs = [], defaultdict(Runs)

    def end_stage(self) -> None:
        self._unwind(1)
        found = []
        for (_, probe), runs in self._runs.items():
            if runs.count == len(runs.entries):
                found += runs.entries
                continue
            if runs.held is not None:
                self._replace_last(probe, runs, runs.held)
            found.append(folded := runs.folded(is_whole=not self.skipped))
            for entry in runs.entries:
                if entry.slot != folded.slot:
                    self._values.release(entry.snapshot)
        self.entries += sorted(found, key=lambda entry: entry.stop)
        self.drop_stage()

    def enter_op(self, op: OpInfo | None, value: Any, given: Summary | None) -> int:
        """An op was called. `op` is `None` for one with no record. Returns what to give to `leave_op`."""
        if not self._is_recording():
            return 0
        outer = self._calls[-1]
        self._calls.append(call := _Call(None, op or outer.op, outer.depth + bool(op), self._advance(), 0.0))
        call.variables[""] = _Known(given, id(value), self._known_as(value, [outer]).files)
        return len(self._calls) - 1

    def leave_op(self, level: int) -> None:
        if level and self._is_recording():
            self._unwind(level)

    def read_file(self, name: str) -> None:
        for call in self._calls:
            if name not in call.files and len(call.files) < _MOST_FILES:
                call.files.append(name)

    # From the probes.

    def enter_function(self, frame: FrameType, names: tuple[str, ...], values: tuple[Any, ...]) -> None:
        if self._is_recording():
            callers, call = self._calls[-2:], self._call_of(frame)
            for name, value in zip(names, values, strict=True):
                known = self._known_as(value, callers)
                call.variables[name] = known._replace(
                    summary=known.summary or self._values.summary(name, value), writer=None
                )

    def exit_function(self, frame: FrameType) -> None:
        level = self._level_of(frame) if self._is_recording() else None
        if level is not None:
            self._end_skipped_loop(self._calls[level], frame)
            self._measure_folded(self._calls[level], frame, None)
            self._unwind(level)

    def catch(self, frame: FrameType, error: BaseException) -> None:
        """The function has caught an exception, which ends the statement that was running."""
        if self._is_recording():
            self._close(self._call_of(frame), None if is_from_outside(error) else error)

    def calling(self, frame: FrameType, function: Any) -> Callable[..., Any] | None:
        return self.tracer.untraced(function) if self._may_go_on() and self.tracer.trace(function) else None

    def handing_over(self, frame: FrameType, function: Any) -> None:
        if self._may_go_on():
            self.tracer.trace(function)

    def reading(self, frame: FrameType, path: Any) -> None:
        self._position.add_file(path)

    def begin_statement(self, frame: FrameType, probe: StatementProbe) -> None:
        if self._is_recording():
            call = self._call_of(frame)
            self._end_skipped_loop(call, frame)
            self._close(call)
            if not self._may_go_on() and probe.loop is not None:
                probe = probe.loop
            if isinstance(probe, LoopProbe):
                self.skipped.add(probe)
            if call.unmeasured:
                self._measure_folded(call, frame, probe.loop)
            call.restart(probe, self._advance(), self._position.stopped)

    def begin_round(self, frame: FrameType, loop: LoopProbe) -> bool:
        """Whether to trace a round of this loop, or of one inside it. After a no, the loop runs on unseen."""
        if not self._calls or (self._is_recording() and self.skipped):
            self.begin_statement(frame, loop)
            self.skipped.add(loop)
        return self._is_recording() and not self.skipped

    def end_statement(self, frame: FrameType, probe: StatementProbe, result: Any, held: tuple[Any, ...]) -> None:
        if not self._is_recording():
            return
        call, values = self._call_of(frame), dict(zip(probe.names, held, strict=True))
        if call.probe is not probe:
            self._close(call)  # this is a later round of a `for`, or a generator has been resumed
        runs = self._runs[call.caller, probe]
        if runs.is_folded:
            self._fold(call, probe, runs, result, values)
        else:
            runs.add(self._entry(call, probe, result, values))
        call.restart(None, self._advance(), self._position.stopped)

    def _may_go_on(self) -> bool:
        """Count a statement or a call, and say whether the stage is still within the bounds on tracing."""
        self._reports += 1
        if not self.skipped and self._position.overhead >= self._seconds:
            self._stop_tracing(_TOO_LONG)
        elif not self.skipped and self._reports > self._allowance:
            self._allowance = _MOST_REPORTS_AFTERWARDS
            self._stop_tracing(_TOO_MANY)
        return not self.skipped

    def _stop_tracing(self, note: str) -> None:
        """Functions that are running still report the statements outside their loops, of which there are few."""
        self.skipped.add(CALLS)
        self.tracer.notes[note] = None
        self.tracer.pause()

    def _end_skipped_loop(self, call: _Call, frame: FrameType) -> None:
        """Record the rounds of a loop that were not traced, with the values that they have left."""
        if isinstance(loop := call.probe, LoopProbe):
            self._advance()
            entry = self._entry(call, loop, None, local_values(frame, loop.effects.names))
            note = f"This stands for all rounds of the loop that were not traced. {entry.note or ''}".strip()
            self._runs[call.caller, loop].add(entry._replace(note=note))
            call.restart(None, self._checkpoint, self._position.stopped)

    def _is_recording(self) -> bool:
        return bool(self._calls) and get_ident() == self._thread

    def _advance(self) -> float:
        """Give the time since the last report to the innermost call. Returns the clock without our own work."""
        now = self._position.stopped - self._position.overhead
        self._calls[-1].own += now - self._checkpoint
        self._checkpoint = now
        return now

    def _level_of(self, frame: FrameType) -> int | None:
        for level in range(len(self._calls) - 1, 0, -1):
            if self._calls[level].frame in (id(frame), None):
                return level if self._calls[level].frame else None
        return None

    def _call_of(self, frame: FrameType) -> _Call:
        """The call that is running in a frame. A generator that is resumed, or a new call, gets a new one."""
        now, outer = self._advance(), self._calls[-1]
        if outer.frame != id(frame):
            if (level := self._level_of(frame)) is not None:
                self._unwind(level + 1)
            else:
                self._calls.append(_Call(id(frame), outer.op, outer.depth + 1, now, self._position.stopped))
                self._calls[-1].caller = outer.probe
        return self._calls[-1]

    def _unwind(self, level: int) -> None:
        """End the calls from this level on."""
        while len(self._calls) > level:
            self._advance()
            self._close(self._calls[-1])
            self._calls.pop()

    def _close(self, call: _Call, caught: BaseException | None = None) -> None:
        """Record the time of a statement that never reported its end, as when it raised."""
        if (probe := call.probe) is not None:
            runs = self._runs[call.caller, probe]
            entry = self._timed(call, probe, NO_SNAPSHOT, Statement())
            if caught is not None:
                entry = _with_error(entry, call, probe, caught)
            if runs.is_folded:
                runs.count_run(entry.duration, entry.own, entry.stop)
            else:
                runs.add(entry)
            call.restart(None, self._checkpoint, self._position.stopped)

    def _known_as(self, value: Any, calls: list[_Call]) -> _Known:
        """What a caller knows of the very same object."""
        known = (one for call in reversed(calls) for one in call.variables.values() if one.address == id(value))
        return next(known, _Known(None, id(value)))

    def _entry(self, call: _Call, probe: StatementProbe, result: Any, values: dict[str, Any]) -> Entry:
        effects, variables = probe.effects, call.variables
        inputs = {name: variables[name] for name in effects.reads if name in variables}
        files = tuple(call.files or dict.fromkeys(file for known in inputs.values() for file in known.files))
        made, in_place = _read(effects.binds, values), _read(effects.writes, values)
        in_place |= {
            name: one for name, one in _read(effects.may_change, values).items() if self._changed(call, name, one)
        }
        changed, kind = made | in_place, ""
        if (
            not changed
            and probe.result
            and (_holds_data(result) if probe.result == "discarded" else result is not None)
        ):
            changed, kind = {"": result}, probe.result
        snapshot, summaries = self._values.snapshot(changed, probe.known_as) if changed else (NO_SNAPSHOT, {})
        # `image -= mean` and `image = image.sub_(mean)` bind the very array that they have changed.
        wrote = bool(in_place) or any(
            known.address == id(value) and is_array(value) and known.summary != summaries[name]
            for name, value in changed.items()
            for known in inputs.values()
        )
        for name, summary in summaries.items():
            variables[name] = _Known(summary, id(changed[name]), files[:_MOST_FILES], probe)
        given = {name: known.summary for name, known in inputs.items() if known.summary} if changed else {}
        statement = Statement(tuple(filter(None, changed)), kind, files=files[:_MOST_FILES])
        return self._timed(call, probe, snapshot, statement)._replace(
            given=joined(given) if given else None,
            wrote=wrote,
            draws=(self.draws.since() or None) if self.draws and effects.has_call else None,
        )

    def _changed(self, call: _Call, name: str, value: Any) -> bool:
        known = call.variables.get(name)
        if known is None or known.summary is None:
            return is_array(value)
        # Without statistics there is nothing to compare, and an array is handed to such a call to be changed.
        return (is_array(value) and not self._measures) or self._values.summary(name, value) != known.summary

    def _timed(self, call: _Call, probe: StatementProbe, snapshot: Snapshot, statement: Statement) -> Entry:
        position = self._position
        return Entry(
            position.stage,
            call.op,
            position.sample,
            call.depth,
            call.start,
            max(self._checkpoint - call.net_start, 0.0),
            max(call.own, 0.0),
            summary=snapshot.summary,
            slot=snapshot.slot,
            note=snapshot.note,
            line=probe.line,
            stop=position.stopped,
            statement=statement,
        )

    def _fold(self, call: _Call, probe: StatementProbe, runs: Runs, result: Any, values: dict[str, Any]) -> None:
        """Count one more run of a statement in a long loop, at a cost that does not grow with its value."""
        runs.count_run(self._checkpoint - call.net_start, call.own, self._position.stopped)
        changed = _variables_of(probe, runs, values, result)
        for name, value in changed.items():
            known = call.variables.get(name) or _Known(None, 0)
            call.variables[name] = _Known(known.summary, id(value), known.files, probe)
        if not changed or runs.hold(changed):
            return
        if probe.loop is not None and "" not in changed:
            call.unmeasured[probe] = None
        elif runs.may_take_snapshot():
            self._replace_last(probe, runs, changed, call)

    def _measure_folded(self, call: _Call, frame: FrameType, loop: LoopProbe | None) -> None:
        """Take the last values of the folded statements whose loop has ended, where no later one has replaced them."""
        for probe in [probe for probe in call.unmeasured if probe.loop is not loop]:
            del call.unmeasured[probe]
            runs = self._runs[call.caller, probe]
            changed = _variables_of(probe, runs, local_values(frame, probe.effects.names), None)
            if changed and all(call.variables[name].writer is probe for name in changed) and runs.may_take_snapshot():
                self._replace_last(probe, runs, changed, call)

    def _replace_last(
        self, probe: StatementProbe, runs: Runs, values: dict[str, Any], call: _Call | None = None
    ) -> None:
        if runs.last is not None:
            self._values.release(runs.last)
        runs.last, summaries = self._values.snapshot(values, probe.known_as)
        if call is not None:
            runs.held, runs.last_run = None, runs.count
            call.variables |= {name: call.variables[name]._replace(summary=one) for name, one in summaries.items()}


def _with_error(entry: Entry, call: _Call, probe: StatementProbe, error: BaseException) -> Entry:
    """The entry of a statement whose exception was caught, with what it read and the file that it tried."""
    known = {name: call.variables[name].summary for name in probe.effects.reads if name in call.variables}
    given = {name: summary for name, summary in known.items() if summary}
    missing = error.filename if isinstance(error, OSError) else None
    files = (os.fsdecode(missing),) if isinstance(missing, str | bytes | os.PathLike) else tuple(call.files)
    return entry._replace(
        error=reason_for(error), given=joined(given) if given else None, statement=Statement(files=files)
    )


def _holds_data(result: Any) -> bool:
    """Whether a value that nothing takes is worth a record: an array, a text, or a sample of arrays."""
    items = result.values() if type(result) is dict else result if type(result) in (tuple, list) else ()
    return is_array(result) or type(result) is str or any(map(is_array, islice(items, _MOST_ITEMS_SEARCHED)))


def _read(variables: tuple[Variable, ...], values: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for variable in variables:
        with suppress(LookupError):
            found[variable.text] = variable.read(values)
    return found


def _variables_of(probe: StatementProbe, runs: Runs, values: dict[str, Any], result: Any) -> dict[str, Any]:
    """The present values of what the statement's recorded runs changed."""
    recorded, effects = runs.recorded, probe.effects
    if recorded is None or recorded.statement is None:
        return {}
    if recorded.statement.result:
        return {"": result}
    found = _read((*effects.binds, *effects.writes, *effects.may_change), values)
    names = recorded.statement.names
    return {name: found[name] for name in names} if found.keys() >= set(names) else {}
