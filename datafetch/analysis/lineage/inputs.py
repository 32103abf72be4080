"""Choose, among the arrays that a statement read, the one that its result carries on."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.values.fields.roles import is_planar
from datafetch.values.summary import Field
from datafetch.values.walk import Path

# An array with no more numbers than this is a size, a box or a constant for each channel, unless the result is too.
_LARGEST_PARAMETER = 4
# A row of this length may become a plane, as a waveform becomes a spectrogram. A shorter one only says what to draw.
_SHORTEST_SIGNAL = 256


class ReadValue(NamedTuple):
    """A field of a variable that a statement read. Its `path` begins with the variable's name."""

    path: Path
    version: FieldVersion
    is_index: bool = False  # it stood between square brackets only
    is_result: bool = False  # an op or a function that the statement called gave it


def main_input(
    path: Path, version: FieldVersion, inputs: Sequence[ReadValue], taken: Collection[FieldVersion]
) -> FieldVersion | None:
    """The parent of the field that was bound at `path`. `taken` are those of the statement's other results."""
    new = version.field
    if new.size <= 1:
        # A number may be an index or a size as well as the source, so only its name can vouch for it.
        return next((one.version for one in inputs if one.path == path and one.version.field.size == 1), None)
    fitting = [one for one in inputs if _may_become(one, path, version)]
    if len(fitting) <= 1:
        return fitting[0].version if fitting else None
    return max(fitting, key=lambda one: _likelihood(one, path, new, one.version in taken)).version


def _may_become(one: ReadValue, path: Path, version: FieldVersion) -> bool:
    old, new = one.version.field, version.field
    # A blank canvas gives nothing to what is drawn on it.
    if old.size <= 1 or (old.std == 0 and new.std and not (old.nan or old.inf or new.nan or new.inf)):
        return False
    if one.path == path:
        return True
    if version.is_batch and not one.version.is_batch:
        return True
    if is_planar(version.sample_shape):
        return is_planar(old.shape or ()) or old.size >= min(new.size, _SHORTEST_SIGNAL)
    return not one.is_index and (old.size > _LARGEST_PARAMETER or new.size <= _LARGEST_PARAMETER**2)


def _likelihood(one: ReadValue, path: Path, new: Field, is_taken: bool) -> tuple[float, ...]:
    """Signs that `new` was made from an input, the surest first."""
    old, is_same_variable = one.version.field, one.path == path
    name = _last_name(path)
    return (
        old.fingerprint == new.fingerprint,
        is_same_variable and not one.version.is_made_up,
        name is not None and name == _last_name(one.path),
        not one.version.is_made_up,
        not one.is_index and (old.dtype != "bool" or new.dtype == "bool"),
        not is_taken,
        old.shape == new.shape,
        old.size == new.size,
        len(old.shape or ()) == len(new.shape or ()),
        (old.distinct is None) == (new.distinct is None),
        one.is_result,
        old.dtype == new.dtype,
    )


def _last_name(path: Path) -> str | None:
    return next((key for key in reversed(path) if key and isinstance(key, str)), None)
