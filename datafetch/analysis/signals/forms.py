"""The type and shape of a field, in words."""

from __future__ import annotations

from datafetch.analysis.checks.wording import shape_text
from datafetch.records.entry import Entry
from datafetch.values.summary import Field

# A library may put a whole tensor into an error's message.
_LONGEST_ERROR = 300


def type_of(field: Field) -> str:
    """`Tensor with 3 axes`, `PIL RGB` or `a number`."""
    kind = "a number" if field.type in ("int", "float", "bool") else field.type
    return f"{kind} with {len(field.shape)} axes" if field.dtype and field.shape and "PIL" not in kind else kind


def form_of(field: Field) -> str:
    """`Tensor 3×224×224`, or the type of what has no shape."""
    return f"{field.type} {shape_text(field.shape)}" if field.dtype and field.shape else type_of(field)


def error_of(entry: Entry) -> str:
    """The first line of an entry's error, as a sentence."""
    text = (entry.error or "").strip().splitlines()[0][:_LONGEST_ERROR]
    return text if text.endswith(".") else f"{text}."
