"""Write docs/api.md from the signatures and docstrings of the public names. `make docs` runs this."""

from __future__ import annotations

import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datafetch
import datafetch.producer
import datafetch.testing

PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"

_INTRODUCTION = """\
# API reference

This page lists every public name. Anything that is not here is private, and may change in any release. The page is
generated from the docstrings by `make docs`, so edit those instead."""

# Users receive objects of these classes, but never import or construct them.
_RESULT_TYPES = {
    "analysis.checks.findings": ["Findings"],
    "analysis.profile.profile": ["Profile", "Row"],
    "analysis.profile.tuning": ["Tuning", "TrialResult"],
    "analysis.diff.diff": ["Diff", "Difference"],
    "values.summary": ["Summary", "Field"],
    "session.callbacks": ["Event"],
}
_PRIVATE_CONSTRUCTORS = ("Capture", "Record")
_WIDTH = 100


@dataclass
class Entry:
    """One public name. `kind` is "definition" for a top-level name, or else "method" or "attribute"."""

    name: str
    kind: str
    signature: str
    doc: str


def sections() -> dict[str, dict[str, Any]]:
    """Return the public functions and classes by section title and name."""
    exported = {name: getattr(datafetch, name) for name in sorted(datafetch.__all__, key=str.lower)}
    found = {
        "Functions": {name: item for name, item in exported.items() if not inspect.isclass(item)},
        "Classes": {name: item for name, item in exported.items() if inspect.isclass(item)},
        "Result types": {
            name: getattr(importlib.import_module(f"datafetch.{module}"), name)
            for module, names in _RESULT_TYPES.items()
            for name in names
        },
    }
    for module in (datafetch.testing, datafetch.producer):
        found[module.__name__] = {name: getattr(module, name) for name in module.__all__}
    found["datafetch.compiled"] = {"folder_in_use": importlib.import_module("datafetch.compiled").folder_in_use}
    return found


def entries(name: str, item: Any) -> list[Entry]:
    """Return the entry of a function or class, followed by those of the class's members."""
    doc = inspect.cleandoc(item.__doc__ or "")
    if not inspect.isclass(item):
        return [Entry(name, "definition", _signature(name, item), doc)]
    # Dataclasses and named tuples without a docstring get a generated one.
    doc = ast.get_docstring(_parsed(item)[0]) or ""
    is_result = any(name in names for names in _RESULT_TYPES.values())
    is_constructed = not (is_result or name in _PRIVATE_CONSTRUCTORS or issubclass(item, enum.Enum))
    has_arguments = is_constructed and inspect.isfunction(item.__init__)
    signature = _signature(name, item.__init__).removesuffix(" -> None") if has_arguments else ""
    return [Entry(name, "definition", signature, doc), *_members(item, doc)]


def _members(cls: type, class_doc: str) -> Iterator[Entry]:
    """Yield the members that a class introduces. Those of its private bases count as its own."""
    documented_elsewhere = [base for base in cls.__mro__[1:] if _is_public(base)]
    owners = [base for base in cls.__mro__ if not any(base in other.__mro__ for other in documented_elsewhere)]
    seen = {name for base in documented_elsewhere for name in dir(base)} - set(getattr(cls, "_fields", ()))
    for owner in owners:
        for member in _declared(owner, class_doc):
            if not member.name.startswith("_") and member.name not in seen:
                seen.add(member.name)
                yield member


def _is_public(cls: type) -> bool:
    return not cls.__module__.startswith("datafetch.") or cls.__name__ in datafetch.__all__


