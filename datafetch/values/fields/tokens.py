"""Group the fields of a sample or batch into sequences: token ids, with the labels and masks that go with them.

Like `roles.py`, this reads only types, shapes, ranges and the whole words of names.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from datafetch.values.fields.roles import Kind, has_word, is_called, words_of
from datafetch.values.summary import Field
from datafetch.values.walk import Path

IGNORED = -100  # the label that torch's losses pass over by default
# An unnamed row of whole numbers that is shorter than this is more likely a size or a few categories.
_SHORTEST_UNNAMED = 6

_SOURCE = {"src", "source", "encoder", "enc"}
_TARGET = {"tgt", "trg", "target", "decoder", "dec", "label", "tag", "output"}
_TEXT = {"token", "input", "text", "x", "src", "source", "caption", "sentence", "seq", "sequence", "prompt", "query"}
_TEXT |= {"chosen", "rejected", "completion", "response", "answer", "question", "word", "char", "tgt", "trg"}
_LABELS = {"label", "target", "y", "tag"}
_LOSS = {"loss", "label", "completion", "assistant", "response", "answer", "train"}
_NOT_TEXT = {"type", "segment", "special", "offset", "size", "shape", "grid", "span", "index", "shift"}
_NOT_TEXT |= {"image", "pixel", "audio", "wav", "waveform", "box", "bbox", "class", "category", "cu"}
# A field with such a name counts tokens, and so do all fields in a dict with such a name.
_COUNTS = {"count", "num", "number", "total", "length", "len"}
# Words that say which part of a sequence a field is. The other words of its name say which sequence.
_PARTS = {"input", "id", "token", "attention", "attn", "mask", "label", "loss", "position", "pos", "padding", "pad"}


class _Part(enum.Enum):
    IDS = enum.auto()
    LABELS = enum.auto()
    ATTENTION = enum.auto()
    LOSS_MASK = enum.auto()
    POSITIONS = enum.auto()
    FLAGS = enum.auto()  # zeros and ones whose name does not say what they mean
    UNNAMED = enum.auto()


class TokenFields(NamedTuple):
    """The paths of the fields of one sequence, which all have one shape. A decoder's labels may stand alone."""

    ids: Path
    labels: Path | None = None
    attention: Path | None = None
    loss_mask: Path | None = None
    positions: Path | None = None
    flags: Path | None = None
    is_named: bool = False  # whether a name or the user says that these are tokens, and not only their type


def side_of(name: str) -> str | None:
    """Whether a name is of the "source" or the "target" of a translation, if it says so."""
    return "target" if has_word(name, _TARGET) else "source" if has_word(name, _SOURCE) else None


def key_of(path: Path) -> str:
    """The last key of a path that is a name."""
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def is_whole(field: Field) -> bool:
    return (field.dtype or "").startswith(("int", "uint"))


def token_fields(fields: Sequence[Field], is_batch: bool, roles: Mapping[str, str] | None = None) -> list[TokenFields]:
    """The sequences among some fields. `roles` are those that the user gave."""
    parts = {field.path: part for field in fields if (part := _part_of(field, is_batch, roles or {}))}
    shapes = {field.path: field.shape for field in fields}
    free, found = dict(parts), []

    def take(ids: Path, part: _Part) -> Path | None:
        fitting = [path for path in free if free[path] is part and shapes[path] == shapes[ids]]
        path = next((path for path in fitting if _belongs(path, ids, parts)), None)
        if path is not None:
            del free[path]
        return path

    # A decoder's ids come first, so that the labels are theirs even where the source is as long.
    for ids in sorted(parts, key=lambda path: (parts[path] is _Part.LABELS, not has_word(key_of(path), {"decoder"}))):
        part = free.get(ids)
        if part in (_Part.IDS, _Part.UNNAMED) or (part is _Part.LABELS and _may_stand_alone(ids, fields)):
            del free[ids]
            labels = ids if part is _Part.LABELS else take(ids, _Part.LABELS)
            if labels is None and part is _Part.UNNAMED:
                labels = take(ids, _Part.UNNAMED)
            masks = take(ids, _Part.ATTENTION), take(ids, _Part.LOSS_MASK), take(ids, _Part.POSITIONS)
            found.append(TokenFields(ids, labels, *masks, take(ids, _Part.FLAGS), part is not _Part.UNNAMED))
    return sorted(found, key=lambda one: list(shapes).index(one.ids))


