"""The masks of a sample or batch that began as class ids."""

from __future__ import annotations

import numpy as np

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.analysis.signals.images.relations import channel_count
from datafetch.values.fields.roles import Kind, are_ids, are_scaled_ids
from datafetch.values.walk import Path

VOID = 255


def mask_histories(trace: SampleTrace) -> dict[Path, list[FieldVersion]]:
    """The versions of each such mask, from the first that was a picture. Soft masks are left out."""
    found = {}
    for path, final in trace.of_kind(Kind.MASK).items():
        history = final.history()
        start = _start(history)
        levels = None if start is None else history[start].levels
        if levels and (are_ids(levels) or are_scaled_ids(levels)) and not _is_a_flow(final, levels):
            found[path] = _since_painted(history[start:])
    return found


def _is_a_flow(final: FieldVersion, levels: frozenset[float]) -> bool:
    """Whether whole numbers are displacements: signed, or pairs that stay floats. One negative id marks a void."""
    are_pairs = channel_count(final.sample_shape) == 2 and final.is_float and not levels <= {0, 1, VOID}
    return are_pairs or sum(level < 0 for level in levels) > 1


def without_void(states: list[np.ndarray]) -> list[np.ndarray]:
    """The states of one mask, with 0 in the place of an ignore index. Beside a few ids, 255 would drown them all."""
    # `to_tensor` divides the ids by 255.
    states = [np.rint(one * VOID) if ((one > 0) & (one < 1)).any() and one.max() <= 1 else one for one in states]
    highest = [one.max(where=one != VOID, initial=0) for one in states]
    has_void = max(highest, default=0) < VOID // 2
    # A mask of only 0 and 255 has no ignore index, unless it had other ids than 1 before.
    return [
        np.where((one < 0) | (one == VOID), 0, one) if has_void and (own or max(highest) > 1) else one
        for one, own in zip(states, highest, strict=True)
    ]


def _start(history: list[FieldVersion]) -> int | None:
    """Where the mask begins. Before any op sees it, statements may make it of a photo or of colours."""
    start: int | None = None
    for at, version in enumerate(history):
        if not version.is_picture:
            continue
        first = None if start is None else history[start]
        # A colour for each class is decoded by steps that look like anything but a relabelling.
        is_decoded = first and _has_colours(first) and not _has_colours(version) and not first.whole
        if (
            first is None
            or not (first.levels or first.whole)
            or (is_decoded and history[at - 1].levels == first.levels)
        ):
            start = at
        if version.whole or not version.step.is_statement:
            break
    return start


def _since_painted(history: list[FieldVersion]) -> list[FieldVersion]:
    """Ids that a statement writes into a sound mask, object by object, are the mask's own."""
    start = 0
    for at, version in enumerate(history[1:], 1):
        before, ids = history[at - 1].levels, history[start].levels
        if version.is_written and are_ids(version.levels) and before and ids and before <= ids:
            start = at
    return history[start:]


def _has_colours(version: FieldVersion) -> bool:
    return channel_count(version.sample_shape) >= 3
