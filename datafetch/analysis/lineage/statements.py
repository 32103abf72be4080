"""Refine the lineage of ops and stages with the user's own statements."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from datafetch.analysis.lineage.inputs import ReadValue, main_input
from datafetch.analysis.lineage.syntax import syntax_of
from datafetch.analysis.lineage.tracer import Fields, FieldTracer, Invocation, Logged, content_of, invocations
from datafetch.analysis.lineage.versions import FieldVersion, KeptValue, Maker
from datafetch.records.entry import Entry
from datafetch.records.log import PROBE, BatchLog
from datafetch.values.summary import Field
from datafetch.values.walk import Path

# A later statement whose highest number stays within this ratio has left the scale as it was.
_SAME_SCALE = 1.5
# A statement that read more arrays than this read a list of samples, and its results are paired with them by position.
_MOST_COMPARED = 8
# Stands for the variable of an argument, which has none.
_UNBOUND = " "


class _Running(NamedTuple):
    """A statement whose results are being traced."""

    entry: Entry
    began: int  # the turn
    read: list[ReadValue]  # from its variables
    results: list[FieldVersion]  # of the ops and the user's functions that it has called
    roots: list[FieldVersion]  # the arrays that it made from no other

    @property
    def inputs(self) -> list[ReadValue]:
        """A call's result goes by the name of the variable that it was made from, as in `x = flip(x) / 255`."""
        paths = {one.version: one.path for one in self.read}
        found, replaced = [], set[FieldVersion]()
        for result in reversed(self.results):
            if result not in replaced and result not in paths:
                earlier = list(result.lineage())
                replaced.update(earlier)
                found.append(
                    ReadValue(next((paths[one] for one in earlier if one in paths), ()), result, is_result=True)
                )
        return [*found[::-1], *self.read]