def _part_of(field: Field, is_batch: bool, roles: Mapping[str, str]) -> _Part | None:
    shape = (field.shape or ())[is_batch:] if field.dtype and field.dtype != "str" else ()
    if not 1 <= len(shape) <= 2 or not shape[-1] or field.type.startswith("PIL"):
        return None
    given = next((role for name, role in roles.items() if is_called(field.path, name)), None)
    if given is not None:
        return {Kind.TOKENS.value: _Part.IDS, Kind.LABEL.value: _Part.LABELS}.get(given) if is_whole(field) else None
    name = key_of(field.path)
    if shape[-1] == 1 or any(isinstance(key, str) and has_word(key, _COUNTS) for key in field.path):
        return None
    part = _named_part(name)
    is_binary = field.min in (0, 1) and field.max in (0, 1)
    if part in (_Part.ATTENTION, _Part.LOSS_MASK, _Part.FLAGS):
        return part if is_binary or part is not _Part.FLAGS else None
    if part is _Part.UNNAMED and len(shape) == 1 and is_binary:
        return _Part.FLAGS
    if part is None or not is_whole(field):
        return None
    # Two axes are a picture's, unless the name is a tokenizer's own.
    if len(shape) == 2 and not (has_word(name, {"id", "token"}) or (part is _Part.LABELS and field.min == IGNORED)):
        return None
    if part is not _Part.UNNAMED:
        return part
    if field.min == IGNORED:
        return _Part.LABELS
    is_sound = field.dtype == "int16" and (field.min or 0) < IGNORED
    return part if shape[-1] >= _SHORTEST_UNNAMED and not is_sound and not name else None


@lru_cache(maxsize=4096)
def _named_part(name: str) -> _Part | None:
    # In a packed row, `seq_idx` numbers the samples.
    if has_word(name, _NOT_TEXT) or (has_word(name, {"seq", "sequence"}) and has_word(name, {"idx"})):
        return None
    if has_word(name, {"position", "pos"}) and has_word(name, {"id", "position"}) and not has_word(name, {"input"}):
        return _Part.POSITIONS
    if has_word(name, {"attention", "attn"}):
        return None if has_word(name, {"global"}) else _Part.ATTENTION
    if has_word(name, {"mask", "weight"}):
        return _Part.LOSS_MASK if has_word(name, _LOSS) else _Part.FLAGS
    if has_word(name, _LABELS) and not has_word(name, {"input"}):
        return _Part.LABELS
    return _Part.IDS if has_word(name, _TEXT) or name == "ids" else _Part.UNNAMED


def _belongs(path: Path, ids: Path, parts: Mapping[Path, _Part]) -> bool:
    """Whether a field goes with these ids: the rest of their names agree, or no other ids have a better claim."""
    if _stem(path) == _stem(ids):
        return True
    is_claimed = any(_stem(path) == _stem(other) for other, part in parts.items() if part is _Part.IDS)
    if parts[path] is _Part.LABELS and has_word(key_of(ids), {"decoder"}):
        return True
    return not is_claimed and side_of(key_of(ids)) != "source" and not (_stem(path)[1] and _stem(ids)[1])


@lru_cache(maxsize=4096)
def _stem(path: Path) -> tuple[Path, frozenset[str]]:
    """The container that a field is in, and the words that tell its sequence from others."""
    return path[:-1], frozenset(word for word in words_of(key_of(path[-1:])) if not has_word(word, _PARTS))


def _may_stand_alone(labels: Path, fields: Sequence[Field]) -> bool:
    """Whether labels with no ids of their shape are a decoder's tokens, and not the classes of boxes or a multi-hot."""
    field = next(one for one in fields if one.path == labels)
    has_boxes = any(has_word(key_of(one.path), {"box", "bbox"}) for one in fields)
    is_long = (field.shape or (0,))[-1] >= _SHORTEST_UNNAMED
    return not has_boxes and (field.max or 0) > 1 and (is_long or field.min == IGNORED)
