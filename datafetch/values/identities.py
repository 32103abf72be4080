"""Know a stream's samples again, which have no index. Journals hold these numbers, so they must not change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from datafetch.values.arrays import is_array, is_tensor
from datafetch.values.fingerprints import strided_fingerprint
from datafetch.values.statistics import text_fingerprint
from datafetch.values.walk import leaves

# The fields that may name a sample. The first two are WebDataset's, whose keys can recur in other shards.
_NAMES = ("__url__", "__key__", "id", "idx", "index", "uid", "uuid", "key", "path", "file", "filename", "url")
NAMED, _HALF = 1 << 63, 0xFFFFFFFF


def identity_of(sample: Any) -> int:
    """A hash of the sample's content. If it has a name, the top bit is set, and the upper half is a hash of that.

    The name outlasts augmentation, and the content tells apart the samples that share a name.
    """
    names = [_name(sample[key]) for key in _NAMES if key in sample] if isinstance(sample, dict) else []
    content = strided_fingerprint(sample)
    return (text_fingerprint(ascii(names)) | NAMED) & ~_HALF | content & _HALF if any(names) else content & ~NAMED


def _name(value: Any) -> str:
    is_single = isinstance(value, str | int | np.integer) or (is_tensor(value) and value.is_cpu and not value.ndim)
    return str(value.item() if is_tensor(value) else value) if is_single else ""


def identities_of(items: Iterable[Any], are_samples: bool) -> list[int]:
    """Those of what a stream has given. Where the loader does not batch, the stream may have."""
    return list(map(identity_of, items)) if are_samples else [one for item in items for one in identities_of_rows(item)]


def identities_of_rows(batch: Any) -> list[int]:
    """The identity of each sample of what has been collated already, or its own if it is no batch."""
    found = leaves(batch)
    sizes = {len(leaf) if getattr(leaf, "ndim", 0) or isinstance(leaf, list) else None for _, leaf in found}
    if (
        len(sizes) != 1
        or None in sizes
        or not any(is_array(leaf) and getattr(leaf, "ndim", 0) > 1 for _, leaf in found)
    ):
        return [identity_of(batch)]
    keys = [path[0] if len(path) == 1 and isinstance(batch, Mapping) else at for at, (path, _) in enumerate(found)]
    rows = zip(*(leaf for _, leaf in found), strict=True)
    return [identity_of(dict(zip(keys, row, strict=True))) for row in rows]
