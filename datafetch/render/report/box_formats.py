"""Settle on the format in which each field of boxes is drawn, by the same votes as the checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from datafetch.analysis.lineage.versions import names_in
from datafetch.analysis.signals.images.boxes import (
    BoxFormat,
    FormatVotes,
    box_rows,
    is_filler,
    named_order,
    stated_order,
)
from datafetch.render.report.parts import Drawable, Drawing, channels_last


def settled_formats(samples: Iterable[list[Drawable]]) -> dict[str, BoxFormat]:
    """The format of each field, by its keys. One sample's boxes often fit several formats, so all samples vote."""
    votes: dict[str, FormatVotes] = defaultdict(FormatVotes)
    for parts in samples:
        image = next((part for part in parts if part.drawing == Drawing.IMAGE), None)
        for part in parts if image else ():
            rows = box_rows(part.numbers) if part.drawing == Drawing.BOXES else None
            if image and rows is not None and len(rows := rows[~is_filler(rows)]):
                height, width = channels_last(image.numbers).shape[:2]
                votes[_keys(part)].add(rows, (width, height))
    return {keys: one.of_order(order) if (order := named_order(keys)) else one.best() for keys, one in votes.items()}


def with_formats(parts: list[Drawable], formats: Mapping[str, BoxFormat]) -> list[Drawable]:
    """The parts, with the format of those that are boxes. `BoundingBoxes` state their own."""
    return [
        part._replace(box_format=_format_of(part, formats)) if part.drawing == Drawing.BOXES else part for part in parts
    ]


def _format_of(part: Drawable, formats: Mapping[str, BoxFormat]) -> BoxFormat | None:
    return BoxFormat(order) if (order := stated_order(part.leaf)) else formats.get(_keys(part))


def _keys(part: Drawable) -> str:
    return ".".join(names_in(part.path))
