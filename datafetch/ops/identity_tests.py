"""Find what the user's code tests with `is`. An observed op would fail `type(op) is Flip`, and so change the run."""

from __future__ import annotations

import dis
from types import FunctionType
from typing import Any

from datafetch.ops.subclass import per_class
from datafetch.values.packages import is_user_code
from datafetch.values.reach import attributes_of


def compared_in(function: FunctionType) -> set[int]:
    """The ids of the globals, and of their attributes, that stand on the right of an `is` in a function."""
    found: set[int] = set()
    codes = [function.__code__] if is_user_code(function.__module__) else []
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, type(code))]
        latest: Any = None
        for one in dis.get_instructions(code):
            # An observed op does pass `op.__class__ is Flip`, so a class counts only where `type` is used.
            if one.opname == "IS_OP" and callable(latest) and ("type" in code.co_names or not isinstance(latest, type)):
                found.add(id(latest))
            elif one.opname == "LOAD_GLOBAL":
                latest = function.__globals__.get(one.argval)
            elif one.opname != "EXTENDED_ARG":
                latest = attributes_of(latest).get(one.argval) if one.opname == "LOAD_ATTR" else None
    return found


@per_class
def compared_by(cls: type) -> set[int]:
    """The same for all methods of a class."""
    methods = (item for base in cls.__mro__ for item in vars(base).values() if type(item) is FunctionType)
    return set[int]().union(*map(compared_in, methods))
