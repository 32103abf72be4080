"""Decide what each field of a sample is: an image, a mask, boxes, a label, tokens, a waveform or something else.

The checks and the pictures both ask here, and nothing else reads meaning into a field's name. Type, shape, dtype and
values come first: a name only chooses among the roles that they allow, and only by its whole words.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from datafetch.values.walk import Path, name_of

ROLES = ("image", "mask", "boxes", "label", "tokens", "waveform", "other")

# Two axes of at least this length make a plane that can be looked at as a picture.
_SHORTEST_SIDE = 8
# A plane with more levels than this could as well be a second image, so it is a mask only if its name says so.
_MOST_UNNAMED_CLASSES = 12
# Class ids that `to_tensor` has divided by 255 are recognised up to this id. Higher ones look like grey levels.
_HIGHEST_SCALED_ID = 63
# Sizes, spacings and a 4×4 affine have no more numbers than this.
_LARGEST_DETAIL = 16
# An unnamed row of whole numbers that is longer than this is more likely token ids than features.
_LONGEST_ID_ROW = 8
# The fewest samples of a waveform that is named as one, and of one that is not. Feature rows are mostly shorter.
_SHORTEST_NAMED_WAVE, _SHORTEST_WAVE = 33, 1000
_LOWEST_RATE, _HIGHEST_RATE = 4000, 400_000


class Kind(enum.Enum):
    """What a field is. The kinds after `OTHER` are cases of that role which some check or picture treats specially."""

    IMAGE = "image"
    MASK = "mask"
    BOXES = "boxes"
    LABEL = "label"
    TOKENS = "tokens"
    WAVEFORM = "waveform"
    OTHER = "other"
    KEYPOINTS = "keypoints"
    SPECTROGRAM = "spectrogram"
    TEXT = "text"
    ATTENTION = "attention"  # says which tokens are real, or which may see each other
    POSITIONS = "positions"  # a number for each token that is no token id, such as its position or segment
    DETAIL = "detail"  # a size, a spacing or another fact about a neighbouring field
    METADATA = "metadata"  # travels with the sample, but is not meant for the model

    @property
    def role(self) -> str:
        """The public name, which is one of `ROLES`."""
        return self.value if self.value in ROLES else "other"


class Values(enum.Enum):
    """What a field's numbers look like, as far as that bears on its role."""

    UNKNOWN = enum.auto()
    SOME_CLASSES = enum.auto()  # so few whole numbers that they must be class ids
    MANY_CLASSES = enum.auto()  # class ids, or the grey levels of a plain picture
    CONTINUOUS = enum.auto()
    ONE_HOT = enum.auto()
    IGNORED = enum.auto()  # the lowest is an index that losses ignore
    CORNERS = enum.auto()  # rows of x1, y1, x2, y2


class Traits(NamedTuple):
    """All that the decision reads of one field of one sample."""

    path: Path
    type: str
    shape: tuple[int, ...]  # without the batch axis; empty for what is no array
    dtype: str
    values: Values = Values.UNKNOWN
    origin: int | None = None  # fields that were made from the same loaded field share this number
    given: str | None = None  # the role that the user gave it


# Names


def _vocabulary(**nouns: str) -> dict[str, str]:
    return {word: noun for noun, words in nouns.items() for word in words.split()}


# Each word that says something of a field, and the noun that it stands for.
_NOUNS = _vocabulary(
    image="image img pixel photo picture frame video rgb view volume",
    mask="mask seg segmentation segmap segm",
    label="label target y class cls category annotation annot gt",
    boxes="box bbox",
    keypoints="keypoint landmark point kpt",
    tokens="token id",
    waveform="wav wave waveform audio signal speech",
    spectrogram="spec spectrogram spectrum mel melspec logmel mfcc fbank stft",
    dense="depth heat heatmap weight dist distance flow logit score",
    features="input feature feat x embedding",
    detail="size shape dim hw resolution spacing affine offset span pad padding coord coordinate factor length scale",
    metadata="meta metadata metainfo",
)
_INPUT_NOUNS = ("image", "waveform", "spectrogram", "features")
# Words that say how a field is held and not what it is, as in `label.data` or `pixel_values`.
_FILLERS = frozenset({"data", "array", "tensor", "value", "values", "map", "maps", "dict", "list"})
_NUMBERINGS = ("id", "idx", "index")
_IDENTIFIERS = (*_NUMBERINGS, "name", "path", "file", "filename", "filepath", "split", "url", "key", "uid", "uuid")
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """The whole words of a name, in lower case. `gtBoxes_2d` gives gt, boxes, 2 and d."""
    return tuple(word.lower() for word in _WORD.findall(name))


