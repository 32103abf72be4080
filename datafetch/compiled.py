"""Load `_kernels.c`, the optional extension that sums an array or an image in one pass.

Where it was not built, fails to load or is turned off with `DATAFETCH_PURE_PYTHON=1`, NumPy does the same work.
"""

from __future__ import annotations

import importlib
import os
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def kernels() -> ModuleType | None:
    """The extension module, or `None` if NumPy is to do its work."""
    if os.environ.get("DATAFETCH_PURE_PYTHON", "0") not in ("", "0"):
        return None
    try:
        return importlib.import_module("datafetch._kernels")
    except ImportError:
        return None


def folder_in_use() -> Path | None:
    """The folder from which the extension was loaded, or `None` if it is not in use."""
    module = kernels()
    return Path(module.__file__).parent if module and module.__file__ else None
