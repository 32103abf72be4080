"""Warn without ever ending the run."""

from __future__ import annotations

import logging
import warnings


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        # Warnings are errors in this program.
        logging.getLogger("datafetch").warning(message)
