"""The outputs of a batch's stages, ops and statements, each with what is needed to draw it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from datafetch.analysis.lineage.traces import BatchTrace, LoaderKey, SampleTrace, batches_of
from datafetch.analysis.signals.images.boxes import BoxFormat
from datafetch.records.entry import Entry
from datafetch.records.log import BatchLog
from datafetch.records.selection import Selection
from datafetch.render.calls import Call, calls_by_sample
from datafetch.render.outline import Node, Outline
from datafetch.render.report.box_formats import settled_formats, with_formats
from datafetch.render.report.normalisations import Normalisations, Norms
from datafetch.render.report.parts import Drawable, parts_of
from datafetch.values.fields.roles import Kind, Traits, is_called, read_sample
from datafetch.values.summary import Field
from datafetch.values.walk import Path, leaves

# So many samples of each step vote on the format of its boxes.
_MOST_VOTERS = 64


class Output(NamedTuple):
    """What one call gave."""

    log: BatchLog
    entry: Entry
    fields: tuple[Field, ...]
    norms: dict[Path, Norms]
    kinds: Callable[[], dict[Path, Kind]]  # these take long to work out, and most outputs are never drawn
    box_formats: Callable[[], Mapping[str, BoxFormat]] = dict

    def named(self, value: Any) -> Any:
        """The kept value, under the same names as `fields`."""
        names = self.entry.statement.names if self.entry.statement else ()
        return {names[0]: value} if len(names) == 1 else value

    def parts(self, value: Any) -> list[Drawable]:
        kinds = self.kinds()
        parts = parts_of((path, leaf, kinds.get(path, Kind.OTHER)) for path, leaf in leaves(value))
        return with_formats(parts, self.box_formats()) if Kind.BOXES in kinds.values() else parts


def outputs_by_batch(
    selection: Selection, key: LoaderKey, outline: Outline, roles: Mapping[str, str]
) -> Iterator[list[tuple[Node, Output]]]:
    """The selected outputs of each batch of a loader. Batches with values come first, and among those faulty ones."""
    statements = dict(selection.statements.parts)
    voters: dict[Node, list[Output]] = {}
    formats = cache(lambda node: _box_formats(voters[node]))
    groups = [group for group in batches_of(selection.records) if group[0][0].origin[:2] == key]
    for group in sorted(groups, key=lambda group: (not group[0][0].values, not any(log.faulty for log, _ in group))):
        # The entries that were not selected still tell what a field is and what it has been through.
        batch = BatchTrace([(log, range(log.size)) for log, _ in group], roles)
        traces, reached = {trace.sample: trace for trace in batch.traces}, Counter[int | None]()
        normalisations, found = Normalisations(), []
        for log, positions in group:
            entries, lines, of_entry = log.entries, log.statements, {}
            for entry in entries:
                kinds = partial(_kinds_of_output, traces[entry.sample], reached[entry.sample])
                of_entry[id(entry)] = Output(log, entry, entry.fields, normalisations.visit(entry), kinds)
                reached[entry.sample] += 1
            chosen = [*(entries[at] for at in positions), *(lines[at] for at in statements.get(log, ()))]
            for sample, calls in calls_by_sample(log, chosen).items():
                for node, call in outline.pairs(calls):
                    if not call.entry.statement:
                        found.append((node, of_entry[id(call.entry)]))
                    elif call.fields:
                        norms = normalisations.visit_statement(call.entry, call.fields)
                        kinds = partial(_kinds_of_variables, call, traces.get(sample), roles)
                        found.append((node, Output(log, call.entry, call.fields, norms, kinds)))
        for node, output in found:
            if len(voters.setdefault(node, [])) < _MOST_VOTERS:
                voters[node].append(output)
        yield [(node, output._replace(box_formats=partial(formats, node))) for node, output in found]


def _box_formats(outputs: list[Output]) -> dict[str, BoxFormat]:
    kept = ((one, one.log.values[one.entry.slot]) for one in outputs if one.entry.slot in one.log.values)
    return settled_formats(one.parts(one.named(frozen.thaw())) for one, frozen in kept)


def _kinds_of_output(trace: SampleTrace, position: int) -> dict[Path, Kind]:
    """A named field that ends up as an image is one throughout, also in calls for other samples that a queue loads."""
    images = {path for path, kind in trace.reading.kinds.items() if kind is Kind.IMAGE and str in map(type, path)}
    kinds = trace.kinds_at(position)
    return {path: Kind.IMAGE if kind is Kind.MASK and path in images else kind for path, kind in kinds.items()}


def _kinds_of_variables(call: Call, trace: SampleTrace | None, roles: Mapping[str, str]) -> dict[Path, Kind]:
    """A variable is what its name and shape say, unless it ends up as a field whose kind is known."""
    traits = []
    for field in call.fields:
        given = next((role for name, role in roles.items() if is_called(field.path, name)), None)
        shape = (field.shape or ()) if field.dtype else ()
        traits.append(Traits(field.path, field.type, shape, field.dtype or "", given=given))
    final: dict[object, Kind] = {
        (version.field.fingerprint, version.field.shape): trace.reading.kinds[path]
        for path, version in (trace.final.items() if trace else ())
        if trace and version.field.fingerprint is not None
    }
    kinds = read_sample(tuple(traits)).kinds
    return {field.path: final.get((field.fingerprint, field.shape), kinds[field.path]) for field in call.fields}
