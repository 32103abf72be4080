"""Word and send messages from inside a run, without ever ending it."""

from __future__ import annotations

import logging
import sys
import traceback
import warnings
from collections.abc import Sequence

from datafetch.frames import local_values
from datafetch.interrupts import faults, ignoring
from datafetch.values.secrets import holds_secret, is_secret_name, without_secrets

_LONGEST_REASON = 2000


def warn(message: str) -> None:
    try:
        # No line of ours would tell the user anything.
        warnings.warn_explicit(message, RuntimeWarning, "datafetch", 0, "datafetch")
    except RuntimeWarning:
        # Warnings are errors in this program.
        logging.getLogger("datafetch").warning(message)


def announce(code: str, message: str, stack: Sequence[str] = ()) -> None:
    """Print an incident at once. It is no warning, since a filter must neither hide it nor make it raise."""
    lines = [f"datafetch: {code}: {message}", *(f"  {frame}" for frame in stack)]
    # The program may have closed or removed its stderr.
    with ignoring(OSError, ValueError, AttributeError):
        sys.stderr.write("\n" + "".join(f"{printable(line)}\n" for line in lines))
        sys.stderr.flush()


def reason_for(error: BaseException) -> str:
    """An exception's type and message, within a bound and without credentials, even if its `__str__` raises."""
    try:
        # The message may quote a variable of the code that raised, with nothing around it to say what it is.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if names := list(filter(is_secret_name, frame.f_code.co_varnames)):
                for name, value in local_values(frame, names).items():
                    if isinstance(value, str):
                        holds_secret([name], value)
        return without_secrets(f"{type(error).__name__}: {error}"[: 2 * _LONGEST_REASON])[:_LONGEST_REASON]
    except faults():
        return type(error).__name__


def printable(text: str) -> str:
    """The text with its control characters written out, so that a file's name cannot command a terminal."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in text)
