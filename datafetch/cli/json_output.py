"""Keep stdout for JSON alone."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send stdout to stderr. The file descriptor is redirected too, which covers workers, programs and C code."""
    sys.stdout.flush()
    real, saved = sys.stdout, os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        real.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_json(node: Any) -> None:
    print(json.dumps(node, allow_nan=False), flush=True)
