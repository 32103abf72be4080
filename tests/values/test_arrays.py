import io
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from datafetch.recording.decoding import DecodeTimer
from datafetch.values.arrays import is_lazy
from tests.values.strategies import only

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


def encoded(kind, **options):
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {kind}")
    file = io.BytesIO()
    PHOTO.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_lazy_image_stays_lazy_and_its_decoding_is_timed(kind):
    image, times = Image.open(io.BytesIO(encoded(kind))), []
    field = only(image)
    assert is_lazy(image)
    DecodeTimer(times.append).watch([image])
    assert only(np.asarray(image))[2:] == field[2:]
    assert len(times) == 1
    assert not is_lazy(image)


def test_another_frame_of_a_webp_is_lazy_again():
    image = Image.open(io.BytesIO(encoded("WEBP", save_all=True, append_images=[PHOTO.rotate(90)])))
    image.load()
    image.seek(1)
    assert is_lazy(image)
    image.load()
    assert not is_lazy(image)


@pytest.mark.parametrize("archive", ["zip", "tar"])
def test_an_image_in_an_archive_is_read_from_there(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("a.png")
    with zipfile.ZipFile("zip", "w", zipfile.ZIP_DEFLATED) as zipped, tarfile.open("tar", "w") as tarred:
        zipped.write("a.png")
        tarred.add("a.png")
    Image.new("RGB", PHOTO.size).save("a.png")  # another file under the member's name
    with zipfile.ZipFile("zip") as zipped, tarfile.open("tar") as tarred:
        image = Image.open(zipped.open("a.png") if archive == "zip" else tarred.extractfile("a.png"))
        assert only(image) == only(PHOTO)
        assert is_lazy(image)
        assert image.tobytes() == PHOTO.tobytes()
