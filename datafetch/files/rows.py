"""Logs and the facts of a run as JSON, and back, with the types of what comes back checked."""

from __future__ import annotations

import base64
import dataclasses
from array import array
from collections.abc import Collection, Sequence
from typing import Any

from datafetch.files.vocabularies import vocabularies_from, vocabularies_node
from datafetch.records.entry import Entry, Line, OpInfo, Statement
from datafetch.records.identity import Ledger
from datafetch.records.incidents import Incident
from datafetch.records.log import BatchLog, Origin, Timing
from datafetch.records.model import ModelFacts
from datafetch.records.run import Run, Spike
from datafetch.records.sketches import LAYOUTS, Sketches
from datafetch.records.stages import SPLITS, STAGES
from datafetch.records.totals import FieldTotal, LoaderTotal, RowTotal, Totals
from datafetch.records.verdicts import SEVERITIES, Coverage, Judgement, Verdict
from datafetch.values.codec import CodecError, Decoder, Encoder
from datafetch.values.fields.roles import ROLES
from datafetch.values.summary import Field, Summary

_NUMBER = (int, float)
_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("path", "shape", "bad_rows", "counts"), tuple),
    **dict.fromkeys(("type", "dtype", "device", "text", "note"), str),
    **dict.fromkeys(("min", "max", "mean", "std"), _NUMBER),
    **dict.fromkeys(("nbytes", "nan", "inf", "finite", "fingerprint", "distinct"), int),
}
_ENTRY_TYPES: dict[str, Any] = {
    **dict.fromkeys(("stage", "error", "note"), str),
    **dict.fromkeys(("op", "sample", "depth", "given", "summary", "given_slot", "slot", "wrote", "line"), int),
    **dict.fromkeys(("start", "duration", "own", "decode", "stop"), _NUMBER),
    **dict.fromkeys(("params", "draws"), dict),
    "statement": list,
}
_VERDICT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("code", "severity", "split", "message"), str),
    **dict.fromkeys(("unnamed", "hits", "judged", "batches", "with_statistics", "with_values"), int),
    **{"loader": int | None, "op": str | None, "samples": tuple, "limits": tuple, "roles": dict},
    "line": list | None,
    "step": int | None,
}
_MODEL_TYPES: dict[str, Any] = {
    **dict.fromkeys(
        ("outputs", "vocabulary", "positions", "sample_rate", "shifts_labels", "decoder_start"), int | None
    ),
    **dict.fromkeys(("name", "objective", "weights", "channel_order"), str | None),
    **dict.fromkeys(("outputs_are_sure", "is_wrapped", "has_those_weights", "is_size_fixed"), bool),
    **dict.fromkeys(("is_transformers", "may_convert", "has_own_loss"), bool),
    **dict.fromkeys(("placeholder_ids", "image_size", "mean", "std"), tuple),
}
_FACT_TYPES: dict[str, Any] = dict.fromkeys(("extent", "columns", "subjects", "sample_rates"), dict) | {
    "box_formats": list
}
# The attributes of a log that its header holds, each with its key in the file.
HEADER_LISTS = {name: name for name in ("indices", "sources", "failures", "notes", "rewritten")} | {
    "fingerprints": "prints"
}


def encode(value: Any) -> Any:
    return Encoder().encode(value)


def decode(node: Any) -> Any:
    return Decoder().decode(node)