class StatementTracer:
    """Builds a second set of field versions, with a step for each statement that changed a field.

    It has the attributes of the `FieldTracer` that it refines. Each of that one's versions is the `by_op` of one here.
    For the batch stages, `pools` maps that tracer's pooled samples to ours.
    """

    def __init__(
        self,
        ops: FieldTracer,
        entries: Logged,
        statements: Logged,
        pools: dict[FieldVersion, FieldVersion] | None = None,
        earlier: StatementTracer | None = None,
    ) -> None:
        self._ops, self._refined = ops, dict(pools or {})
        self._all: list[FieldVersion] = []
        self._arrays: dict[object, FieldVersion] = {}  # by content
        self._loaded_together = earlier._arrays if earlier else {}
        self._numbers: dict[tuple[Path, object], FieldVersion] = {}  # equal numbers are told apart by their paths
        self._placed: dict[tuple[Path, object], FieldVersion] = {}  # the latest array with each path and content
        self._variables: dict[str, list[FieldVersion]] = {}  # the arrays that each name was last bound to
        self._files: set[str] = set()  # those that earlier statements read
        self._pool_of = {member: pool for pool in self._refined.values() for member in pool.members}
        self._rows = {content_of(member.field): member for member in self._pool_of}  # samples inside the batch stages
        self._is_batch, self._turn = pools is not None, 0
        for node in _nested(entries, statements):
            self._follow(node, None)
        self.outputs = [self._refine(fields) for fields in ops.outputs]
        self.stages = {stage: self._refine(fields) for stage, fields in ops.stages.items()}
        self.final = self._refine(ops.final)
        for version in self._all:
            version.files = version.files or (version.parent.files if version.parent else ())
        self.made = self._live()

    @property
    def versions(self) -> list[FieldVersion]:
        """Those of both tracers, temporaries included."""
        return [*self._all, *self._ops.made]

    @property
    def changes(self) -> list[FieldVersion]:
        """The live versions, each followed by its op's own where that op's statements made it."""
        found = []
        for version in self.made:
            found.append(version)
            if version.whole and version.step.is_statement:
                found.append(version.whole)
        return found

    def _refine(self, fields: Fields) -> Fields:
        return {path: self._refined[version] for path, version in fields.items()}

    def _live(self) -> list[FieldVersion]:
        """The versions that an op or a stage saw, and those that they were made of. The rest are temporaries."""
        live: dict[FieldVersion, None] = {}
        waiting = list(self._refined.values())
        while waiting:
            version = waiting.pop()
            if version not in live and not version.members and not self._is_of_a_sample(version):
                live[version] = None
                waiting += [*version.parts, version.parent] if version.parent else version.parts
        return sorted(live, key=lambda version: version.turn)

    def _is_of_a_sample(self, version: FieldVersion) -> bool:
        pool = self._pool_of.get(version)
        return pool is not None and version in pool.members

    def _follow(self, node: Invocation, caller: _Running | None) -> None:
        if node.entry.statement:
            self._follow_statement(node, caller)
            return
        if node.entry.op:
            self._adopt(self._ops.inputs[node.position], caller, None)
        first_turn = self._turn
        for inner in node.inside:
            self._follow(inner, None)
        self._adopt(self._ops.outputs[node.position], *((None, first_turn) if node.entry.op else (caller, None)))
        if caller is not None and node.entry.op:
            caller.results.extend(self._refined[one] for one in self._ops.outputs[node.position].values() if one.shape)

    def _adopt(self, fields: Fields, caller: _Running | None, op_began: int | None) -> None:
        """Find or make our version of each field that an op or a stage saw."""
        self._turn += 1
        taken: set[FieldVersion] = set()
        for whole in fields.values():
            if whole in self._refined:
                continue
            field, parent = whole.field, self._refined.get(whole.parent) if whole.parent else None
            version = self._made_before(field, caller)
            if version is not None and version.by_op is version and version.is_batch == whole.is_batch:
                self._merge(version, whole, parent, op_began)
            elif caller is not None and version is None:
                # The statement that is running has computed it for the op, as in `transform(image / 255)`.
                step = Maker(whole.step.stage, caller.entry.op, caller.entry.line, True)
                version = self._add(dataclasses.replace(whole, step=step, parent=None, turn=self._turn))
                self._link(version, (_UNBOUND, *field.path), caller, caller.inputs, taken, may_be_row=False)
                whole.step = whole.step._replace(line=step.line)
            else:
                version = self._add(dataclasses.replace(whole, parent=parent, turn=self._turn))
            version.whole, self._refined[whole] = whole, version
            if field.size > 1:
                self._arrays[content_of(field)] = version

    def _made_before(self, field: Field, caller: _Running | None) -> FieldVersion | None:
        content = content_of(field)
        if field.size > 1:
            placed = self._placed.get((field.path, content)) if field.path and content in self._arrays else None
            return placed or self._arrays.get(content) or self._loaded_together.get(content)
        read = (one.version for one in (caller.read if caller else ()) if content_of(one.version.field) == content)
        return self._numbers.get((field.path, content)) or next(read, None)

    def _merge(
        self, version: FieldVersion, whole: FieldVersion, parent: FieldVersion | None, op_began: int | None
    ) -> None:
        """Take note that an op or a stage saw what a statement had made."""
        kind = version.field.type if version.field.type == "PIL P" else whole.field.type
        if whole.value is not None or version.value is None:
            version.field, version.value = whole.field._replace(type=kind), whole.value
        run = [version]
        while (earlier := run[-1].parent) is not None and earlier.by_op is earlier and not earlier.members:
            run.append(earlier)
        # The statements may have passed the op's input on by a way that we do not see, such as an attribute.
        root = run[-1]
        if op_began is not None and root.parent is None and parent and max(op_began, parent.turn) < root.turn:
            root.parent = parent
        scaled = version
        for earlier in run[1:]:
            high, was = abs(version.field.max or 0), abs(earlier.field.max or 0)
            if not was / _SAME_SCALE <= high <= was * _SAME_SCALE:
                break
            scaled = earlier
        whole.step = whole.step._replace(line=scaled.step.line)

    def _follow_statement(self, node: Invocation, caller: _Running | None) -> None:
        entry = node.entry
        running = _Running(entry, self._turn, self._inputs(entry, caller), [], [])
        for inner in node.inside:
            self._follow(inner, running)
        if entry.summary is not None:
            self._see_results(node.log, running)
        if caller is not None and entry.line and entry.line.text.startswith(("return", "lambda")):
            name = "" if entry.summary else entry.line.text.removeprefix("return").strip()
            caller.results.extend(one for one in self._variables.pop(name, ()) if one.turn >= caller.began)
        files = self._new_files(entry) or (entry.statement.files if entry.statement else ())
        self._files.update(files)
        for at, root in enumerate(running.roots if files else ()):
            root.files = (files[at],) if len(files) == len(running.roots) else files

    def _new_files(self, entry: Entry) -> tuple[str, ...]:
        """Those that a statement read itself. It lists its inputs' if it read none."""
        return tuple(file for file in (entry.statement.files if entry.statement else ()) if file not in self._files)

    def _inputs(self, entry: Entry, caller: _Running | None) -> list[ReadValue]:
        found: list[ReadValue] = []
        if entry.given is None:
            return found
        syntax = syntax_of(entry.line)
        for field in entry.given.fields:
            if field.fingerprint is None or field.path[0] in syntax.for_form:
                continue
            content = content_of(field)
            if field.size > 1:
                version = self._among(
                    self._variables.get(str(field.path[0]), ()), field.path[1:], content
                ) or self._known(content)
            else:
                version = self._numbers.get((field.path, content))
            if version is None and field.size > 1 and caller is not None and caller.entry.line:
                # The caller has computed it for this function. It has no copy.
                version = self._add(FieldVersion(field, Maker.of(caller.entry), None, None, self._turn, self._is_batch))
                self._link(version, (_UNBOUND,), caller, caller.inputs, set())
                self._remember(version, field.path)
            if version is not None:
                found.append(ReadValue(field.path, version, field.path[0] in syntax.as_index))
        return found

    def _known(self, content: object) -> FieldVersion | None:
        return self._arrays.get(content) or self._rows.get(content) or self._loaded_together.get(content)

    def _handed_on(self, field: Field, path: Path, running: _Running) -> FieldVersion | None:
        """The version of an array that a statement only hands on. Masks and buffers are often equal by chance."""
        content, entry = content_of(field), running.entry
        if (known := self._known(content)) is None:
            return None
        if entry.wrote and not field.path:
            return self._among((one.version for one in running.read if one.path == path), (), content)
        read = [one.version for one in running.read if syntax_of(entry.line).may_use(path, one.path)]
        is_fresh = field.std == 0 and _allocates(entry)
        return self._among([*read, *running.results], field.path, content) or (None if is_fresh else known)

    def _among(self, versions: Iterable[FieldVersion], path: Path, content: object) -> FieldVersion | None:
        """The one with this content. Of several, it is the one that last stood at this path."""
        equal = [one for one in versions if content_of(one.field) == content]
        placed = self._placed.get((path, content))
        return placed if placed in equal else next(iter(equal), None)

    def _see_results(self, log: BatchLog, running: _Running) -> None:
        entry = running.entry
        assert entry.statement is not None
        assert entry.summary is not None
        self._turn += 1
        names, step = entry.statement.names, Maker.of(entry)
        prefix = () if len(names) > 1 else (names or ("",))
        value = KeptValue(log.values[entry.slot]) if entry.slot in log.values else None
        numbers = {content_of(one.version.field): one.version for one in running.read if one.version.field.size <= 1}
        fresh = []
        self._variables |= {name: [] for name in names or prefix}
        for field in entry.summary.fields:
            if field.fingerprint is not None:
                path, content = (*prefix, *field.path), content_of(field)
                version = self._handed_on(field, path, running) if field.size > 1 else numbers.get(content)
                if version is None:
                    version = FieldVersion(field, step, None, value, self._turn, self._is_batch, log.depth >= PROBE)
                    version.variable, version.is_written = str(path[0]), entry.wrote and not field.path
                    own = (one.version for one in running.read if one.path == path and one.version.shape == field.shape)
                    version.written_into = next(own, None) if version.is_written else None
                    fresh.append((path, self._add(version)))
                    if field.size > 1 and not self._is_batch:
                        self._remember(version, path)
                elif version.value is None and version.by_op is version and version.step.is_statement and value:
                    version.field, version.value = field, value
                if field.size <= 1:
                    self._remember(version, path)
                else:
                    self._placed[field.path, content] = version
                    self._variables.setdefault(str(path[0]), []).append(version)
        taken = {one for name in names or prefix for one in self._variables[name]}
        inputs = running.inputs if fresh else []
        by_position = _by_position(inputs) if len(fresh) > 1 else {}
        for path, version in fresh:
            self._link(version, path, running, by_position.get(_position(path), inputs), taken)
            self._remember(version, path)

    def _add(self, version: FieldVersion) -> FieldVersion:
        self._all.append(version)
        return version

    def _remember(self, version: FieldVersion, path: Path) -> None:
        content = content_of(version.field)
        if version.field.size > 1:
            (self._arrays if version.is_batch == self._is_batch else self._rows)[content] = version
        else:
            # An op or a stage sees the same value without the variable's name.
            self._numbers[path, content] = version
            if len(path) > 1:
                self._numbers[path[1:], content] = version

    def _link(
        self,
        version: FieldVersion,
        path: Path,
        running: _Running,
        inputs: list[ReadValue],
        taken: set[FieldVersion],
        *,
        may_be_row: bool = True,
    ) -> None:
        """Give a new version its parent among the inputs of the statement that made it."""
        entry, field = running.entry, version.field
        files = entry.statement.files if entry.statement else ()
        syntax = syntax_of(entry.line)
        # A call's result that came from no variable is used once.
        inputs = [one for one in inputs if (syntax.may_use(path, one.path) if one.path else one.version not in taken)]
        version.inputs = [one.version for one in inputs]
        parent = main_input(path, version, inputs, taken)
        if field.size <= 1:
            version.parent = parent
            return
        # What a statement reads from a file into a new variable owes only settings to its other inputs.
        is_read = self._new_files(entry) and not any(one.path == path or one.is_result for one in inputs)
        if parent is None or is_read:
            version.is_made_up = not files and (bool(entry.draws) or field.std == 0 or _allocates(entry))
            running.roots.append(version)
            return
        taken.add(parent)
        arrays = [one for one in version.inputs if one.field.size > 1]
        if len(arrays) > 1 and sum(one.field.size for one in arrays) == field.size:
            version.parts = arrays
        # The rounds of a loop that fills an array, channel by channel or row by row, are one step.
        if entry.wrote and parent.step.key == version.step.key and parent.by_op is parent and parent.parent:
            parent = parent.parent
        version.parent, version.is_made_up = parent, parent.is_made_up
        if (pool := self._pool_of.get(parent)) is not None:
            self._link_to_samples(version, parent, pool, may_be_row)

    def _link_to_samples(self, version: FieldVersion, row: FieldVersion, pool: FieldVersion, may_be_row: bool) -> None:
        """In a collate function, what is made from a sample is either still one sample, or the batch."""
        rows = [one for one in version.inputs if self._pool_of.get(one) is pool]
        is_stacked = len(version.shape) > len(row.shape) and len(pool.members) in version.shape[:2]
        if may_be_row and not is_stacked and len(rows) == 1:
            version.is_batch, self._pool_of[version] = False, pool
            return
        version.parent, version.parts = pool, rows
        # Stacking changes no number, so what differs from the samples is the work of the statement before.
        if not self._is_of_a_sample(row) and version.shape[1:] == row.shape:
            version.step = row.step


