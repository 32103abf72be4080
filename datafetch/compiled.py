"""Prefer the compiled copies of the modules that run for every op, where the install could make them.

They stand in a folder named after their sources, so that an edited source is never shadowed by an old copy.
`setup.py` reads this file too, so it imports nothing else of the package.
"""

from __future__ import annotations

import os
import zlib
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).parent
MODULES = (
    "records/tape",
    *(f"tap/{name}" for name in ("fetch", "looks", "plan", "recorder", "sources", "trail")),
    *(f"values/{name}" for name in ("arrays", "describe", "glance", "native", "outline", "statistics", "walk")),
)


def sources_of(module: str) -> list[Path]:
    """The one to compile first, then what it includes."""
    candidates = [ROOT / f"{module}{suffix}" for suffix in (".pyx", ".py", ".pxd", ".h")]
    return [path for path in candidates if path.exists()] + sorted(ROOT.glob(f"{module}_*.pxi"))


def folder_name() -> str:
    sources = b"".join(path.read_bytes() for module in MODULES for path in sources_of(module))
    return f"_built_{zlib.crc32(sources):08x}"


@cache
def folder_in_use() -> Path | None:
    """All of the copies or none, since they call into each other."""
    if os.environ.get("DATAFETCH_PURE_PYTHON", "0") not in ("", "0"):
        return None
    folder = ROOT / folder_name()
    return folder if all((folder / f"{module}{EXTENSION_SUFFIXES[0]}").exists() for module in MODULES) else None


def search_first(package: str) -> list[str]:
    folder = folder_in_use()
    return [str(folder / package)] if folder else []
