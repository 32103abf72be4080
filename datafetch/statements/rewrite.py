"""Rewrite a function so that it reports each of its statements, and otherwise does just what it did.

    image = flip(image)    becomes    image = statement.begin() or function.callee(flip)(function.function(image))
                                      statement.end(None, image)

The new code has the same names, line numbers and local variables, and holds no value longer than the old. It needs no
trace function, so debuggers, coverage and profilers keep theirs.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable
from types import CodeType
from typing import Any

from datafetch.records.entry import Line
from datafetch.statements.probes import FunctionProbe, StatementProbe
from datafetch.statements.source import Definition, compile_as, definition_of
from datafetch.statements.variables import Effects, Scope
from datafetch.values.roles import words_of

# These run no code worth timing.
_SILENT = (
    ast.Pass,
    ast.Break,
    ast.Continue,
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
)
# A call with one of these words in its name reads the file that its first argument names.
_READING_WORDS = {
    *("read", "reader", "imread", "imreadmulti", "dcmread", "load", "loader", "loadmat", "loadtxt", "open", "decode"),
    *("decoder", "file", "fromfile", "memmap", "capture", "parse", "dataset"),
}
# Nor do these calls read anything: os.path.isfile(path), write_file(path), Path(path).is_file().
_NOT_READING_WORDS = {"is", "has", "exists", "write", "save", "remove", "delete", "copy", "name", "size"}


def rewritten(code: CodeType) -> CodeType:
    """The traced twin of a function's code. Raises `NoSource` if there can be none."""
    definition = definition_of(code)
    rewriter = _Rewriter(code, definition)
    return _with_probes(compile_as(code, definition, rewriter.function()), rewriter.probes)


def _with_probes(code: CodeType, probes: dict[bytes, object]) -> CodeType:
    """Put the probes in the place of their placeholders, since `compile` takes only literals as constants."""

    def replaced(const: Any) -> Any:
        if isinstance(const, CodeType):
            return _with_probes(const, probes)
        return probes.get(const, const) if type(const) is bytes else const

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


