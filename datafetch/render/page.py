"""A capture as HTML that needs no script, no kernel and no network."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from datafetch.records.selection import Selection
from datafetch.render import words
from datafetch.render.journeys import Builder
from datafetch.render.results import section_of
from datafetch.render.steps import NUMERIC, sheets
from datafetch.render.table import EMPTY

# With the tables and the markup, this keeps a page under 5 MB.
_TILE_BYTES = 3_600_000
OPEN_SAMPLES, MOST_SAMPLES = 3, 16


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("datafetch.render", "templates")
    options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    environment = jinja2.Environment(loader=loader, autoescape=True, **options)  # type: ignore[arg-type]
    environment.filters["plain"] = words.safe
    return environment


def capture_html(
    selection: Selection,
    *,
    whole_page: bool = False,
    tokenizer: Any = None,
    samples: int | None = None,
    results: Sequence[Any] = (),
    profile: Any = None,
) -> str:
    if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
        raise TypeError(f"tokenizer= needs a decode(ids) method, which a {type(tokenizer).__name__} does not have.")
    totals = selection.totals()
    journeys = [
        Builder(_TILE_BYTES // len(totals), samples or MOST_SAMPLES, tokenizer).journeys(selection.records, key, total)
        for key, total in totals.items()
    ]
    return (
        _templates()
        .get_template("page.html" if whole_page else "view.html")
        .render(
            loaders=list(zip(sheets(totals), journeys, strict=True)),
            numeric=NUMERIC,
            notes=selection.notes() if totals else [EMPTY],
            open_samples=samples or OPEN_SAMPLES,
            sections=list(map(section_of, results)),
            profile=section_of(profile) if profile and profile.ops else None,
        )
    )


def result_html(result: Any, *, whole_page: bool = False) -> str:
    template = _templates().get_template("page.html" if whole_page else "view.html")
    return template.render(loaders=[], notes=[], profile=None, sections=[section_of(result)])


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def display(html: str, text: str) -> None:
    sys.modules["IPython"].display.display({"text/html": html, "text/plain": text}, raw=True)
