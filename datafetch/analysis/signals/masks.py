"""The masks of a sample or batch that began as class ids."""

from __future__ import annotations

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.values.roles import Kind, are_ids, are_scaled_ids
from datafetch.values.walk import Path


def mask_histories(trace: SampleTrace) -> dict[Path, list[FieldVersion]]:
    """The versions of each such mask, from the first that was a picture. Soft masks are left out."""
    found = {}
    for path, final in trace.of_kind(Kind.MASK).items():
        history = final.history()
        start = next((at for at, version in enumerate(history) if version.is_picture), None)
        levels = None if start is None else history[start].levels
        if levels and (are_ids(levels) or are_scaled_ids(levels)):
            found[path] = history[start:]
    return found