def _declared(cls: type, class_doc: str) -> Iterator[Entry]:
    for name, item in vars(cls).items():
        if isinstance(item, property | functools.cached_property):
            getter: Any = item.fget if isinstance(item, property) else item.func
            yield Entry(name, "attribute", getter.__annotations__.get("return", ""), inspect.getdoc(getter) or "")
        elif isinstance(item, functools.partialmethod):
            yield Entry(name, "method", _signature(name, getattr(cls, name)), inspect.getdoc(item.func) or "")
        elif inspect.isfunction(item) or isinstance(item, classmethod | staticmethod):
            yield Entry(name, "method", _signature(name, getattr(cls, name)), inspect.getdoc(item) or "")
    definition, lines = _parsed(cls)
    for node, following in zip(definition.body, [*definition.body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
            doc = _string(following) or lines[node.lineno - 1].partition("  # ")[2]
            is_named = issubclass(cls, enum.Enum) or re.search(rf"`{name}`|^\s+{name}:", class_doc, re.MULTILINE)
            if doc or not is_named or issubclass(cls, enum.Enum):
                doc = doc or (f"`{cls[name].value!r}`" if issubclass(cls, enum.Enum) else "")
                yield Entry(name, "attribute", annotation, doc)


def _parsed(cls: type) -> tuple[ast.ClassDef, list[str]]:
    # An exported class goes by the name of the package, where `inspect` would not find it.
    module = f"datafetch.{datafetch._HOMES[cls.__name__]}" if cls.__module__ == "datafetch" else cls.__module__
    source = inspect.getsource(importlib.import_module(module))
    definitions = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    return next(node for node in definitions if node.name == cls.__name__), source.splitlines()


def _string(node: ast.stmt | None) -> str:
    """Return the text of a statement that is only a string, which documents the attribute above it."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
        return inspect.cleandoc(node.value.value)
    return ""


class _Source(str):
    """Text that `inspect.Signature` prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if isinstance(parameter.annotation, str):
            parameter = parameter.replace(annotation=_Source(parameter.annotation))
        if type(parameter.default) is object or repr(parameter.default) == "<factory>":
            parameter = parameter.replace(default=_Source("..."))
        if parameter.name != "self":
            parameters.append(parameter)
    inside = str(inspect.Signature(parameters))[1:-1]
    result = "" if signature.return_annotation is signature.empty else f" -> {signature.return_annotation}"
    if len(one_line := f"{name}({inside}){result}") <= _WIDTH:
        return one_line
    one_each = re.sub(r", (?=\*{0,2}\w+(:|=)|[*/](,|$))", ",\n    ", inside)
    return f"{name}(\n    {one_each},\n){result}"


def _markdown(doc: str) -> str:
    """Turn the indented sections of a docstring, such as `Args:`, into lists."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title in ("Returns", "Yields"):
            return f"**{title}:** {body}\n"
        if title in ("Example", "Examples"):
            return f"**{title}:**\n\n```py\n{body}\n```\n"
        items = re.sub(r"^([\w*., ]+?):", lambda item: f"- `{item[1]}`:", body, flags=re.MULTILINE)
        return f"**{title}:**\n\n{items}\n"

    return re.sub(r"^([A-Z]\w+):\n((?:\n*    .*\n)+)", section, doc + "\n", flags=re.MULTILINE).strip()


def _blocks(name: str, item: Any) -> Iterator[str]:
    definition, *members = entries(name, item)
    yield f"### `{name}`"
    if definition.signature:
        yield f"```py\n{definition.signature}\n```"
    yield _markdown(definition.doc)
    if bases := [f"[`{base.__name__}`](#{base.__name__.lower()})" for base in _exported_bases(item)]:
        yield f"It inherits the attributes and methods of {' and '.join(bases)}."
    if attributes := [member for member in members if member.kind == "attribute"]:
        rows = [(f"`{one.name}`", f"`{one.signature}`" if one.signature else "", one.doc) for one in attributes]
        rows = [("Attribute", "Type", "Meaning"), ("---", "---", "---"), *rows]
        cells = ([" ".join(cell.replace("|", r"\|").split()) for cell in row] for row in rows)
        yield "\n".join(f"| {' | '.join(row)} |" for row in cells)
    # Methods with the same docstring, such as the four of a hook with split prefixes, are described together.
    methods: dict[str, list[Entry]] = {}
    for member in members:
        if member.kind == "method":
            methods.setdefault(member.doc or member.name, []).append(member)
    for first, *others in methods.values():
        yield f"#### `{name}.{first.name}`"
        yield f"```py\n{first.signature}\n```"
        yield _markdown(first.doc)
        if others:
            yield f"The same goes for {', '.join(f'`{other.name}`' for other in others)}."


def _exported_bases(item: Any) -> list[type]:
    return [base for base in getattr(item, "__bases__", ()) if base.__name__ in datafetch.__all__]


def page() -> str:
    """Return the text of the page."""
    found = sections()
    contents = [
        f"- **{title}:** {', '.join(f'[`{name}`](#{name.lower()})' for name in items)}"
        for title, items in found.items()
    ]
    blocks = [_INTRODUCTION, "\n".join(contents)]
    for title, items in found.items():
        blocks.append(f"## {title}")
        for name, item in items.items():
            blocks.extend(_blocks(name, item))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
