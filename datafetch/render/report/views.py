"""Choose how to show a sample or a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from datafetch.records.vocabulary import Vocabulary
from datafetch.render import words
from datafetch.render.report import pictures, plots
from datafetch.render.report.box_formats import settled_formats, with_formats
from datafetch.render.report.normalisations import Norms
from datafetch.render.report.parts import Drawable, Drawing, parts_of
from datafetch.render.report.pictures import Picture
from datafetch.values.fields.roles import Kind
from datafetch.values.walk import Path, is_vector, leaves

_SHEET_ITEMS, _SHEET_SIDE = 16, 96
_LONGEST_TEXT = 400


class SampleView(NamedTuple):
    """One of: an image, line plots, a table, rows of tokens, or text."""

    image: str = ""
    plots: tuple[plots.Plot, ...] = ()
    table: list[list[str]] | None = None
    tokens: list[list[plots.Token]] | None = None
    text: str = ""
    captions: tuple[str, ...] = ()


def main_part(parts: list[Drawable]) -> Drawable | None:
    """The field that a tile shows without being opened."""
    drawn = (part for part in parts if part.drawing < Drawing.BOXES)
    return min(drawn, key=lambda part: (part.kind is Kind.LABEL, part.drawing), default=None)


def view_of(
    part: Drawable, siblings: list[Drawable], norms: dict[Path, Norms], vocabularies: Sequence[Vocabulary]
) -> SampleView | None:
    """The view of one field of a sample. Masks and boxes among its `siblings` are drawn over an image."""
    if picture := _picture(part, siblings, norms, pictures.SIDE):
        return SampleView(image=picture.uri(), captions=picture.captions)
    if part.drawing == Drawing.LINES:
        return _waves(part)
    if part.drawing == Drawing.TOKENS:
        return SampleView(tokens=plots.token_rows(part, siblings, vocabularies))
    if part.drawing in (Drawing.TABLE, Drawing.BOXES):
        return SampleView(table=plots.small_table(part.numbers))
    return _text(part) if part.drawing == Drawing.TEXT else None


def _waves(part: Drawable) -> SampleView:
    lines = plots.line_plots(part.numbers)
    return SampleView(plots=tuple(lines), captions=tuple({line.caption for line in lines} - {""}))


def _text(part: Drawable) -> SampleView:
    text = "\n".join(map(words.safe, [part.leaf[: _LONGEST_TEXT + 1]] if isinstance(part.leaf, str) else part.leaf[:8]))
    return SampleView(text=text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def _picture(part: Drawable, siblings: list[Drawable], norms: dict[Path, Norms], side: int) -> Picture | None:
    masks, boxes = ([one for one in siblings if one.drawing == way] for way in (Drawing.MASK, Drawing.BOXES))
    if part.drawing == Drawing.IMAGE:
        return pictures.picture_of(part, norms.get(part.path, ()), masks, boxes, side)
    if part.drawing == Drawing.FRAMES:
        return pictures.frames_picture(part, norms.get(part.path, ()), masks, side)
    if part.drawing == Drawing.MASK:
        return pictures.mask_picture(part, side)
    return pictures.heat_map(part, side) if part.drawing == Drawing.HEAT_MAP else None


def batch_views(
    batch: Any, size: int, kinds: dict[Path, Kind], norms: dict[Path, Norms], vocabularies: Sequence[Vocabulary]
) -> dict[Path, SampleView]:
    """A view for each field, the main one first. Pictures become contact sheets."""
    found = leaves(batch)
    size = _batch_size(found, size)
    items = [parts_of(_sample(found, kinds, at, size)) for at in range(min(size, _SHEET_ITEMS))]
    formats = settled_formats(items)
    items = [with_formats(item, formats) for item in items]
    first = items[0] if items else []
    stacked_parts = parts_of((path, leaf, kinds.get(path, Kind.OTHER)) for path, leaf in found)
    main, whole = main_part(first), {part.path: part for part in stacked_parts}
    item_norms = {_without_item(path): applied for path, applied in norms.items()} | norms
    views: dict[Path, SampleView] = {}
    for part in sorted(first, key=lambda part: part is not main)[:6]:
        drawn = (
            _picture(one, item, item_norms, _SHEET_SIDE) for item in items for one in item if one.path == part.path
        )
        if tiles := list(filter(None, drawn)):
            sheet = pictures.contact_sheet(tiles, 8, [f"the first {len(tiles)} of {size}"] if len(tiles) < size else [])
            views[part.path] = SampleView(image=sheet.uri(), captions=sheet.captions)
        elif (stacked := whole.get(part.path)) and (
            view := _stacked(stacked, part.drawing, list(whole.values()), vocabularies)
        ):
            views[part.path] = view
    return views


def _stacked(
    part: Drawable, drawing: Drawing, siblings: list[Drawable], vocabularies: Sequence[Vocabulary]
) -> SampleView | None:
    """The view of a batch's field that is no picture. `drawing` is that of one sample of it."""
    if drawing == Drawing.TEXT:
        return _text(part)
    if not part.numbers.size:
        return None
    rows = part._replace(numbers=part.numbers.reshape(-1, part.numbers.shape[-1]))
    if drawing == Drawing.TOKENS:
        return SampleView(tokens=plots.token_rows(part if part.numbers.ndim == 2 else rows, siblings, vocabularies))
    if drawing == Drawing.LINES:
        return _waves(rows._replace(numbers=rows.numbers[:4]))
    return SampleView(table=plots.small_table(part.numbers, 16))


def _batch_size(found: list[tuple[Path, Any]], samples: int) -> int:
    """How many items the batch holds. Collation may drop samples, or make several patches of each."""
    listed = 1 + max((key for path, _ in found for key in path if isinstance(key, int)), default=0)
    sizes = [leaf.shape[0] for _, leaf in found if len(getattr(leaf, "shape", ())) > 0]
    return samples if samples in sizes or (samples and listed >= min(samples, 64)) or not sizes else int(sizes[0])


def _without_item(path: Path) -> Path:
    at = max((at for at, key in enumerate(path) if isinstance(key, int)), default=None)
    return path if at is None else (*path[:at], "*", *path[at + 1 :])


def _sample(found: list[tuple[Path, Any]], kinds: dict[Path, Kind], at: int, size: int) -> list[tuple[Path, Any, Kind]]:
    """The leaves of one sample, whether the batch stacks a field or keeps a list of them."""
    lengths: dict[Path, int] = {}
    for path, _ in found:
        for level, key in enumerate(path):
            if isinstance(key, int):
                lengths[path[:level]] = max(lengths.get(path[:level], 0), key + 1)
    item = []
    for path, leaf in found:
        kind = kinds.get(path, Kind.OTHER)
        rows = leaf.shape[0] if len(getattr(leaf, "shape", ())) else len(leaf) if is_vector(leaf) else None
        depth = max((depth for depth in range(len(path)) if lengths.get(path[:depth]) == min(size, 64)), default=None)
        # A pair of stacked fields looks like a list of two samples, so short outer lists are not taken for one.
        is_listed = depth is not None and (
            rows != size or size > 4 or (depth > 0 and len(getattr(leaf, "shape", ())) < 4)
        )
        if depth is not None and is_listed:
            item += [((*path[:depth], "*", *path[depth + 1 :]), leaf, kind)] if path[depth] == at else []
        elif rows == size:
            item.append((path, leaf[at], kind))
    return item
