"""Word and send messages from inside a run, without ever ending it."""

from __future__ import annotations

import logging
import warnings


def warn(message: str) -> None:
    try:
        # No line of ours would tell the user anything.
        warnings.warn_explicit(message, RuntimeWarning, "datafetch", 0, "datafetch")
    except RuntimeWarning:
        # Warnings are errors in this program.
        logging.getLogger("datafetch").warning(message)


def reason_for(error: BaseException) -> str:
    """An exception's type and message, within a bound, even if its `__str__` raises."""
    try:
        return f"{type(error).__name__}: {error}"[:2000]
    except Exception:
        return type(error).__name__


def printable(text: str) -> str:
    """The text with its control characters written out, so that a file's name cannot command a terminal."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in text)
