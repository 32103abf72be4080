"""Ask `values.fields.roles` what the fields of a value are, telling it what their lineage shows.

A mask that was interpolated no longer looks like one, so a field is judged by its values as they were loaded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from datafetch.analysis.lineage.tracer import Fields
from datafetch.analysis.lineage.versions import FieldVersion, names_in
from datafetch.values.fields.roles import (
    Reading,
    Traits,
    Values,
    is_called,
    is_planar,
    read_sample,
    values_of_plane,
    values_of_row,
)

# Types that say what a field is, and that a conversion to a plain tensor loses.
_TELLING_TYPES = ("Mask", "PIL P")


def mark_given_roles(fields: Fields, roles: Mapping[str, str]) -> None:
    """Put the user's roles on the final fields that they name, and on the earlier versions of those alone."""
    # A name that no final field has may be one under which a field was loaded.
    former = {name: role for name, role in roles.items() if not any(is_called(path, name) for path in fields)}
    users = Counter(version for final in set(fields.values()) for version in final.lineage())
    for path, final in fields.items():
        own = [version for version in final.lineage() if version is final or users[version] == 1]
        paths = [version.field.path for version in own if names_in(version.field.path)]
        named = [role for name, role in roles.items() if is_called(path, name)]
        named += [role for name, role in former.items() if any(is_called(one, name) for one in paths)]
        for version in own if named else ():
            if version.is_batch == final.is_batch:
                version.given_role = named[0]


def read_fields(fields: Fields) -> Reading:
    """What each of the fields of one value is."""
    origins = {path: _origin(version) for path, version in fields.items() if is_planar(version.sample_shape)}
    all_origins = list(origins.values())
    traits = []
    for path, version in fields.items():
        field, origin = version.field, origins.get(path)
        kind, number = field.type, None
        if origin is None:
            values = _values_of_row(version, beside_a_plane=bool(origins))
        else:
            # A mask that was computed from the image is judged as it is now.
            is_derived = all_origins.count(origin) > 1 and origin.levels is None
            values, number = _values_of_plane(version if is_derived else origin), all_origins.index(origin)
            kind = origin.field.type if origin.field.type in _TELLING_TYPES and all_origins.count(origin) == 1 else kind
        traits.append(Traits(path, kind, version.sample_shape, field.dtype or "", values, number, version.given_role))
    return read_sample(tuple(traits))


def _origin(version: FieldVersion) -> FieldVersion:
    """The earliest version that was a plane, or that showed class ids before any op saw it.

    Statements may make a mask of something else, as by thresholding a JPEG.
    """
    planes = [one for one in version.lineage() if is_planar(one.sample_shape)]
    if not planes[-1].step.is_statement:
        return planes[-1]
    for one in reversed(planes):
        if one.whole or (one.has_known_levels and one.levels and len(one.levels) > 1 and not one.is_made_up):
            return one
    return planes[-1]


def _values_of_plane(version: FieldVersion) -> Values:
    return values_of_plane(version.levels) if version.has_known_levels else Values.UNKNOWN


def _values_of_row(version: FieldVersion, *, beside_a_plane: bool) -> Values:
    field, shape = version.field, version.shape
    if beside_a_plane and len(shape) == 2 and shape[1] == 4 and not version.is_batch and (field.min or 0) >= 0:
        rows = version.numbers
        if rows is not None and (rows[:, 2:] > rows[:, :2]).all() and rows.max() > 1:
            return Values.CORNERS
    return values_of_row(field.min, field.max, (field.mean or 0) * field.size) if shape else Values.UNKNOWN
