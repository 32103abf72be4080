"""Rewrite a function so that it reports each of its statements, and otherwise does just what it did.

    image = flip(image)    becomes    image = statement.begin() or function.callee(flip)(function.function(image))
                                      statement.end(None, image)

The new code has the same names, line numbers and local variables, and holds no value longer than the old. It needs no
trace function, so debuggers, coverage and profilers keep theirs. A loop has its body twice, rewritten and as it was, so
that one with many rounds can go on at full speed.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable
from types import CodeType
from typing import Any

from datafetch.records.entry import Line
from datafetch.statements.probes import FunctionProbe, LoopProbe, StatementProbe
from datafetch.statements.source import Definition, compile_as, definition_of, original_of
from datafetch.statements.variables import Effects, Scope, combined
from datafetch.values.fields.roles import words_of

# These run no code worth timing.
_SILENT = (ast.Pass, ast.Break, ast.Continue, ast.AsyncFunctionDef, ast.ClassDef)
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
    return _with_probes(compile_as(code, definition, rewriter.function()), code, rewriter.probes)


def _with_probes(code: CodeType, plain: CodeType, probes: dict[bytes, object]) -> CodeType:
    """Put the probes in the place of their placeholders, since `compile` takes only literals as constants.

    The functions and classes that the code defines get their own code back, which a cache may know them by.
    """

    def replaced(const: Any) -> Any:
        if isinstance(const, CodeType):
            return original_of(const, plain) or _with_probes(const, plain, probes)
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
        self._loop: LoopProbe | None = None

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
            # With no line, a trace function gets no event for it, and so coverage sees the same branches. Unlike a
            # `finally`, it leaves a frame that raised on the line that raised, where a debugger looks for it.
            block = ast.With([ast.withitem(_at(None, self._constant(self._function)))], self._block(body))
            node.body = [*head, _at(first, ast.Expr(enter)), _at(None, block)]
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
        is_loop = isinstance(node, ast.For | ast.While)
        # A generator may be resumed in a traced batch at any `yield`, and must then be in the rewritten body.
        plain = copy.deepcopy(node) if is_loop and _can_be_copied(node) else None
        if is_loop and outer_loop is None:
            self._loop = LoopProbe(Line(self._file, node.lineno, self._header(node)), Effects(), None)
            self._loop.catches = any(isinstance(one, ast.Try | ast.TryStar) for one in ast.walk(node))
        first: list[ast.stmt] = []  # the header ends where the body begins
        otherwise: list[ast.stmt] = []
        if isinstance(node, ast.If | ast.While) and not isinstance(node.test, ast.Constant):
            probe = self._probe(node, self._header(node), scope.effects([node.test]))
            node.test, first, otherwise = self._begun(probe, node.test), [self._end(probe)], [self._end(probe)]
        elif isinstance(node, ast.For):
            text = self._header(node)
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
        if plain is not None:
            node.body = [_at(None, ast.If(self._call(self._loop, "is_traced"), node.body, plain.body))]
            if otherwise:
                node.test = _at(plain.test, ast.IfExp(self._call(self._loop, "is_traced"), node.test, plain.test))
        if self._loop is not None and outer_loop is None:
            inside = [one for one in self.probes.values() if isinstance(one, StatementProbe) and one.loop is self._loop]
            self._loop.effects = combined(one.effects for one in inside)
        self._loop = outer_loop

    def _header(self, node: Any) -> str:
        text_of = self._definition.text_of
        if isinstance(node, ast.For):
            return f"for {text_of(node.target)} in {text_of(node.iter)}:"
        return f"{'if' if isinstance(node, ast.If) else 'while'} {text_of(node.test)}:"

    def visit_Call(self, node: ast.Call) -> ast.AST:
        words = set(words_of(getattr(node.func, "attr", None) or getattr(node.func, "id", "")))
        reads_a_file = bool(words & _READING_WORDS) and not words & _NOT_READING_WORDS
        self.generic_visit(node)
        # The compiler knows super() by its form.
        if getattr(node.func, "id", None) == "super":
            return node
        # NumPy resizes an array only if nothing else refers to it, and from Python 3.14 on a bound method counts.
        receiver = getattr(node.func, "value", None)
        if getattr(node.func, "attr", None) != "resize" or getattr(receiver, "id", None) not in self._scope.variables:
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
        known_as = getattr(self._node, "name", "") if result == "return" else ""
        return StatementProbe(Line(self._file, node.lineno, text), effects, self._loop, result, known_as)

    def _begun(self, probe: StatementProbe, value: ast.expr) -> Any:
        """`begin` returns None, so this has the value's value."""
        return _at(value, ast.BoolOp(ast.Or(), [self._call(probe, "begin"), self.visit(value)]))

    def _ending(self, probe: StatementProbe, value: ast.expr, method: str) -> Any:
        call = self._call(probe, method, [value, *_loads(probe.effects.names)])
        return _at(value if hasattr(value, "lineno") else None, call)

    def _end(self, probe: StatementProbe) -> Any:
        return _at(None, ast.Expr(self._ending(probe, ast.Constant(None), "end")))

    def _call(self, probe: object, method: str, arguments: Iterable[ast.expr] = ()) -> Any:
        return ast.Call(ast.Attribute(self._constant(probe), method, ast.Load()), list(arguments), [])

    def _constant(self, probe: object) -> ast.Constant:
        placeholder = b"datafetch probe %d" % id(probe)
        self.probes[placeholder] = probe
        return ast.Constant(placeholder)


def _can_be_copied(loop: ast.AST) -> bool:
    """Python refuses a second `global` for a name that was used since the first."""
    return not any(isinstance(one, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal) for one in ast.walk(loop))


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
