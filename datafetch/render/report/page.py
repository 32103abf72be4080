"""A capture as HTML that needs no script, no kernel and no network."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from datafetch.analysis.checks.findings import Findings
from datafetch.analysis.checks.wording import loader_name
from datafetch.analysis.profile.profile import Profile
from datafetch.records.selection import Selection
from datafetch.render import words
from datafetch.render.outline import outlines
from datafetch.render.report.tiles import GridBuilder
from datafetch.render.results import roles_text, section_of
from datafetch.render.table.content import sheets
from datafetch.render.table.field_lines import NUMERIC
from datafetch.render.table.layout import EMPTY
from datafetch.render.timeline import timeline_charts
from datafetch.render.tokens import token_view, with_shares

# With the tables and the markup, this keeps a page under 5 MB.
_TILE_BYTES = 3_600_000
OPEN_SAMPLES, MOST_SAMPLES = 3, 16
# The tiles of so many samples are more than a page has room for.
_MOST_IN_FULL = 2000


@cache
def _template(whole_page: bool) -> jinja2.Template:
    loader = jinja2.PackageLoader("datafetch.render", "templates")
    options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    environment = jinja2.Environment(loader=loader, autoescape=True, **options)  # type: ignore[arg-type]
    environment.filters["plain"] = words.safe
    return environment.get_template("page.html" if whole_page else "view.html")


def capture_html(
    selection: Selection,
    findings: Findings,
    profile: Profile,
    *,
    roles: Mapping[str, str],
    whole_page: bool = False,
    samples: int | None = None,
    full: bool = False,
) -> str:
    """The notes, the findings, and each loader's table and tiles: as a page, or as a fragment for a notebook."""
    by_loader, loaders = outlines(selection), []
    most_samples = samples or (_MOST_IN_FULL if full else MOST_SAMPLES)
    for sheet, (key, outline) in zip(sheets(by_loader, full=full), by_loader.items(), strict=True):
        tokens, vocabularies = token_view(selection, key, roles, full=full), selection.store.run.vocabularies_of(key)
        builder = GridBuilder(_TILE_BYTES // len(by_loader), most_samples, vocabularies, full=full)
        of_fields = findings.roles.get(loader_name(*key)) if key[1] is not None else None
        taken_for = f"Fields were taken for: {roles_text(of_fields)}." if of_fields else ""
        grid = builder.grid(selection, key, outline, sheet.with_values, roles)
        loaders.append((with_shares(sheet, tokens), grid, taken_for, tokens))
    notes = selection.notes() if by_loader else [EMPTY]
    # The page has the capture's notes at its top, and the roles above each table.
    own_notes = [note for note in findings.notes if note not in notes]
    shown = Findings(findings, findings.skipped, own_notes, judged=findings.judged, remedies=findings._remedies)
    return _template(whole_page).render(
        loaders=loaders,
        numeric=NUMERIC,
        notes=notes,
        timeline=timeline_charts(selection, findings),
        open_samples=samples or OPEN_SAMPLES,
        sections=[section_of(shown)] if findings or whole_page else [],
        profile=section_of(profile) if profile.ops else None,
    )


def result_html(result: Any, *, whole_page: bool = False) -> str:
    return _template(whole_page).render(
        loaders=[], notes=[], timeline=None, profile=None, sections=[section_of(result)]
    )


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def display(html: str, text: str) -> None:
    sys.modules["IPython"].display.display({"text/html": html, "text/plain": text}, raw=True)
