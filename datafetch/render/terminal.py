"""Print with rich, without ever letting it read users' text as markup."""

from __future__ import annotations

import io
import shutil
from typing import Any

from rich.console import Console
from rich.text import Text

_ASCII = str.maketrans({"×": "x", "µ": "u", "·": ".", "─": "-", "…": "~"})


def console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, **options)


def show(result: Any, *, stderr: bool = False) -> None:
    # A `file:line` that is wider than the terminal stays whole.
    console(stderr=stderr).print(result, crop=False)


def encodable(text: Text, encoding: str) -> Text:
    """Replace what a stream that is not UTF-8 cannot take, character for character, so that columns stay aligned."""
    if not encoding.startswith("utf"):
        text = text.copy()
        text.plain = text.plain.translate(_ASCII).encode(encoding, "replace").decode(encoding)
    return text


def as_text(result: Any) -> str:
    file = io.StringIO()
    console(file=file, width=shutil.get_terminal_size().columns, color_system=None, force_jupyter=False).print(
        result, crop=False
    )
    return file.getvalue().rstrip("\n")


def as_html(result: Any) -> str:
    recorder = console(file=io.StringIO(), width=110, record=True, force_jupyter=False)
    recorder.print(result)
    return recorder.export_html(inline_styles=True, code_format='<pre style="overflow-x:auto">{code}</pre>')
