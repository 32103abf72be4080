"""Find the syntax tree of a running function, and compile a tree in that function's place."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from datafetch.values.reach import codes_in
from datafetch.values.secrets import code_without_secrets

Function = ast.FunctionDef | ast.Lambda

_CHANGED = "its file has changed since it was imported"
_LONGEST_TEXT = 300
_FUTURE = __future__.annotations.compiler_flag
# How a method call is compiled depends on whether its module imported the name, which one function alone cannot show.
_CALL_DETAILS = ("PUSH_NULL", "EXTENDED_ARG")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}


class NoSource(Exception):
    """A function cannot be traced. The message says why, and continues "it was not seen, as"."""


class Definition(NamedTuple):
    """A function's node in the tree of its file."""

    node: Function
    class_name: str | None  # of the nearest class around it, which mangles its private names
    lines: list[str]

    def text_of(self, node: Any) -> str:
        """The code of a statement or an expression, on one line."""
        if node.lineno == node.end_lineno:
            text: str = self.lines[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()
        else:
            text = ast.unparse(node)
        text = code_without_secrets(text)
        return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


class _File(NamedTuple):
    tree: ast.Module
    functions: dict[tuple[str, int], list[Definition]]  # by name and first line


def with_statement_at(file: str, number: int) -> ast.With:
    """The `with` statement whose header stands on this line."""
    for node in ast.walk(_parsed(_text_of(file)).tree):
        if isinstance(node, ast.With) and node.lineno <= number <= max(node.lineno, node.body[0].lineno - 1):
            return node
    raise NoSource(_CHANGED)


def definition_of(code: CodeType) -> Definition:
    """The definition from which `code` was compiled."""
    candidates = _parsed(_text_of(code.co_filename)).functions.get((code.co_name, code.co_firstlineno), [])
    if code.co_name == "<lambda>":
        # Several may stand on one line, and one inside another.
        candidates = [one for one in reversed(candidates) if _covers(one.node, code)]
    for definition in candidates:
        if _instructions(compile_as(code, definition, definition.node)) == _instructions(code):
            return definition
    raise NoSource(f"{_CHANGED}, or another tool has rewritten it")


def compile_as(code: CodeType, definition: Definition, node: Function) -> CodeType:
    """Compile `node` so that it can take the place of `code`: with its name, lines and closure variables."""
    if getattr(node, "type_params", None):
        # They would add a scope around the function, in whose closure they already are.
        node = copy.copy(node)
        vars(node)["type_params"] = []
    scope: Any = ast.Expr(node) if isinstance(node, ast.Lambda) else node
    if definition.class_name:
        holder: Any = ast.parse(f"class {definition.class_name}: pass").body[0]
        holder.body, scope = [scope], holder
    # This function never runs. It makes the closure's variables free, and keeps the name that is defined global.
    free = [name for name in code.co_freevars if name != "__class__" or not definition.class_name]
    name = getattr(scope, "name", None)
    outer: Any = ast.parse(f"def outer({', '.join(free)}): {f'global {name}' if name and name not in free else 'pass'}")
    outer.body[0].body.append(scope)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw these at the import
        try:
            module = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", code.co_flags & _FUTURE, True)
        except SyntaxError as error:
            raise NoSource(f"it cannot be compiled again: {error.msg}") from None
    made = module
    for name in filter(None, ("outer", definition.class_name, code.co_name)):
        # Any earlier lambda is a default argument or part of a decorator.
        made = [one for one in codes_in(made) if one.co_name == name][-1]
    if made.co_freevars != code.co_freevars:
        raise NoSource(_CHANGED)
    return _renamed(made, made.co_qualname, code.co_qualname).replace(co_flags=code.co_flags)


def original_of(inner: CodeType, outer: CodeType) -> CodeType | None:
    """The code inside `outer` of a function, lambda or class that has been compiled anew as `inner`."""
    if inner.co_name in _COMPREHENSIONS:
        return None
    found: list[CodeType] = []
    for one in codes_in(outer):
        if one.co_name in _COMPREHENSIONS:
            found += filter(None, [original_of(inner, one)])
        elif (one.co_name, one.co_firstlineno, one.co_freevars) == (
            inner.co_name,
            inner.co_firstlineno,
            inner.co_freevars,
        ):
            found.append(one)
    # Several lambdas may stand on one line.
    alike = (one for one in found if inner.co_name != "<lambda>" or _instructions(one) == _instructions(inner))
    return next(alike, None)


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    consts = tuple(_renamed(one, old, new) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=consts)


def _instructions(code: CodeType) -> list[object]:
    """What code does, without where it stands and how far it jumps."""
    found: list[object] = [code.co_varnames]
    for one in dis.get_instructions(code):
        if isinstance(one.argval, CodeType):
            # A class body holds its qualified name as a constant.
            found.append(_instructions(one.argval) if one.argval.co_flags & inspect.CO_NEWLOCALS else None)
        elif one.opname not in _CALL_DETAILS:
            argument = None if one.opcode in dis.hasjrel else one.argval
            found.append(
                (_SYNONYMS.get(one.opname, one.opname), argument if type(argument) is frozenset else repr(argument))
            )
    return found


def _covers(node: Function, code: CodeType) -> bool:
    """Whether all of a lambda's instructions stand inside this node's body."""
    body: Any = node.body
    spans = [((line, column), (end_line, end)) for line, end_line, column, end in code.co_positions() if end]
    return all(
        (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset)
        for start, end in spans
    )


def _text_of(file: str) -> str:
    # The module may have been edited and loaded again.
    linecache.checkcache(file)
    if not (lines := linecache.getlines(file)):
        raise NoSource("it has no source file")
    return "".join(lines)


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> _File:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError):
            raise NoSource(_CHANGED) from None
    found: dict[tuple[str, int], list[Definition]] = {}
    lines = text.split("\n")
    for node, class_name in _functions_in(tree, None):
        first = min([node.lineno, *(one.lineno for one in getattr(node, "decorator_list", ()))])
        found.setdefault((getattr(node, "name", "<lambda>"), first), []).append(Definition(node, class_name, lines))
    return _File(tree, found)


def _functions_in(tree: ast.AST, class_name: str | None) -> Iterator[tuple[Function, str | None]]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, Function):
            yield node, class_name
        yield from _functions_in(node, node.name if isinstance(node, ast.ClassDef) else class_name)
