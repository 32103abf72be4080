"""Work out from a statement's syntax which variables it reads, binds and may change in place."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from datafetch.values.arrays import is_array
from datafetch.values.reach import attributes_of

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# A call whose result is used is taken to change nothing, unless it is one of these or its name ends in "_".
_CHANGING_METHODS = {"pop", "popitem", "popleft", "setdefault"}
_OUTPUT_KEYWORDS = {"out", "dst"}
_HARMLESS_FUNCTIONS = {"print", "len", "isinstance", "repr", "str"}


class Variable(NamedTuple):
    """A local name, or a place such as `self.cache[index]` that can be read again without running the user's code."""

    text: str
    names: tuple[str, ...]  # the names that it is reached from: the root, and then any that stand as an index
    steps: tuple[tuple[str, Any], ...] = ()  # each is ("attribute", name), ("item", key) or ("item_of", name)

    def read(self, values: dict[str, Any]) -> Any:
        """Its value, from those of its `names`. Raises `LookupError` if only the user's code could get it."""
        value = values[self.names[0]]
        for kind, key in self.steps:
            if kind == "attribute":
                value = attributes_of(value)[key]
                continue
            key = values[key] if kind == "item_of" else key
            is_plain = type(value) in (list, tuple, dict) or type(value).__name__ in ("ndarray", "Tensor")
            if not (is_plain and type(key) in (int, str)) or (is_array(value) and type(key) is str):
                raise LookupError(self.text)
            value = value[key]
        return value


