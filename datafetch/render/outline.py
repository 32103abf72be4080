"""The calls of all samples of a loader, merged into one tree. The table and the pictures both follow it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from datafetch.analysis.lineage.tracer import nested_by_depth
from datafetch.analysis.lineage.traces import LoaderKey
from datafetch.records.entry import Entry, Line
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.records.stages import STAGES, function_of
from datafetch.records.totals import LoaderTotal, RowTotal, listed_earlier
from datafetch.render.calls import Call, calls_by_sample, content_of
from datafetch.values.summary import Summary
from datafetch.values.walk import Path

# The calls of more samples would take long to add up, and would hardly change the figures.
_MOST_SAMPLES = 1000


@dataclass(eq=False)
class Node:
    """A stage, an op or a statement, at one place in the tree."""

    row: RowTotal
    line: Line | None = None  # only a statement has one
    inside: list[Node] = field(default_factory=list)
    runs: int = 0
    follows: set[Node] = field(default_factory=set)  # those beside it after which it was seen to run first
    # The rest is counted for statements only, whose row has a call for all runs in one call of their function.
    chances: int = 0  # how many such calls there were
    raised: int = 0
    changed: set[Path] = field(default_factory=set)  # the fields that it changed, by `shown_path`
    made: set[Path] = field(default_factory=set)  # those of them that no step inside it made
    gives_result: bool = True  # whether all that it made was the output of the op or stage around it

    @property
    def is_stage(self) -> bool:
        return self.line is None and self.row.op is None

    @property
    def key(self) -> object:
        return _key(self.row.stage, self.row.op.label if self.row.op else None, self.line)

    @property
    def shows_fields(self) -> bool:
        """Whether a statement made something that no other row shows."""
        return bool(self.made) and not self.gives_result

    @property
    def is_quiet(self) -> bool:
        """Whether this is a statement that changed no array, image or text, and called nothing that did."""
        return bool(self.line) and not (self.made or self.raised) and all(node.is_quiet for node in self.inside)


@dataclass
class Outline:
    """The steps of one loader."""

    total: LoaderTotal
    nodes: list[Node]
    samples: int = 0  # those whose statements are counted
    collator: str = ""
    roles: Mapping[str, str] = field(default_factory=dict)
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the dataset's lists of column names
    class_names: Mapping[Any, str] = field(default_factory=dict)  # by number, if the dataset has one map of them

    def pairs(self, calls: Iterable[Call], nodes: list[Node] | None = None) -> Iterator[tuple[Node, Call]]:
        """Each of a sample's calls with its node. An op that is not at its usual place goes to its first one."""
        by_key = {node.key: node for node in (self.nodes if nodes is None else nodes)}
        for call in calls:
            key = _key_of(call.entry)
            node = by_key.get(key) or (None if call.entry.statement else self._ops.get(key))
            yield from self.pairs(call.inside, node.inside if node else [])
            if node:
                yield node, call

    @cached_property
    def _ops(self) -> dict[object, Node]:
        return {node.key: node for node in reversed(list(outermost_first(self.nodes))) if not node.line}


def shown_path(path: Path) -> Path:
    """A field's path without its positions in lists, which the totals may have merged."""
    return tuple("*" if isinstance(key, int) and at else key for at, key in enumerate(path))


