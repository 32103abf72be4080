"""Logs and the facts of a run as JSON, and back, with the types of what comes back checked."""

from __future__ import annotations

import base64
import dataclasses
from array import array
from collections.abc import Collection, Sequence
from typing import Any

from datafetch.files.typed import rebuilt
from datafetch.files.vocabularies import vocabularies_from, vocabularies_node
from datafetch.records.entry import Entry, Line, OpInfo
from datafetch.records.identity import Ledger
from datafetch.records.log import BatchLog, Origin
from datafetch.records.run import Run
from datafetch.records.sketches import LAYOUTS, Sketches
from datafetch.records.stages import SPLITS, STAGES
from datafetch.records.totals import LoaderTotal, Totals
from datafetch.records.verdicts import SEVERITIES
from datafetch.values.codec import CodecError, Decoder, Encoder
from datafetch.values.fields.roles import ROLES
from datafetch.values.summary import Field, Summary

# The facts whose parts are read without further checks.
_FACTS: dict[str, Any] = dict.fromkeys(("extent", "order", "subjects", "sample_rates"), dict)
_FACTS |= {"columns": dict[str, list[Any]], "box_formats": list, "class_maps": list[dict[str, int]]}
# The attributes of a log that its header holds, each with its key in the file.
HEADER_LISTS = {name: name for name in ("indices", "sources", "failures", "notes", "rewritten")} | {
    "fingerprints": "prints"
}


def encode(value: Any) -> Any:
    return Encoder().encode(value)


def decode(node: Any) -> Any:
    return Decoder().decode(node)


def summary_node(summary: Summary) -> Any:
    fields = (zip(Field._fields, one, strict=True) for one in summary.fields)
    return [summary.type, [{key: item for key, item in pairs if item is not None} for pairs in fields]]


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
    ops = rebuilt(list[OpInfo], decode(node["ops"]))
    summaries, lines = rebuilt(list[Summary], node["summaries"]), rebuilt(list[Line], node.get("lines", ()))
    for one in node["entries"]:
        if one["stage"] not in STAGES or one.get("sample", 0) < 0:
            raise CodecError("a record is of no stage or sample")
        for key, table in (("op", ops), ("given", summaries), ("summary", summaries), ("line", lines)):
            if key in one:
                one[key] = table[one[key]]
        if "params" in one:
            one["params"] = decode(one["params"])
    return rebuilt(tuple[Entry, ...], node["entries"])


def header_node(log: BatchLog) -> dict[str, Any]:
    node = {key: encode(list(getattr(log, name))) for name, key in HEADER_LISTS.items()}
    return node | {"timing": log.timing._asdict(), "files": log.files, "untraced": log.untraced}


def header_from(node: Any) -> dict[str, Any]:
    given = {name: decode(node[key]) for name, key in HEADER_LISTS.items()} | {"timing": node["timing"]}
    given |= {name: node.get(name, ()) for name in ("files", "untraced")}
    log = rebuilt(BatchLog, given | {"packed": b"", "size": 0})
    if len(log.indices) != len(log.sources):
        raise CodecError("its indices and files do not match")
    return {name: getattr(log, name) for name in given}


def run_node(run: Run, dropped: Totals, ledger: Ledger | None, tokens: Collection[int] = (), **more: Any) -> Any:
    """`tokens` are the ids whose texts the file needs."""
    totals = {key: dataclasses.asdict(dataclasses.replace(total, by_key={})) for key, total in dropped.items()}
    columns = {key: [column.tobytes().hex() for column in some] for key, some in (ledger or {}).items()}
    about = dataclasses.asdict(dataclasses.replace(run, sketches=Sketches(), vocabularies=()))
    about |= {name: _by_name(about[name]) for name in ("model", "incidents", "judgements", "first_values")}
    about["vocabularies"] = vocabularies_node(run.vocabularies, tokens)
    about["sketches"] = {key: base64.b64encode(data).decode() for key, data in run.sketches.items()}
    return encode({"run": about, "dropped": totals, "ledger": columns, **more})


def _by_name(value: Any) -> Any:
    """Named tuples as dicts, so that they can gain fields. A batch's place and a line are lists."""
    if isinstance(value, Origin | Line):
        return list(value)
    if hasattr(value, "_asdict"):
        return {name: _by_name(item) for name, item in value._asdict().items()}
    return tuple(map(_by_name, value)) if isinstance(value, tuple) else value


def run_from(node: Any) -> tuple[Run, Totals, Ledger, dict[str, Any]]:
    found, ledger = decode(node), Ledger()
    about = found.pop("run")
    sketches = Sketches((key, bytearray(base64.b64decode(text))) for key, text in about.pop("sketches", {}).items())
    vocabularies = vocabularies_from(about.pop("vocabularies", ()))
    run = dataclasses.replace(rebuilt(Run, about), sketches=sketches, vocabularies=vocabularies)
    for facts in run.facts.values():
        facts.update({name: rebuilt(_FACTS[name], facts[name], name) for name in _FACTS.keys() & facts.keys()})
    if not all(kind in LAYOUTS and not len(data) % LAYOUTS[kind].itemsize for (*_, kind), data in sketches.items()):
        raise CodecError("its sketches are of no kind")
    verdicts = [verdict for judgement in (*run.judgements, *run.first_values) for verdict in judgement.verdicts]
    splits = {*(one.split for one in verdicts), *(one.origin.split for one in run.incidents)}
    splits.update(key[0] for key in (*sketches, *run.renamed.values()))
    words = (splits, SPLITS), ({one.severity for one in verdicts}, SEVERITIES), ({one[1] for one in run.roles}, ROLES)
    if not all(used.issubset(known) for used, known in words):
        raise CodecError("it names a split, a severity or a role that there is not")
    for key, texts in found.pop("ledger").items():
        columns = [array(kind, bytes.fromhex(text)) for kind, text in zip("qQQ", texts, strict=False)]
        if len({len(column) for column in columns}) != 1:
            raise CodecError("the columns of its ledger differ in length")
        ledger.extend(key, *columns)
    dropped = Totals({key: rebuilt(LoaderTotal, total) for key, total in found.pop("dropped").items()})
    for total in dropped.values():
        total.by_key = {(row.stage, row.op and row.op.label): row for row in total.rows}
    return run, dropped, ledger, found
