"""Print errors for the command line, leaving credentials out, and datafetch's own frames out of tracebacks."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import datafetch
from datafetch.render.flags import spelt

_OURS = (str(Path(datafetch.__file__).parent), "<frozen ")


class EnoughBatches(SystemExit):
    """Ends the script as `sys.exit()` would, so its `finally` blocks run and `except Exception` lets it pass."""


class Refused(BaseException):
    """Carries the error about one of our options through the script, which must not take it for its own."""


def _without_ours(error: BaseException) -> traceback.TracebackException:
    whole = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = whole
    while part is not None:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OURS)]
        part = part.__cause__ or part.__context__
    return whole


def print_traceback(error: BaseException) -> None:
    _print(_without_ours(error))


def _print(trace: traceback.TracebackException) -> None:
    from datafetch.values.secrets import code_without_secrets, without_secrets

    for part in trace.format():
        place, newline, code = part.partition("\n")
        if place.lstrip(" |").startswith('File "'):
            part = place + newline + "\n".join(map(code_without_secrets, code.split("\n")))
        else:
            part = without_secrets(part)
        print(part, end="", file=sys.stderr)


def print_uncaught(error: BaseException) -> None:
    """Print the exception that ended a script, through the script's own `sys.excepthook` if it set one."""
    if sys.excepthook is sys.__excepthook__:
        print_traceback(error)
        return
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OURS):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)


def exit_code_of(command: Callable[[], int]) -> int:
    """Run a command. If it could not run, say why, and return 2."""
    try:
        return command()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print("datafetch: interrupted.", file=sys.stderr)
    except Exception as error:
        report(error)
    return 2


def report(error: Exception) -> None:
    """Print an error that datafetch raised on purpose as a message, and any other error with its traceback."""
    from datafetch.render.words import safe
    from datafetch.values.secrets import without_secrets

    frames = traceback.extract_tb(error.__traceback__)
    is_ours = frames[-1].filename.startswith(_OURS[0]) and not getattr(error, "__notes__", None)
    is_refusal = (frames[-1].line or "").startswith("raise") or isinstance(error, OSError)
    if is_ours and is_refusal:
        print("\n".join(map(safe, f"datafetch: {spelt(without_secrets(str(error)))}".splitlines())), file=sys.stderr)
    elif is_ours:
        _print(traceback.TracebackException.from_exception(error))
    else:
        print_traceback(error)
