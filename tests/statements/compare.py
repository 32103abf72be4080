"""Run each of `programs` with its own code and with the rewritten one, and compare all that can be seen of that."""

import ast
import inspect
import itertools
import sys
import traceback

from datafetch.statements.rewrite import rewritten
from tests.statements import programs

# As coverage does, take a statement of several lines for its first.
FIRST_LINES = {
    line: node.lineno
    for node in ast.walk(ast.parse(inspect.getsource(programs)))
    if isinstance(node, ast.stmt) and not hasattr(node, "body") and not isinstance(node, ast.Match)
    for line in range(node.lineno, node.end_lineno + 1)
}


def behaviour(function, *args):
    """The result or the exception with its lines, and the steps from line to line that a trace function sees."""
    steps = {}

    def trace(frame, event, argument):
        if frame.f_code.co_filename != programs.__file__:
            return None
        if event == "line":
            steps.setdefault(frame.f_code.co_name, []).append(FIRST_LINES.get(frame.f_lineno, frame.f_lineno))
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        result = function(*args)
        result = list(result) if inspect.isgenerator(result) else result
    except Exception as error:
        result = repr(error), [(one.name, one.lineno) for one in traceback.extract_tb(error.__traceback__)[1:]]
    finally:
        sys.settrace(outer)
    return result, {name: [line for line, _ in itertools.groupby(lines)] for name, lines in steps.items()}


def differences(function):
    plain, traced = function.__code__, rewritten(function.__code__)
    found = []
    for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno", "co_flags", "co_freevars", "co_cellvars"):
        found += [name] if getattr(plain, name) != getattr(traced, name) else []
    found += ["co_varnames"] if sorted(plain.co_varnames) != sorted(traced.co_varnames) else []
    for n in range(5):
        runs = []
        for code in (plain, traced):
            try:
                function.__code__ = code
                runs.append(behaviour(function, *[programs.Derived()] * (function in programs.METHODS), n))
            finally:
                function.__code__ = plain
        found += [(n, *runs)] if runs[0] != runs[1] else []
    return found


if __name__ == "__main__":
    failed = {one.__name__: found for one in programs.FUNCTIONS + programs.METHODS if (found := differences(one))}
    sys.exit(str(failed) if failed else 0)
