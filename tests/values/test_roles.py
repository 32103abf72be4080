import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

import datafetch
from datafetch.values.fields.roles import has_word, words_of
from tests.support import Items, printed


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gtBoxes_2d", "gt boxes 2 d"),
        ("RGBImage", "rgb image"),
        ("inputIDs", "input ids"),
        ("label2id", "label 2 id"),
        ("target.masks[0]", "target masks 0"),
        ("größe", "größe"),
        ("", ""),
    ],
)
def test_a_name_is_split_into_whole_words(name, words):
    assert words_of(name) == tuple(words.split())


def test_only_whole_words_and_their_plurals_match():
    wanted = ("meta", "box", "class", "category", "index")
    assert all(has_word(name, wanted) for name in ("img_metas", "gtBoxes", "classes", "categories", "indices"))
    assert not any(has_word(name, wanted) for name in ("metabolites", "inbox", "classifier", "reindexed"))


RANDOM = np.random.default_rng(0)
PHOTO = RANDOM.integers(0, 256, (32, 32, 3), dtype="uint8")
MASK = np.tri(32, dtype="uint8") * 4 + np.tri(32, k=-12, dtype="uint8") * 5
IDS = np.arange(100, 112)


def floats(*shape):
    return RANDOM.random(shape, dtype="float32")


@pytest.mark.parametrize(
    ("sample", "roles"),
    [
        ((PHOTO, 3), "image label"),
        ((PHOTO, MASK), "image mask"),
        ({"a": MASK, "b": PHOTO}, "mask image"),
        ({"masked_image": PHOTO, "imageMask": MASK, "mask_size": [32, 32]}, "image mask other"),
        ({"image": PHOTO, "mask_image": Image.fromarray(MASK), "mask": PHOTO[::-1]}, "image mask image"),
        (
            {"image": PHOTO, "depth_map": MASK.astype("float32"), "class_id": 2, "image_id": 7},
            "image other label other",
        ),
        ({"t1": {"data": floats(1, 32, 32)}, "label": {"data": MASK[None]}}, "image mask"),
        ((PHOTO, {"gtBoxes": floats(2, 4), "labels": np.arange(2), "inbox": floats(2, 4)}), "image boxes label other"),
        ((PHOTO, np.array([[2.0, 3, 20, 30]])), "image boxes"),
        (
            {"input_ids": IDS, "attention_mask": IDS > 0, "labels": IDS + 1, "position_ids": IDS - 100},
            "tokens other label other",
        ),
        ({"centroids": floats(12), "microwave": floats(64), "audio": floats(64)}, "other other waveform"),
        ((floats(16000), np.eye(3)[1]), "waveform label"),
        ((floats(40, 100), 1), "other label"),
    ],
)
def test_values_decide_first_and_whole_words_second(sample, roles):
    findings = datafetch.peek(Items([sample])).check()
    assert list(findings.to_dict()["roles"]["train"].values()) == roles.split()


@pytest.mark.parametrize(
    ("key", "number", "severity"),
    [
        ("metabolites", np.nan, "error"),
        ("meta_features", np.nan, "error"),
        ("img_metas", np.nan, "info"),
        ("masked_spectrogram", -np.inf, "error"),
        ("unbiased", -np.inf, "error"),
        ("attnBias", -np.inf, None),
    ],
)
def test_a_substring_of_a_key_excuses_no_nan_or_inf(key, number, severity):
    findings = datafetch.peek(DataLoader([{key: torch.tensor([0.5, 2, number])}])).check()
    assert [finding.severity for finding in findings] == [severity] * bool(severity)


def blurred(levels):
    """A capture in which an op interpolates a plane of so many levels, under a name that says nothing."""

    def resize(sample):
        return {"a": sample["a"], "b": F.interpolate(sample["b"][None], (23, 23), mode="bilinear")[0]}

    plane = (torch.arange(32 * 32).reshape(1, 32, 32) // 40 % levels * 2).float()
    return datafetch.peek(DataLoader(Items([{"a": torch.rand(3, 32, 32), "b": plane}] * 4, resize), 4))


@pytest.mark.parametrize(("levels", "guessed", "given"), [(20, "image", "mask"), (3, "mask", "image")])
def test_a_given_role_changes_the_checks_and_the_pictures_alike(levels, guessed, given, tmp_path):
    capture = blurred(levels)
    for role, roles in ((guessed, None), (given, {"b": given})):
        findings = capture.check(roles=roles)
        capture.export(tmp_path / "report.html", roles=roles)
        html = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert [finding.code for finding in findings] == ["mask-values"] * (role == "mask")
        assert ("b drawn over it" in html) == (role == "mask")
        said = "image (a), mask (b)" if role == "mask" else "image (a, b)"
        assert said in html
        assert said in printed(findings)


def test_a_role_may_name_a_position_or_the_field_as_it_was_loaded():
    capture = datafetch.peek(Items([{"a": PHOTO, "b": PHOTO[..., 0]}], lambda row: (row["a"], row["b"][::-1].copy())))
    for name in (1, "[1]", "b"):
        assert capture.check(roles={name: "mask"}).roles == {"train": {"[0]": "image", "[1]": "mask"}}


def test_a_bad_role_or_field_is_named():
    capture = datafetch.peek(Items([{"image": PHOTO, "target": {"masks": MASK}}]))
    assert capture.check(roles={"masks": "other"}).roles["train"]["target.masks"] == "other"
    for ask in (capture.check, capture.show):
        with pytest.raises(ValueError, match=r"Unknown role 'masc'\. Did you mean 'mask'"):
            ask(roles={"image": "masc"})
        with pytest.raises(ValueError, match=r"Unknown field 'imag'\. Did you mean 'image'"):
            ask(roles={"imag": "mask"})
        with pytest.raises(TypeError, match="takes a dict"):
            ask(roles=["mask"])
