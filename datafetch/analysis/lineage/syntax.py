"""What a statement's syntax says about how it uses its variables."""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import NamedTuple

from datafetch.records.entry import Line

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
    used = {node.id for node in names if node not in for_form}
    return Syntax(
        frozenset({node.id for node in names} - used),
        frozenset(used - {node.id for node in names if node not in for_form and node not in as_index}),
        tuple(_dotted(node.func) for node in nodes if isinstance(node, ast.Call)),
        frozenset(type(node.op) for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign)),
        any(isinstance(node, ast.Compare) for node in nodes if node not in conditions),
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
