"""The files of the demo: crops of scikit-image's photos, and the code that loads them."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data as bundled

# These ship inside scikit-image; its other photos would be downloaded.
_PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")


def write_photos(root: Path, per_class: int = 24) -> None:
    """JPEG crops of several sizes, in a folder for each photo."""
    generator = np.random.default_rng(0)
    for label, name in enumerate(_PHOTOS):
        photo = getattr(bundled, name)()
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            width = int(generator.integers(240, 321))
            top, left = (
                int(generator.integers(size - crop)) for size, crop in zip(photo.shape, (240, width), strict=False)
            )
            path = root / name / f"{label * per_class + number:04}.jpg"
            Image.fromarray(photo[top : top + 240, left : left + width]).save(path, quality=90)


def write_code(root: Path) -> str:
    """Put the pipeline beside the photos, where it counts as the user's own code. Returns it as a target."""
    return f"{shutil.copy(Path(__file__).with_name('demo_data.py'), root / 'photos.py')}:Photos"


def spoil(root: Path) -> None:
    """Plant the demo's fault: one blank photo."""
    Image.new("RGB", (240, 240)).save(root / "coffee" / "0057.jpg")