def outermost_first(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from outermost_first(node.inside)


def outlines(selection: Selection) -> dict[LoaderKey, Outline]:
    totals, records = selection.totals(each_sample_once=True), dict(selection.records.parts)
    statements = dict(selection.statements.parts)
    found = {key: Outline(total, _from_totals(total.rows)) for key, total in totals.items()}
    with_lines = {log.origin for log in statements}
    traced = {origin[:2] for origin in with_lines}
    # The totals have no statements, and do not say which container called an op, nor which branch runs first.
    with_ops = {key for key, total in totals.items() if any(row.op for row in total.rows)} - traced
    walked: dict[LoaderKey, list[BatchLog]] = defaultdict(list)
    for log in records | statements:
        if log.origin in with_lines or log.origin[:2] in with_ops:
            walked[log.origin[:2]].append(log)
    for key, logs in walked.items():
        tree = _Tree()
        for log in [log for log in logs if not selection.store.run.is_repeat(log.origin)] or logs:
            if (log.follows and log.origin in tree.batches) or tree.samples < _MOST_SAMPLES or log.faulty:
                entries, lines = log.entries, log.statements
                chosen = [*(entries[at] for at in records.get(log, ())), *(lines[at] for at in statements.get(log, ()))]
                tree.add(log, chosen)
        total = totals.get(key, LoaderTotal())
        found[key] = Outline(total, tree.finished(total), tree.samples if key in traced else 0)
    run = selection.store.run
    for key, outline in found.items():
        facts = run.facts.get(key, {})
        outline.collator = str(facts.get("collate", ""))
        outline.roles, outline.columns = dict(run.roles), facts.get("columns", {})
        if len(maps := facts.get("class_maps", ())) == 1 and len(set(maps[0].values())) == len(maps[0]):
            outline.class_names = {number: name for name, number in maps[0].items()}
    return found


def _from_totals(rows: Iterable[RowTotal]) -> list[Node]:
    return nested_by_depth(map(Node, rows), lambda node: node.row)


def _key(stage: str, op: str | None, line: Line | None) -> object:
    return (function_of(stage), line) if line else (stage, op)


def _key_of(entry: Entry) -> object:
    return _key(entry.stage, entry.op.label if entry.op else None, entry.line if entry.statement else None)


class _Tree:
    """Adds up the calls of some batches."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.samples, self.batches = 0, set[object]()
        self._units = Counter[tuple[str, bool]]()  # the calls of each stage's function, for samples and for batches
        self._is_of_samples: dict[Node, bool] = {}

    def add(self, log: BatchLog, entries: list[Entry]) -> None:
        self.batches.add(log.origin)
        by_sample = calls_by_sample(log, entries)
        self.samples += 0 if log.follows else len(by_sample.keys() - {None}) or len(log.indices)
        for sample, calls in by_sample.items():
            self._units.update({(function_of(call.entry.stage), sample is not None) for call in calls})
            for node in _merge(self.nodes, calls, [call for call in calls if call.is_stage]):
                self._is_of_samples[node] = sample is not None
            _note_order(self.nodes, calls)

    def finished(self, total: LoaderTotal) -> list[Node]:
        """The tree, in which a stage or op that stands once has the totals of all batches, also of dropped ones."""
        for node, is_of_samples in self._is_of_samples.items():
            node.chances = self._units[function_of(node.row.stage), is_of_samples]
        places = Counter(node.key for node in outermost_first(self.nodes))
        for node in outermost_first(self.nodes):
            node.inside = _in_order(node.inside)
            for inner in node.inside:
                inner.chances = node.runs
        for node in outermost_first(self.nodes):
            if not node.line and places[node.key] == 1:
                node.row = total.by_key.get((node.row.stage, node.row.op.label if node.row.op else None), node.row)
        unseen = _from_totals(row for row in total.rows if Node(row).key not in places)
        return sorted([*_in_order(self.nodes), *unseen], key=lambda node: (STAGES.index(node.row.stage), node.is_stage))


def _merge(nodes: list[Node], calls: list[Call], around: list[Call]) -> Iterable[Node]:
    """Add the calls that ran inside an op, a statement or some stages to the nodes there. Returns those that ran."""
    by_key, before = {node.key: node for node in nodes}, None
    ran: dict[Node, list[Call]] = defaultdict(list)
    for call in calls:
        entry, key = call.entry, _key_of(call.entry)
        if key not in by_key:
            line = entry.line if entry.statement else None
            by_key[key] = Node(RowTotal(entry.stage, None if line else entry.op, entry.depth), line)
            _insert(nodes, by_key[key], before)
        node = before = by_key[key]
        node.runs += entry.statement.runs if entry.statement else 1
        ran[node].append(call)
        _merge(node.inside, call.inside, [call])
    for node, its_calls in ran.items():
        if node.line:
            _add_statement(node, its_calls, around)
        else:
            for call in its_calls:
                node.row.add([call.entry])
    return ran.keys()


def _add_statement(node: Node, runs: list[Call], around: list[Call]) -> None:
    """Count the runs of a statement in one call as one, from the first one's input to the last one's output."""
    row, last = node.row, next((run for run in reversed(runs) if run.fields), runs[-1])
    made = [one for run in runs for one in run.made]
    changed = (row.changed or 0) + bool(made)
    summary, duration = last.entry.summary, sum(run.entry.duration for run in runs)
    summary = summary and Summary(summary.type, last.fields)
    row.add([last.entry._replace(given=runs[0].entry.given, summary=summary, duration=duration)])
    row.changed, row.stage = changed, max(row.stage, last.entry.stage, key=STAGES.index)
    node.raised += any(run.raised for run in runs)
    node.made.update(shown_path(one.path) for one in made)
    node.changed.update(shown_path(one.path) for run in runs for one in run.changed)
    if made:
        result = {content_of(one) for outer in around if not outer.entry.statement for one in outer.fields}
        is_returned = last.entry.statement is not None and last.entry.statement.result == "return"
        node.gives_result &= is_returned and all(content_of(one) in result for one in made)


def _note_order(nodes: list[Node], calls: list[Call]) -> None:
    """Note after which step each one first ran. The rounds of a loop may call other steps, and count as one call."""
    by_key, before = {node.key: node for node in nodes}, None
    inside: dict[Node, list[Call]] = {}
    for call in calls:
        node = by_key[_key_of(call.entry)]
        if before and node not in inside:
            node.follows.add(before)
        inside.setdefault(node, []).extend(call.inside)
        before = node
    for node, inner in inside.items():
        if inner:
            _note_order(node.inside, inner)


def _in_order(nodes: list[Node]) -> list[Node]:
    """The nodes in the order in which they ran. Where no sample tells, or samples disagree, they keep their order."""
    waiting, ordered = dict.fromkeys(nodes), []
    while waiting:
        ordered.append(next((one for one in waiting if waiting.keys().isdisjoint(one.follows)), next(iter(waiting))))
        del waiting[ordered[-1]]
    return ordered


def _insert(nodes: list[Node], node: Node, before: Node | None) -> None:
    """Put a new node after the one that ran before it, and after the branches that stand above it in the code."""
    at = nodes.index(before) + 1 if before else 0
    while at < len(nodes) and _stands_above(nodes[at], node):
        at += 1
    nodes.insert(at, node)


def _stands_above(one: Node, other: Node) -> bool:
    if one.line and other.line:
        is_same_function = function_of(one.row.stage) == function_of(other.row.stage)
        return is_same_function and one.line.file == other.line.file and one.line.number < other.line.number
    return listed_earlier(one.row, other.row)