class Effects(NamedTuple):
    """What a statement does with the variables of its function."""

    reads: tuple[str, ...] = ()
    binds: tuple[Variable, ...] = ()  # they get a new value
    writes: tuple[Variable, ...] = ()  # an item or an attribute of them is assigned
    may_change: tuple[Variable, ...] = ()  # they are handed to a call, so only a comparison can tell
    has_call: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The names whose values the recorder needs afterwards. Each of them is sure to be bound by then."""
        return tuple(dict.fromkeys(name for one in (*self.binds, *self.writes, *self.may_change) for name in one.names))


class Scope:
    """The variables of one function. `self` is none of them: a dataset or an op is not a value of the sample."""

    def __init__(self, local_names: Iterable[str]) -> None:
        self.variables = set(local_names) - {"self", "cls"}

    def effects(
        self, values: Iterable[ast.AST], targets: Iterable[ast.AST] = (), *, is_unused: bool = False
    ) -> Effects:
        """The effects of evaluating `values` and assigning to `targets`. `is_unused` is for a bare expression."""
        values, targets = list(values), [one for target in targets for one in _unpacked(target)]
        nodes = [node for tree in (*values, *targets) for node in ast.walk(tree)]
        evaluated = [node for tree in values for node in _always_evaluated(tree)]
        targets += [node.target for node in evaluated if isinstance(node, ast.NamedExpr)]
        loaded = sorted(
            (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)),
            key=lambda node: (node.lineno, node.col_offset),
        )
        binds = self._variables(one for one in targets if not self._is_inside_a_variable(one))
        writes = self._variables(one for one in targets if self._is_inside_a_variable(one))
        calls = [node for node in evaluated if isinstance(node, ast.Call)]
        # `a.extend(x), b.extend(x)` is two calls whose results are unused.
        unused = [one for value in values for one in _unpacked(value)] if is_unused else []
        handed = self._variables(one for call in calls for one in self._changed_by(call, call in unused))
        return Effects(
            tuple(dict.fromkeys(node.id for node in loaded if node.id in self.variables)),
            binds,
            writes,
            tuple(one for one in handed if one not in (*binds, *writes)),
            any(isinstance(node, ast.Call) for node in nodes),
        )

    def _changed_by(self, call: ast.Call, is_unused: bool) -> Iterator[ast.AST]:
        function = call.func
        if isinstance(function, ast.Name) and function.id in _HARMLESS_FUNCTIONS:
            return
        if isinstance(function, ast.Attribute):
            # In `image.sub_(mean).div_(std)` the inner call, which is looked at too, names the variable.
            is_in_place = function.attr.endswith("_") and not function.attr.endswith("__")
            is_known = is_in_place or function.attr in _CHANGING_METHODS
            if is_in_place or ((is_known or is_unused) and _root(function.value) in self.variables):
                yield function.value
        has_inplace = any(keyword.arg == "inplace" for keyword in call.keywords)
        keywords = [keyword.value for keyword in call.keywords if is_unused or keyword.arg in _OUTPUT_KEYWORDS]
        arguments = call.args if is_unused else call.args[:1] if has_inplace else []
        yield from (one for one in (*arguments, *keywords) if _root(one) in self.variables)

    def _is_inside_a_variable(self, node: ast.AST) -> bool:
        return not isinstance(node, ast.Name) and _root(node) in self.variables

    def _variables(self, nodes: Iterable[ast.AST]) -> tuple[Variable, ...]:
        """A part of a variable stands for the whole of it. What is held elsewhere stands for itself."""
        found = []
        for node in nodes:
            root = _root(node)
            if root in self.variables:
                found.append(Variable(root, (root,)))
            elif root is not None and (place := _place(node)) is not None and place.text not in ("self", "cls"):
                found.append(place)
        return tuple(dict.fromkeys(found))


def combined(every: Iterable[Effects]) -> Effects:
    """The effects of some statements taken as one. Any of them may not have run, so no name is sure to be bound."""
    every = list(every)
    binds = tuple(dict.fromkeys(one for effects in every for one in effects.binds))
    others = dict.fromkeys(one for effects in every for one in (*effects.writes, *effects.may_change))
    reads = tuple(dict.fromkeys(name for effects in every for name in effects.reads))
    return Effects(reads, binds, (), tuple(one for one in others if one not in binds), has_call=True)


def block_variables(body: list[ast.stmt], local_names: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The variables that a block reads before it sets them, and those that it binds or may change."""
    scope, reads, sets = Scope(local_names), dict[str, None](), dict[str, None]()
    statements = [node for tree in body for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        targets = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
        effects = scope.effects([one for one in parts if one not in targets], targets, is_unused=type(node) is ast.Expr)
        changed = [one.text for one in (*effects.binds, *effects.writes, *effects.may_change) if not one.steps]
        read = (*effects.reads, *changed) if isinstance(node, ast.AugAssign) else effects.reads
        reads |= dict.fromkeys(name for name in read if name not in sets)
        sets |= dict.fromkeys(changed)
    return tuple(reads), tuple(sets)


def _unpacked(target: ast.AST) -> Iterator[ast.AST]:
    if isinstance(target, ast.Tuple | ast.List):
        for item in target.elts:
            yield from _unpacked(item)
    elif isinstance(target, ast.Starred):
        yield from _unpacked(target.value)
    elif not (isinstance(target, ast.Name) and target.id == "_"):
        yield target


def _root(node: ast.AST) -> Any:
    """The name that a chain of attributes and items begins with, if it does."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _place(node: ast.AST) -> Variable | None:
    if isinstance(node, ast.Name):
        return Variable(node.id, (node.id,))
    if not isinstance(node, ast.Attribute | ast.Subscript) or (holder := _place(node.value)) is None:
        return None
    names, step = holder.names, ("attribute", getattr(node, "attr", None))
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        step = ("item", node.slice.value)
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name):
        names, step = (*names, node.slice.id), ("item_of", node.slice.id)
    elif isinstance(node, ast.Subscript):
        return None
    return Variable(ast.unparse(node), names, (*holder.steps, step))


def _always_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that run whenever it does, and in its function's own scope."""
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.IfExp):
        children = [node.test]
    elif isinstance(node, ast.BoolOp):
        children = node.values[:1]
    elif isinstance(node, ast.Compare):
        children = [node.left, node.comparators[0]]
    elif isinstance(node, _COMPREHENSIONS):
        children = [node.generators[0].iter]
    elif isinstance(node, ast.Lambda):
        children = []
    for child in children:
        yield from _always_evaluated(child)
