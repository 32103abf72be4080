"""Choose the functions to trace, and give them their rewritten code for the length of a batch."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType
from typing import Any

from datafetch import patches
from datafetch.ops.discovery import is_network
from datafetch.ops.graph import OpGraph
from datafetch.ops.interception import installed
from datafetch.ops.libraries.torch import compiled_name, is_compiled
from datafetch.ops.proxy import unproxied
from datafetch.ops.subclass import base_of, per_class
from datafetch.statements.probes import FunctionProbe
from datafetch.statements.rewrite import rewritten
from datafetch.statements.source import NoSource
from datafetch.values.packages import is_from, is_users_file
from datafetch.values.reach import attributes_of
from datafetch.values.secrets import remember_secrets

# The special methods that work on a sample. The others, such as __len__, would only add rows.
_WORKING_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_WRAPPERS, _MOST_CACHED = 8, 4096

# By the id of a function's code: that code, which keeps the id in use, and its traced twin or why it has none.
_twins: dict[int, tuple[CodeType, CodeType | str]] = {}


def _twin_of(code: CodeType) -> CodeType | str:
    if id(code) not in _twins:
        if len(_twins) >= _MOST_CACHED:
            _twins.clear()
        try:
            twin: CodeType | str = rewritten(code)
        except NoSource as reason:
            twin = str(reason)
        except RecursionError:
            twin = "it is nested too deeply"
        _twins[id(code)] = code, twin
    return _twins[id(code)][1]


def _is_traced(code: CodeType) -> bool:
    return FunctionProbe in map(type, code.co_consts)


class CodeSwap:
    """Gives one function other code. It does not keep the function alive, as a closure may hold a sample."""

    def __init__(self, function: FunctionType, traced: CodeType) -> None:
        self._function, self._plain, self._traced = weakref.ref(function), function.__code__, traced
        self.is_applied = False

    def can_apply(self) -> bool:
        return getattr(self._function(), "__code__", None) is self._plain

    def apply(self) -> None:
        if (function := self._function()) is not None:
            _applied[function], self.is_applied = self, True
            function.__code__ = self._traced

    def undo(self) -> None:
        if (function := self._function()) is not None and function.__code__ is self._traced:
            function.__code__ = self._plain
            _applied.pop(function, None)
        self.is_applied = False


_applied: weakref.WeakKeyDictionary[FunctionType, CodeSwap] = weakref.WeakKeyDictionary()


def _on_attribute_read(owner: object, name: str) -> None:
    """Give a function its own code back just before anyone reads that, as a cache does to hash it or a compiler.

    `inspect` asks only for names and lines, which are the same. Libraries use it on each op that they call.
    """
    if name == "__code__" and type(owner) is FunctionType and (swap := _applied.get(owner)):
        reader = sys._getframe(2).f_globals.get("__name__", "")
        if reader != "inspect" and not str(reader).startswith("datafetch."):
            swap.undo()


class Tracer:
    """Traces the user's functions for one batch: those of its datasets and ops, and whatever those call."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}  # what could not be traced, as an ordered set
        self.compiled_ops: set[int] = set()  # by id; they are to be called through `untraced`
        self._swaps: weakref.WeakKeyDictionary[FunctionType, CodeSwap] = weakref.WeakKeyDictionary()
        self._classes: set[type] = set()
        patches.listen("object.__getattr__", _on_attribute_read)

    def trace_graph(self, graph: OpGraph) -> None:
        for dataset in graph.datasets:
            self._trace_class(type(dataset))
        for function in graph.other_callables:
            self.trace(function)
        for node in graph.nodes:
            if self.trace(node.op):
                self.compiled_ops.add(id(node.op))

    def trace(self, function: Any, depth: int = 0) -> bool:
        """Trace whatever of a callable is the user's own code. Returns whether it is compiled, and so left alone."""
        function = unproxied(function)
        kind = type(function)
        if depth > _MOST_WRAPPERS or kind is BuiltinFunctionType:
            return False
        if is_compiled(function) or is_from(kind, "numba"):
            self._note(compiled_name(function), "it is compiled")
            return True
        if kind is FunctionType:
            self._trace_function(function)
        elif issubclass(kind, type):
            self._trace_class(function, constructor=True)
        elif kind is not MethodType and kind is not functools.partial and not is_network(function):
            self._trace_class(kind)
        return any([self.trace(inner, depth + 1) for inner in _wrapped_by(function)])  # noqa: C419

    def check_stream(self, stream: object) -> None:
        """Take note if a stream is a generator of the user's that was made from the plain code."""
        code = getattr(stream, "gi_code", None) if type(stream) is GeneratorType else None
        if (
            code is not None
            and is_users_file(code.co_filename)
            and not _is_traced(code)
            and code.co_name != "<genexpr>"
        ):
            reason = _twin_of(code)
            self._note(code.co_qualname, reason if isinstance(reason, str) else "it began before lines were recorded")

    def untraced(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A function that calls `compiled` with every function's own code in place, for the compiler to read."""

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                self.pause()
                return compiled(*args, **kwargs)
            finally:
                self.resume()

        return call

    def pause(self) -> None:
        """Let all further calls run the functions' own code."""
        for swap in self._swaps.values():
            swap.undo()

    def resume(self) -> None:
        installed.add(swap for swap in self._swaps.values() if not swap.is_applied)

    def _trace_class(self, cls: type, *, constructor: bool = False) -> None:
        cls = base_of(cls)
        if cls not in self._classes:
            self._classes.add(cls)
            for function in _methods_of(cls):
                self._trace_function(function, quietly=function.__name__ not in (*_WORKING_METHODS, "forward"))
        for name in ("__init__", "__post_init__") if constructor else ():
            # A dataclass's or a named tuple's has no source, and nobody would miss it.
            if type(method := getattr(cls, name, None)) is FunctionType:
                self._trace_function(method, quietly=True)

    def _trace_function(self, function: FunctionType, *, quietly: bool = False) -> None:
        code = function.__code__
        if not is_users_file(code.co_filename) or code.co_flags & _ASYNC or _is_traced(code):
            return
        if function not in self._swaps:
            _remember_secrets_of(function)
        twin = _twin_of(code)
        if isinstance(twin, CodeType):
            installed.add([self._swaps.setdefault(function, CodeSwap(function, twin))])
        elif not quietly:
            self._note(code.co_qualname, twin)

    def _note(self, name: str, reason: str) -> None:
        name = name.rpartition("<locals>.")[2]
        self.notes[f"The lines of {name} were not seen, as {reason}."] = None


def _remember_secrets_of(function: FunctionType) -> None:
    """Get to know the credentials in the globals that a function names, which its variables may be made from."""
    for name in function.__code__.co_names:
        if type(value := function.__globals__.get(name)) in (str, bytes, dict):
            remember_secrets(value, (name,))


def _wrapped_by(function: Any) -> Iterator[Any]:
    """The callables that a method, a partial or a decorator's wrapper passes its calls on to."""
    if type(function) is MethodType:
        yield function.__func__
    elif type(function) is functools.partial:
        yield from filter(callable, (function.func, *function.args, *function.keywords.values()))
    elif not issubclass(type(function), type) and callable(inner := attributes_of(function).get("__wrapped__")):
        yield inner


@per_class
def _users_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if any(is_users_file(one.__code__.co_filename) for one in _functions_of(base))]


def _methods_of(cls: type) -> Iterator[FunctionType]:
    """The methods of a class that a library may call, unseen by us: any of the user's own, behind its decorators."""
    for base in _users_classes(cls):
        for function in _functions_of(base):
            if function.__name__ in _WORKING_METHODS or not function.__name__.startswith("__"):
                yield function


def _functions_of(cls: type) -> Iterator[FunctionType]:
    for item in list(vars(cls).values()):
        function = item.__func__ if type(item) in (staticmethod, classmethod) else item
        function = function.fget if type(function) is property else function
        for _ in range(_MOST_WRAPPERS):
            if function is None or not callable(function) or is_compiled(function):
                break
            if type(function) is FunctionType:
                yield function
            function = attributes_of(function).get("__wrapped__")