def has_word(name: str, words: Collection[str]) -> bool:
    """Whether a name holds one of `words`, which are singular, as a whole word or as its plural."""
    return any(form in words for word in words_of(name) for form in _singulars(word))


def _singulars(word: str) -> tuple[str, ...]:
    """The word itself, and each word that it may be the plural of."""
    endings = (("s", ""), ("xes", "x"), ("sses", "ss"), ("ches", "ch"), ("ies", "y"), ("ices", "ex"))
    return (word, *(word.removesuffix(plural) + singular for plural, singular in endings if word.endswith(plural)))


def _noun_of(word: str) -> str | None:
    return next((_NOUNS[form] for form in _singulars(word) if form in _NOUNS), None)


class _Name(NamedTuple):
    """What a path's words say. English puts the thing last: an `image_mask` is a mask, and a `mask_size` a size."""

    text: str  # the keys, without list positions
    own: str  # the last key that says anything
    noun: str | None  # that key's last known word
    last: str | None  # the noun of its very last word, or of the word before `id` in `class_id`
    in_metadata: bool
    in_details: bool


@lru_cache(maxsize=4096)
def _read(path: Path) -> _Name:
    keys = [key for key in path if isinstance(key, str)]
    while len(keys) > 1 and _FILLERS.issuperset(words_of(keys[-1])):
        keys.pop()
    own, outer = keys[-1] if keys else "", ".".join(keys[:-1])
    words = [word for word in words_of(own) if word not in _FILLERS and not word.isdigit()]
    if len(words) > 1 and has_word(words[-1], _NUMBERINGS) and _noun_of(words[-2]) in ("label", "mask"):
        words.pop()
    nouns = [_noun_of(word) for word in words]
    return _Name(
        ".".join(keys),
        own,
        next(filter(None, reversed(nouns)), None),
        nouns[-1] if nouns else None,
        any(_noun_of(word) == "metadata" for word in words_of(outer)),
        has_word(outer, ("info", "transform")) or has_word(" ".join(words[-1:]), ("info", "transform")),
    )


def is_additive_mask(path: Path, size: int) -> bool:
    """Whether an array is named as a mask or bias that is added to attention scores, and so may hold -inf."""
    name = _read(path)
    return size > 1 and has_word(" ".join(words_of(name.own)[-1:]), ("mask", "bias", "attn"))


@lru_cache(maxsize=4096)
def is_bookkeeping(path: Path, is_array: bool) -> bool:
    """Whether a field names, labels or describes a sample, so that two copies of the sample may differ in it."""
    name = _read(path)
    is_identifier = not is_array and has_word(name.own, _IDENTIFIERS)
    is_target = any(has_word(key, ("label", "target")) for key in path if isinstance(key, str))
    return name.in_metadata or name.last == "metadata" or is_identifier or is_target


def is_sample_rate(name: str, value: object) -> bool:
    """Whether a field or attribute gives the rate of audio, as `sampling_rate=16000` does."""
    is_audible = isinstance(value, int | float) and _LOWEST_RATE <= value <= _HIGHEST_RATE
    return is_audible and (has_word(name, ("sr", "rate", "samplerate", "fs")) or words_of(name) == ("new", "freq"))


def is_called(path: Path, name: str) -> bool:
    """Whether `name`, a key of `roles=`, means the field at `path`: by its whole name, or by its last keys."""
    keys = ".".join(key for key in path if isinstance(key, str))
    return name == name_of(path) or (bool(name) and f".{keys}".endswith(f".{name}"))


# Shapes and values


def is_planar(shape: Sequence[int]) -> bool:
    """Whether an array has two axes that are long enough to be a picture's height and width."""
    return len(shape) >= 2 and sorted(shape)[-2] >= _SHORTEST_SIDE


def are_ids(levels: Collection[float] | None) -> bool:
    """Whether the distinct numbers of a field are known, and all whole."""
    return levels is not None and all(float(level).is_integer() for level in levels)


def are_scaled_ids(levels: Collection[float]) -> bool:
    """Whether they are a few small class ids, and perhaps 255 for void, that were divided by 255."""
    ids = [level * 255 for level in levels if level not in (0, 1)]
    are_small = all(0 < one <= _HIGHEST_SCALED_ID + 0.5 and abs(one - round(one)) < 1e-3 for one in ids)
    return 0 < len(ids) <= _MOST_UNNAMED_CLASSES and are_small