class _Rewriter(ast.NodeTransformer):
    """Its `visit` rewrites expressions, and its `_block` statements. It changes a copy of the tree."""

    def __init__(self, code: CodeType, definition: Definition) -> None:
        self.probes: dict[bytes, object] = {}
        self._file, self._definition = code.co_filename, definition
        self._scope = Scope((*code.co_varnames, *code.co_cellvars))
        self._node = copy.deepcopy(definition.node)
        arguments = self._node.args
        every = (*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg)
        self._function = FunctionProbe(tuple(one.arg for one in every if one and one.arg in self._scope.variables))
        self._loop: int | None = None

    def function(self) -> Any:
        node: Any = self._node
        enter = self._call(self._function, "enter", _loads(self._function.parameters))
        if isinstance(node, ast.Lambda):
            probe = self._probe(node.body, self._definition.text_of(node), self._scope.effects([node.body]), "return")
            body = self._ending(probe, self._begun(probe, node.body), "leave")
            node.body = _at(node.body, ast.BoolOp(ast.Or(), [enter, body]))
            return node
        # A docstring must stay first, and such statements have no line that a trace function would see.
        head = list(itertools.takewhile(_makes_no_code, node.body))
        if body := node.body[len(head) :]:
            first = (getattr(body[0], "decorator_list", None) or body)[0]
            # With no line, a trace function gets no event for it, and so coverage sees the same branches.
            exit_ = _at(None, ast.Expr(self._call(self._function, "exit")))
            node.body = [*head, _at(first, ast.Expr(enter)), _at(first, ast.Try(self._block(body), [], [], [exit_]))]
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for old in statements for new in self._statement(old)]

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef):
            # It may be handed to code that we do not see.
            return [node, _at(node, ast.Expr(self._call(self._function, "function", _loads([node.name]))))]
        if isinstance(node, _SILENT) or _makes_no_code(node) or (isinstance(node, ast.Return) and not node.value):
            return [node]
        if isinstance(node, ast.If | ast.While | ast.For | ast.With | ast.Try | ast.TryStar | ast.Match):
            self._compound(node)
            return [node]
        text, scope = self._definition.text_of(node), self._scope
        if isinstance(node, ast.Expr | ast.Return):
            return [self._expression_statement(node, text)]
        is_assignment = type(node).__name__ in ("Assign", "AnnAssign")
        if is_assignment:
            effects = scope.effects([node.value], getattr(node, "targets", None) or [node.target])
        elif isinstance(node, ast.AugAssign):
            effects = scope.effects([node.value], [node.target])
            if isinstance(node.target, ast.Name):
                effects = effects._replace(reads=tuple(dict.fromkeys((node.target.id, *effects.reads))))
        elif isinstance(node, ast.Delete) and not any(isinstance(one, ast.Name | ast.Tuple) for one in node.targets):
            effects = scope.effects([], node.targets)
        else:
            effects = Effects()
        probe = self._probe(node, text, effects)
        end = [] if isinstance(node, ast.Raise) else [self._end(probe)]
        if is_assignment:
            node.value = self._begun(probe, node.value)
            return [node, *end]
        return [_at(node, ast.Expr(self._call(probe, "begin"))), self.generic_visit(node), *end]  # type: ignore[list-item]

    def _expression_statement(self, node: Any, text: str) -> ast.stmt:
        is_yield = isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield | ast.YieldFrom)
        holder = node.value if is_yield else node
        value = holder.value or _at(holder, ast.Constant(None))
        result = "yield" if is_yield else "return" if isinstance(node, ast.Return) else "discarded"
        # A bare name makes no new value, and what `yield from` gets is no sample.
        result = "" if isinstance(value, ast.Name) or isinstance(holder, ast.YieldFrom) else result
        effects = self._scope.effects([value], is_unused=isinstance(node, ast.Expr) and not is_yield)
        probe = self._probe(node, text, effects, result)
        holder.value = self._ending(probe, self._begun(probe, value), "leave" if is_yield else "end")
        return node  # type: ignore[no-any-return]

    def _compound(self, node: Any) -> None:
        outer_loop, text_of, scope = self._loop, self._definition.text_of, self._scope
        if isinstance(node, ast.For | ast.While):
            self._loop = outer_loop or node.lineno
        first: list[ast.stmt] = []  # the header ends where the body begins
        otherwise: list[ast.stmt] = []
        if isinstance(node, ast.If | ast.While) and not isinstance(node.test, ast.Constant):
            keyword = "if" if isinstance(node, ast.If) else "while"
            probe = self._probe(node, f"{keyword} {text_of(node.test)}:", scope.effects([node.test]))
            node.test, first, otherwise = self._begun(probe, node.test), [self._end(probe)], [self._end(probe)]
        elif isinstance(node, ast.For):
            text = f"for {text_of(node.target)} in {text_of(node.iter)}:"
            # The body may rebind what the header read, and only the targets are new in each round.
            probe = self._probe(node, text, scope.effects([node.iter], [node.target])._replace(may_change=()))
            node.iter, first = self._begun(probe, node.iter), [self._end(probe)]
        elif isinstance(node, ast.With):
            items = node.items
            parts = (" as ".join(text_of(one) for one in (it.context_expr, it.optional_vars) if one) for it in items)
            effects = scope.effects([it.context_expr for it in items], filter(None, (it.optional_vars for it in items)))
            probe = self._probe(node, f"with {', '.join(parts)}:", effects)
            for item in items:
                item.context_expr = (
                    self._begun(probe, item.context_expr) if item is items[0] else self.visit(item.context_expr)
                )
            first = [self._end(probe)]
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                if getattr(part, field, None):
                    setattr(part, field, self._block(getattr(part, field)))
        for handler in getattr(node, "handlers", ()):
            handler.body.insert(0, _at(None, ast.Expr(self._call(self._function, "caught"))))
        if first:
            node.body[:0] = first
        if otherwise:
            node.orelse[:0] = otherwise
        self._loop = outer_loop

    def visit_Call(self, node: ast.Call) -> ast.AST:
        words = set(words_of(getattr(node.func, "attr", None) or getattr(node.func, "id", "")))
        reads_a_file = bool(words & _READING_WORDS) and not words & _NOT_READING_WORDS
        self.generic_visit(node)
        # The compiler knows super() by its form.
        if getattr(node.func, "id", None) == "super":
            return node
        node.func = _at(node.func, self._call(self._function, "callee", [node.func]))
        node.args = [self._argument(one, reads_a_file and at == 0) for at, one in enumerate(node.args)]
        for at, keyword in enumerate(node.keywords):
            keyword.value = self._argument(keyword.value, reads_a_file and not node.args and at == 0)
        return node

    def _argument(self, node: ast.expr, is_path: bool) -> ast.expr:
        if isinstance(node, ast.Starred) or not (is_path or isinstance(node, ast.Name | ast.Attribute)):
            return node
        return _at(node, self._call(self._function, "path" if is_path else "function", [node]))  # type: ignore[no-any-return]

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return node  # it counts as part of its statement

    def _probe(self, node: Any, text: str, effects: Effects, result: str = "") -> StatementProbe:
        return StatementProbe(Line(self._file, node.lineno, text), effects, self._loop, result)

    def _begun(self, probe: StatementProbe, value: ast.expr) -> Any:
        """`begin` returns None, so this has the value's value."""
        return _at(value, ast.BoolOp(ast.Or(), [self._call(probe, "begin"), self.visit(value)]))

    def _ending(self, probe: StatementProbe, value: ast.expr, method: str) -> Any:
        call = self._call(probe, method, [value, *_loads(probe.effects.names)])
        return _at(value if hasattr(value, "lineno") else None, call)

    def _end(self, probe: StatementProbe) -> Any:
        return _at(None, ast.Expr(self._ending(probe, ast.Constant(None), "end")))

    def _call(self, probe: object, method: str, arguments: Iterable[ast.expr] = ()) -> Any:
        placeholder = b"datafetch probe %d" % id(probe)
        self.probes[placeholder] = probe
        return ast.Call(ast.Attribute(ast.Constant(placeholder), method, ast.Load()), list(arguments), [])


def _makes_no_code(node: Any) -> bool:
    is_declaration = isinstance(node, ast.Global | ast.Nonlocal) or (isinstance(node, ast.AnnAssign) and not node.value)
    return is_declaration or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _loads(names: Iterable[str]) -> list[ast.expr]:
    return [ast.Name(name, ast.Load()) for name in names]


def _at(where: Any, node: Any) -> Any:
    """Put the new nodes of a tree at the start of `where`, or on no line. The user's nodes keep their places."""
    if not hasattr(node, "lineno") and "lineno" in node._attributes:
        node.lineno = node.end_lineno = where.lineno if where else -1
        node.col_offset = node.end_col_offset = where.col_offset if where else -1
        for child in ast.iter_child_nodes(node):
            _at(where, child)
    return node