def _typed(values: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        if not isinstance(value, types[name]):
            raise CodecError(f"{name} is a {type(value).__name__}")
    return values


def _tuples(node: Any) -> Any:
    return tuple(map(_tuples, node)) if isinstance(node, list) else node


def summary_node(summary: Summary) -> Any:
    return [
        summary.type,
        [
            {key: item for key, item in zip(Field._fields, one, strict=True) if item is not None}
            for one in summary.fields
        ],
    ]


def summary_from(node: Any) -> Summary:
    fields = (_typed({key: _tuples(item) for key, item in one.items()}, _FIELD_TYPES) for one in node[1])
    return Summary(str(node[0]), tuple(Field(**one) for one in fields))


def entries_node(entries: Sequence[Entry]) -> Any:
    """Ops, lines and summaries stand once, and entries refer to them by number."""
    ops: dict[int, tuple[int, OpInfo]] = {}
    summaries: dict[int, tuple[int, Summary]] = {}
    lines: dict[Line, int] = {}
    nodes = []
    for entry in entries:
        node: dict[str, Any] = {
            key: item
            for key, item in zip(Entry._fields, entry, strict=True)
            if item is not None and (item or key in ("sample", "slot", "given_slot"))
        }
        if entry.op:
            node["op"] = ops.setdefault(id(entry.op), (len(ops), entry.op))[0]
        for key in {"given", "summary"} & node.keys():
            node[key] = summaries.setdefault(id(node[key]), (len(summaries), node[key]))[0]
        if entry.line:
            node["line"] = lines.setdefault(entry.line, len(lines))
        if entry.params:
            node["params"] = encode(entry.params)
        nodes.append(node)
    return {
        "ops": [[op.name, op.place, encode(op.settings)] for _, op in ops.values()],
        "summaries": [summary_node(summary) for _, summary in summaries.values()],
        "lines": list(lines),
        "entries": nodes,
    }


def entries_from(node: Any) -> tuple[Entry, ...]:
    ops = [OpInfo(str(name), str(place), dict(decode(settings))) for name, place, settings in node["ops"]]
    summaries, entries = list(map(summary_from, node["summaries"])), []
    lines = [Line(str(file), int(number), str(text)) for file, number, text in node.get("lines", ())]
    for one in node["entries"]:
        if _typed(one, _ENTRY_TYPES)["stage"] not in STAGES or one.get("sample", 0) < 0:
            raise CodecError("a record is of no stage or sample")
        for key, table in (("op", ops), ("given", summaries), ("summary", summaries), ("line", lines)):
            if key in one:
                one[key] = table[one[key]]
        if "params" in one:
            one["params"] = dict(decode(one["params"]))
        if "statement" in one:
            names, result, runs, files = one["statement"]
            one["statement"] = Statement(tuple(map(str, names)), str(result), int(runs), tuple(map(str, files)))
        entries.append(Entry(**one))
    return tuple(entries)


def header_node(log: BatchLog) -> dict[str, Any]:
    node = {key: encode(list(getattr(log, name))) for name, key in HEADER_LISTS.items()}
    return node | {"timing": log.timing._asdict(), "files": log.files, "untraced": log.untraced}


def header_from(node: Any) -> dict[str, Any]:
    found: dict[str, Any] = {name: list(decode(node[key])) for name, key in HEADER_LISTS.items()}
    if not len(found["indices"]) == len(found["sources"]) or not all(
        isinstance(one, str | None) for one in found["sources"]
    ):
        raise CodecError("its indices and files do not match")
    found |= {name: tuple(found[name]) for name in ("failures", "notes", "rewritten")}
    found["files"] = [tuple(map(str, files)) for files in node.get("files", ())]
    found["untraced"] = tuple(map(str, node.get("untraced", ())))
    return found | {"timing": Timing(**node["timing"])}


def run_node(run: Run, dropped: Totals, ledger: Ledger | None, tokens: Collection[int] = (), **more: Any) -> Any:
    """`tokens` are the ids whose texts the file needs."""
    totals = {key: _total_node(total) for key, total in dropped.items()}
    columns = {key: [column.tobytes().hex() for column in some] for key, some in (ledger or {}).items()}
    about = dataclasses.asdict(
        dataclasses.replace(run, judgements=(), incidents=(), model=None, sketches=Sketches(), vocabularies=())
    )
    about["vocabularies"] = vocabularies_node(run.vocabularies, tokens)
    about["model"] = run.model and run.model._asdict()
    about["incidents"] = list(map(_incident_node, run.incidents))
    about["sketches"] = {key: base64.b64encode(data).decode() for key, data in run.sketches.items()}
    about["judgements"] = list(map(_judgement_node, run.judgements))
    return encode({"run": about, "dropped": totals, "ledger": columns, **more})


def run_from(node: Any) -> tuple[Run, Totals, Ledger, dict[str, Any]]:
    found = decode(node)
    run, ledger = Run(**found.pop("run")), Ledger()
    run.spikes = [Spike._make((Origin(*origin), *more)) for origin, *more in (Spike(*one) for one in run.spikes)]
    if not all(isinstance(spike.step, int | None) and type(spike.attempt) is int for spike in run.spikes):
        raise CodecError("a spike is of no step")
    run.incidents = tuple(map(_incident_from, run.incidents))
    for facts in run.facts.values():
        _typed({name: facts[name] for name in _FACT_TYPES.keys() & facts.keys()}, _FACT_TYPES)
        _typed(facts.get("columns", {}), dict.fromkeys(facts.get("columns", {}), list))
    run.sketches = _sketches_from(run.sketches)
    run.judgements = tuple(map(_judgement_from, run.judgements))
    run.vocabularies = vocabularies_from(run.vocabularies)
    run.model = None if run.model is None else _model_from(run.model)
    if not (type(run.every) is int and all(type(name) is str and role in ROLES for name, role in run.roles)):
        raise CodecError("its settings are of the wrong types")
    for key, texts in found.pop("ledger").items():
        columns = [array(kind, bytes.fromhex(text)) for kind, text in zip("qQQ", texts, strict=False)]
        if len({len(column) for column in columns}) != 1:
            raise CodecError("the columns of its ledger differ in length")
        ledger.extend(key, *columns)
    return run, Totals({key: _total_from(total) for key, total in found.pop("dropped").items()}), ledger, found


def _model_from(node: Any) -> ModelFacts:
    model = ModelFacts(**_typed(node, _MODEL_TYPES))
    if not all(
        isinstance(one, _NUMBER) for one in (*model.placeholder_ids, *model.image_size, *model.mean, *model.std)
    ):
        raise CodecError("the model's facts are not numbers")
    return model


def _incident_node(incident: Incident) -> dict[str, Any]:
    return incident._asdict() | {"origin": list(incident.origin), "line": incident.line and list(incident.line)}


def _incident_from(node: Any) -> Incident:
    texts = dict.fromkeys(("code", "message", "cause"), str)
    one = Incident(**_typed(node, texts | {"origin": list, "samples": tuple, "line": list | None, "step": int | None}))
    origin, line = Origin(*node["origin"]), None if one.line is None else Line(*one.line)
    has_place = origin.split in SPLITS and all(isinstance(number, int | None) for number in origin[1:])
    has_line = line is None or tuple(map(type, line)) == (str, int, str)
    if not (has_place and has_line and all(isinstance(source, str | None) for _, source in one.samples)):
        raise CodecError("an incident's batch, samples or line are of the wrong types")
    return one._replace(origin=origin, line=line)


def _sketches_from(node: Any) -> Sketches:
    sketches = Sketches((key, bytearray(base64.b64decode(text))) for key, text in node.items())
    for (split, _, _, kind), data in sketches.items():
        if split not in SPLITS or kind not in LAYOUTS or len(data) % LAYOUTS[kind].itemsize:
            raise CodecError("its sketches are of no split or kind")
    return sketches


def _judgement_node(judgement: Judgement) -> dict[str, Any]:
    lists = {name: [one._asdict() for one in getattr(judgement, name)] for name in ("verdicts", "coverage")}
    for verdict in lists["verdicts"]:
        verdict["line"] = verdict["line"] and list(verdict["line"])
    return judgement._asdict() | lists


def _verdict_from(node: Any) -> Verdict:
    verdict = Verdict(**_typed(node, _VERDICT_TYPES))
    if verdict.line is not None and tuple(map(type, verdict.line)) != (str, int, str):
        raise CodecError("a finding's line is no file, number and text")
    return verdict._replace(line=verdict.line and Line(*verdict.line))


def _judgement_from(node: Any) -> Judgement:
    verdicts = tuple(_verdict_from(one) for one in node["verdicts"])
    coverage = tuple(Coverage(**_typed(one, _VERDICT_TYPES | {"samples": int})) for one in node["coverage"])
    for verdict in verdicts:
        has_sources = all(isinstance(source, str | None) for _, source in verdict.samples)
        if verdict.severity not in SEVERITIES or verdict.split not in SPLITS or not has_sources:
            raise CodecError("a finding is of no severity, split or samples")
    skipped = {str(code): str(reason) for code, reason in node["skipped"].items()}
    return Judgement(int(node["rank"]), verdicts, coverage, skipped)


def _total_node(total: LoaderTotal) -> dict[str, Any]:
    return dataclasses.asdict(dataclasses.replace(total, by_key={}))


def _total_from(node: dict[str, Any]) -> LoaderTotal:
    total = LoaderTotal(**node)
    total.rows = [RowTotal(**row) for row in node["rows"]]
    for row in total.rows:
        row.op = row.op and OpInfo(*row.op)
        for fields in (row.fields, row.given):
            fields.update({path: FieldTotal(**one) for path, one in fields.items()})  # type: ignore[arg-type]
            counts = (pair for one in fields.values() for pair in dict(one.classes or {}).items())
            if not all(type(label) is type(count) is int for label, count in counts):
                raise CodecError("its class counts are no whole numbers")
        total.by_key[row.stage, row.op.label if row.op else None] = row
    return total
