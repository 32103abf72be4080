"""Record a `with datafetch.op("name"):` block as an op, with the local variables that it reads and sets."""

from __future__ import annotations

import ast
import functools
from types import CodeType, FrameType
from typing import Any

from datafetch.frames import local_values
from datafetch.ops.marking import Mark, marked
from datafetch.statements.source import NoSource, with_statement_at
from datafetch.statements.variables import block_variables
from datafetch.values.arrays import is_array
from datafetch.values.containers import holds_array
from datafetch.values.secrets import holds_secret
from datafetch.values.walk import leaves


class Block:
    """One marked block of one function."""

    def __init__(self, name: str, code: CodeType, number: int) -> None:
        # A marked function that nothing calls, for the graph to know this op by.
        self.op = marked(lambda: None, Mark(name, code.co_qualname.rpartition("<locals>.")[2]))
        try:
            body: list[ast.stmt] = with_statement_at(code.co_filename, number).body
        except NoSource:
            # Any variable may then be read or set.
            self._reads = self._sets = tuple(name for name in code.co_varnames if name != "self")
        else:
            self._reads, self._sets = block_variables(body, (*code.co_varnames, *code.co_cellvars))

    def input(self, frame: FrameType) -> Any:
        return _main_value(local_values(frame, self._reads))

    def output(self, frame: FrameType) -> Any:
        return _main_value(local_values(frame, self._sets))


@functools.lru_cache(maxsize=1024)
def _block(name: str, code: CodeType, file: str, number: int) -> Block:
    return Block(name, code, number)


def block_at(name: str, frame: FrameType) -> Block:
    # Equal code may stand in two files.
    return _block(name, frame.f_code, frame.f_code.co_filename, frame.f_lineno)


def _holds_secret(name: str, value: Any) -> bool:
    texts = [(path, leaf) for path, leaf in leaves(value) if isinstance(leaf, str | bytes)]
    return any([holds_secret((name, *path), text) for path, text in texts]) and not holds_array(value)  # noqa: C419


def _main_value(variables: dict[str, Any]) -> Any:
    """The variables that hold arrays or images or, if none does, plain data. Several make a dict, as keywords do."""
    data = {name: one for name, one in variables.items() if type(one).__module__ == "builtins" or is_array(one)}
    data = {name: one for name, one in data.items() if not callable(one) and not _holds_secret(name, one)}
    chosen = {name: one for name, one in data.items() if any(is_array(leaf) for _, leaf in leaves(one))} or data
    return next(iter(chosen.values())) if len(chosen) == 1 else chosen or None