def values_of_plane(levels: Collection[float] | None) -> Values:
    """Classify a plane by its distinct numbers, which are `None` where it has too many to list."""
    if not levels or not (are_ids(levels) or are_scaled_ids(levels)):
        return Values.CONTINUOUS
    return Values.SOME_CLASSES if len(levels) <= _MOST_UNNAMED_CLASSES else Values.MANY_CLASSES


def values_of_row(low: float | None, high: float | None, total: float) -> Values:
    """Classify what is no plane by its minimum, maximum and sum."""
    if (low, high) == (0, 1) and math.isclose(total, 1, abs_tol=1e-3):
        return Values.ONE_HOT
    return Values.IGNORED if low == -100 or low == high == -1 else Values.UNKNOWN


# The decision


class Reading(NamedTuple):
    """What the fields of one sample were taken for."""

    kinds: dict[Path, Kind]
    model_input: Path | None  # the array that the model most likely gets
    class_label: Path | None  # the single number, name or one-hot row that most likely says the sample's class
    guessed: frozenset[Path]  # masks and labels that nothing but their values or their place speaks for


@lru_cache(maxsize=256)
def read_sample(fields: tuple[Traits, ...]) -> Reading:
    """Decide the kind of each field. Most samples of a dataset have equal traits, so the answers are cached."""
    kinds = {field.path: Kind(field.given) if field.given else _kind_alone(field) for field in fields}
    guessed = _kinds_by_neighbours(fields, kinds)
    kinds |= guessed
    labels = [field for field in fields if kinds[field.path] is Kind.LABEL and _is_one_class(field)]
    label = min(labels, key=lambda field: not field.given, default=None)
    return Reading(kinds, _model_input(fields, kinds), label.path if label else None, frozenset(guessed))


def _kind_alone(field: Traits) -> Kind:
    name, size = _read(field.path), math.prod(field.shape)
    if kind := {"Mask": Kind.MASK, "BoundingBoxes": Kind.BOXES, "KeyPoints": Kind.KEYPOINTS}.get(field.type):
        return kind
    is_large = is_planar(field.shape)
    if name.in_metadata or (not is_large and "metadata" in (name.last, name.noun if size == 1 else None)):
        return Kind.METADATA
    is_small = size <= _LARGEST_DETAIL or _is_whole(field)
    if not is_large and is_small and (name.in_details or name.noun == "detail"):
        return Kind.DETAIL
    if field.type == "str" or field.dtype == "str":
        return Kind.LABEL if name.last == "label" else Kind.TEXT
    if not field.shape or field.shape == (1,):
        return Kind.LABEL if name.last == "label" else Kind.OTHER
    if name.noun == "boxes" and len(field.shape) <= 2 and 4 <= field.shape[-1] <= 6:
        return Kind.BOXES
    if name.noun == "keypoints" and field.shape[-1] in (2, 3):
        return Kind.KEYPOINTS
    if has_word(name.own, ("attention", "attn")) and name.noun in (None, "mask"):
        return Kind.ATTENTION
    is_picture = is_large or field.type.startswith("PIL") or len(field.shape) > 2
    return _kind_of_picture(field, name) if is_picture else _kind_of_row(field, name)


def _kind_of_picture(field: Traits, name: _Name) -> Kind:
    shape = field.shape
    has_classes = field.values in (Values.SOME_CLASSES, Values.MANY_CLASSES)
    is_colour = len(shape) == 3 and 3 in (shape[0], shape[2])
    # Unlike `image_mask`, `mask_image` has the wrong word last, so there the values must agree.
    is_called_mask = name.noun in ("mask", "label") or (
        name.noun == "image" and has_word(name.own, ("mask", "label", "seg", "segmentation"))
    )
    if has_classes and is_called_mask:
        return Kind.MASK
    if name.noun == "mask" and not (is_colour and field.values is Values.CONTINUOUS):
        return Kind.MASK
    if name.noun == "label" and field.values is Values.UNKNOWN and _is_whole(field) and not is_colour:
        return Kind.MASK
    if field.type.startswith("PIL") or field.type in ("Image", "Video"):
        return Kind.IMAGE
    is_one_plane = len(shape) == 2 or (len(shape) == 3 and shape[0] == 1)
    if is_one_plane and not _is_whole(field) and (name.noun == "spectrogram" or has_word(name.own, ("feature",))):
        return Kind.SPECTROGRAM if name.noun == "spectrogram" else Kind.OTHER
    if len(shape) > 2 or name.noun == "image" or field.dtype.startswith("uint"):
        return Kind.IMAGE
    if name.noun == "label":
        return Kind.LABEL
    return Kind.TOKENS if _is_whole(field) and name.noun == "tokens" else Kind.OTHER


