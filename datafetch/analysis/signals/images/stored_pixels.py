"""The pixels that an image file holds, to compare with what the dataset made of them."""

from __future__ import annotations

import warnings

import numpy as np
from PIL import Image

from datafetch.analysis.lineage.traces import SampleTrace
from datafetch.analysis.lineage.versions import FieldVersion
from datafetch.interrupts import faults

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM")
# A larger picture, such as a slide or a satellite scene, is read by regions, and decoding all of it would take long.
_MOST_PIXELS = 1 << 25


def file_of(sample: SampleTrace, loaded: FieldVersion) -> str | None:
    """The one file that a field was loaded from, if that is plain."""
    files = loaded.files or sample.files
    return files[0] if len(files) == 1 else None


def stored_pixels(file: str, modes: tuple[str, ...]) -> np.ndarray | None:
    """The numbers of an image file as they are stored, if Pillow reads it in a mode that starts with one of these.

    Only a scan may ask: any other capture may come from another machine, where the name meant another file.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            is_wanted = image.mode.startswith(modes) and image.width * image.height <= _MOST_PIXELS
            return np.asarray(image) if is_wanted else None
    except faults():
        return None  # it is no image, or a broken one, which the dataset's own reading shows
