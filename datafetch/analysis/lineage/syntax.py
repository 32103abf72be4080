"""What a statement's syntax says about how it uses its variables."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from datafetch.records.entry import Line
from datafetch.values.walk import Path

# These say what form an array has, and nothing of its numbers.
_FORM_ATTRIBUTES = {"shape", "size", "ndim", "dim", "dtype", "device", "width", "height", "mode", "numel"}
_FORM_FUNCTIONS = {"len", "isinstance", "type", "get_image_size", "get_dimensions", "get_size"}


class Syntax(NamedTuple):
    """The facts of one statement. All are empty for one that cannot be parsed on its own."""

    for_form: frozenset[str] = frozenset()  # variables of which only the shape or type is read
    as_index: frozenset[str] = frozenset()  # those that otherwise stand only between square brackets
    calls: tuple[str, ...] = ()  # the dotted names of what it calls, outermost first
    operators: frozenset[type[ast.operator]] = frozenset()
    compares: bool = False
    reads: frozenset[str] = frozenset()
    binds: frozenset[str] = frozenset()
    keywords: frozenset[str | None] = frozenset()  # those of its calls
    is_parsed: bool = False
    # By the start of a result's path, the variables that its expression reads, each with a key if only that is read.
    uses: Mapping[Path, frozenset[Path]] = MappingProxyType({})

    def may_use(self, result: Path, read: Path) -> bool:
        """Whether the result at one path can be made from the field at another. Both begin with a variable's name."""
        used = next((self.uses[result[:length]] for length in (2, 1, 0) if result[:length] in self.uses), None)
        return used is None or result == read or read[:1] in used or read[:2] in used


def syntax_of(line: Line | None) -> Syntax:
    return _parsed(line.text) if line else Syntax()


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Syntax:
    try:
        nodes = list(ast.walk(ast.parse(f"{text} pass" if text.endswith(":") else text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Syntax()
    for_form = {one for node in nodes if (part := _read_for_form(node)) for one in ast.walk(part)}
    subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
    as_index = {one for node in subscripts for one in ast.walk(node.slice)}
    conditions = {one for node in nodes if isinstance(node, ast.IfExp) for one in ast.walk(node.test)}
    names = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    augmented = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    used = {node.id for node in names if node not in for_form}
    return Syntax(
        frozenset({node.id for node in names} - used),
        frozenset(used - {node.id for node in names if node not in for_form and node not in as_index}),
        tuple(_dotted(node.func) for node in nodes if isinstance(node, ast.Call)),
        frozenset(type(node.op) for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign)),
        any(isinstance(node, ast.Compare) for node in nodes if node not in conditions),
        frozenset(node.id for node in (*names, *augmented) if isinstance(node, ast.Name)),
        frozenset(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)),
        frozenset(node.arg for node in nodes if isinstance(node, ast.keyword)),
        True,
        {path: _used(value) for path, value in _results(nodes[1])} if len(nodes) > 1 else {},
    )


def _results(statement: ast.AST) -> Iterator[tuple[Path, ast.AST]]:
    """The expression that an assignment, a `return` or a `yield` evaluates, and those of its items."""
    value = getattr(statement, "value", None)
    is_yield = isinstance(value, ast.Yield)
    value = value.value if isinstance(value, ast.Yield) else value
    if value is None or not (is_yield or isinstance(statement, ast.Assign | ast.Return)):
        return
    yield (), value
    target = statement.targets[0] if isinstance(statement, ast.Assign) else ast.Name("")
    items: list[tuple[Any, ast.AST]] = []
    if isinstance(value, ast.Tuple | ast.List) and not any(isinstance(one, ast.Starred) for one in value.elts):
        items = list(enumerate(value.elts))
    elif isinstance(value, ast.Dict):
        items = [
            (key.value, one) for key, one in zip(value.keys, value.values, strict=True) if type(key) is ast.Constant
        ]
    if isinstance(target, ast.Name):
        yield from (((target.id, key), one) for key, one in items)
    elif isinstance(target, ast.Tuple) and len(target.elts) == len(items):
        yield from (
            ((name.id,), one) for name, (_, one) in zip(target.elts, items, strict=True) if type(name) is ast.Name
        )


def _used(value: ast.AST) -> frozenset[Path]:
    nodes = list(ast.walk(value))
    keys = {
        node.value: node.slice.value
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and type(node.slice.value) is str
    }
    return frozenset(
        (node.id, keys[node]) if node in keys else (node.id,) for node in nodes if isinstance(node, ast.Name)
    )


def _read_for_form(node: ast.AST) -> ast.AST | None:
    """The `x` of `x.shape`, `x.new_zeros(3)`, `len(x)` or `zeros_like(x)`."""
    if isinstance(node, ast.Attribute) and (node.attr in _FORM_ATTRIBUTES or node.attr.startswith("new_")):
        return node.value
    if isinstance(node, ast.Call) and node.args:
        name = _dotted(node.func).rpartition(".")[2]
        return node.args[0] if name in _FORM_FUNCTIONS or name.endswith("_like") else None
    return None


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