def _kind_of_row(field: Traits, name: _Name) -> Kind:
    """For an array with one axis, or with two of which one is short."""
    length, is_whole = max(field.shape), _is_whole(field)
    if name.noun == "label" and (is_whole or length < _SHORTEST_WAVE):
        return Kind.LABEL
    if is_whole and (name.noun == "mask" or has_word(name.own, ("position", "type", "segment"))):
        return Kind.POSITIONS
    if is_whole and name.noun == "tokens":
        return Kind.TOKENS
    has_few_channels = len(field.shape) == 1 or min(field.shape) <= 2
    is_called_sound = name.noun == "waveform" or field.dtype == "int16"
    if has_few_channels and is_called_sound and length >= _SHORTEST_NAMED_WAVE:
        return Kind.WAVEFORM
    if has_few_channels and not is_whole and length >= _SHORTEST_WAVE and not has_word(name.own, ("feature",)):
        return Kind.WAVEFORM
    if len(field.shape) == 2 and name.noun == "image":
        return Kind.IMAGE
    is_id_row = is_whole and len(field.shape) == 1 and length > _LONGEST_ID_ROW and field.values is not Values.ONE_HOT
    return Kind.TOKENS if is_id_row and field.dtype != "bool" else Kind.OTHER


def _kinds_by_neighbours(fields: tuple[Traits, ...], kinds: dict[Path, Kind]) -> dict[Path, Kind]:
    """Masks, boxes and labels that have no telling name, but stand beside an image or where a label would."""
    planes = [
        field
        for field in fields
        if is_planar(field.shape) and kinds[field.path] in (Kind.IMAGE, Kind.SPECTROGRAM, Kind.OTHER)
    ]
    image = min(planes, key=_rank_as_image, default=None)
    found = {}
    for field in fields:
        name = _read(field.path)
        if field.given or field is image:
            continue
        if image and field in planes:
            is_view = field.origin is not None and field.origin == image.origin
            is_palette = field.type == "PIL P" and field.values is Values.MANY_CLASSES
            if (field.values is Values.SOME_CLASSES or is_palette) and name.noun is None and not is_view:
                found[field.path] = Kind.MASK
        elif image and field.values is Values.CORNERS and name.noun in (None, "label"):
            found[field.path] = Kind.BOXES
        elif _stands_as_label(field, fields) and (_is_one_class(field) or field.values is Values.IGNORED):
            found[field.path] = Kind.LABEL
    return found


def _rank_as_image(field: Traits) -> tuple[bool, ...]:
    is_named = _read(field.path).noun in _INPUT_NOUNS
    return field.given != "image", not is_named, field.values is Values.SOME_CLASSES


def _stands_as_label(field: Traits, fields: tuple[Traits, ...]) -> bool:
    """Whether it is second in a tuple, last behind arrays, or first before a text."""
    if field.path == (1,):
        return not (field.type == "str" and len(fields) == 2 and not fields[0].shape and fields[0].type != "str")
    is_last = field is fields[-1] and all(math.prod(one.shape) > 1 for one in fields[:-1])
    is_first = field is fields[0] and len(fields) == 2 and fields[1].type == "str"
    return len(fields) > 1 and len(field.path) == 1 and isinstance(field.path[0], int) and (is_last or is_first)


def _is_one_class(field: Traits) -> bool:
    is_number = math.prod(field.shape) == 1 and (bool(field.dtype) or field.type in ("int", "float", "bool"))
    return field.type == "str" or is_number or (len(field.shape) == 1 and field.values is Values.ONE_HOT)


def _is_whole(field: Traits) -> bool:
    return field.dtype.startswith(("int", "uint", "bool"))


def _model_input(fields: tuple[Traits, ...], kinds: dict[Path, Kind]) -> Path | None:
    """The array that the user or its name marks as an input, or else the first one that is no target."""

    def rank(field: Traits) -> tuple[bool, ...]:
        kind, name = kinds[field.path], _read(field.path)
        is_target = kind in (Kind.MASK, Kind.LABEL, Kind.BOXES, Kind.KEYPOINTS, Kind.ATTENTION, Kind.POSITIONS)
        is_target |= not field.given and has_word(name.text, ("label", "target", "y"))
        is_named = name.noun in _INPUT_NOUNS or has_word(name.text, ("input",))
        return is_target, field.given not in ("image", "tokens", "waveform"), not is_named

    arrays = [
        field
        for field in fields
        if field.shape
        and field.dtype.startswith(("int", "uint", "bool", "float", "bfloat", "complex"))
        and kinds[field.path] not in (Kind.METADATA, Kind.DETAIL)
    ]
    return min(arrays, key=rank).path if arrays else None