def _allocates(entry: Entry) -> bool:
    """Whether a statement makes a blank array, as `np.zeros` and `x.new_full` do."""
    calls = (call.rpartition(".")[2] for call in syntax_of(entry.line).calls[:1])
    return any(call.removeprefix("new_").removesuffix("_like") in ("zeros", "ones", "full", "empty") for call in calls)


def _position(path: Path) -> object:
    return next((key for key in path if isinstance(key, int)), None)


def _by_position(inputs: list[ReadValue]) -> dict[object, list[ReadValue]]:
    """The inputs by their place in a list, if they are the items of one."""
    found = defaultdict(list)
    for one in inputs:
        if (position := _position(one.path)) is not None:
            found[position].append(one)
    are_samples = any(not one.version.is_batch and one.version.by_op is not one.version for one in inputs)
    return dict(found) if len(inputs) > _MOST_COMPARED or (are_samples and len(found) > 2) else {}


def _nested(entries: Logged, statements: Logged) -> Sequence[Invocation]:
    """Rebuild the tree of calls from their times. A stage's entry stands for the moment at which it ended."""
    top: list[Invocation] = []
    for node in sorted([*invocations(entries), *invocations(statements)], key=lambda node: node.entry.stop):
        while (node.entry.statement or node.entry.op) and top and _start(top[-1]) > node.entry.start:
            node.inside.append(top.pop())
        node.inside.reverse()
        top.append(node)
    return top


def _start(node: Invocation) -> float:
    return node.entry.start if node.entry.statement or node.entry.op else node.entry.stop
