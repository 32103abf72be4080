"""Warn without ever ending the run."""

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
