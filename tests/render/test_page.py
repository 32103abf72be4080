import base64
import io
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from skimage import data as bundled
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import datafetch
from tests.support import Items
from tests.training import module_of

PHOTO = bundled.astronaut()[:256:2, 128:384:2]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def html_of(items, transform=None, batch_size=None, **options):
    dataset = Items(items, transform)
    return datafetch.peek(DataLoader(dataset, batch_size, **options) if batch_size else dataset)._repr_html_()


def pictures(html, name="per_sample_transform"):
    found = re.findall(rf'src="data:image/\w+;base64,([^"]+)" alt="{name}"', html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))).astype(int) for data in found]


def distance(one, other):
    return np.abs(one - other).mean()


GREY = PHOTO[..., 1]
CHW = torch.from_numpy(PHOTO.copy()).permute(2, 0, 1)


@pytest.mark.parametrize(
    ("value", "expected", "caption"),
    [
        (Image.fromarray(PHOTO), PHOTO, ""),
        (Image.fromarray(PHOTO).convert("CMYK"), PHOTO, ""),
        (PHOTO, PHOTO, ""),
        (CHW, PHOTO, ""),
        (CHW / 255, PHOTO, ""),
        (CHW.bfloat16(), PHOTO, "read as 0..255"),
        (CHW / 40 - 3, PHOTO, "rescaled from -3.."),
        (PHOTO.astype("uint16") * 257, PHOTO, "rescaled from 0.."),
        (np.dstack([PHOTO, np.full_like(GREY, 255)]), PHOTO, "as alpha"),
        (GREY, GREY[..., None], ""),
        (CHW[1:2] / 255, GREY[..., None], ""),
        (Image.fromarray(GREY.astype("uint16") * 16), GREY[..., None], "rescaled"),
    ],
)
def test_every_kind_of_image_is_drawn_true(value, expected, caption):
    html = html_of([value])
    assert distance(pictures(html)[0], expected) < 6
    assert caption in html


@pytest.mark.parametrize("library", ["torchvision", "twice", "two views", "albumentations"])
def test_normalisation_is_undone(library):
    photo = PHOTO // 3 + 60  # so dull that rescaling would give other colours
    ops = T.Compose([T.ToTensor(), T.Normalize(*IMAGENET), *[T.Normalize(0.5, 2)] * (library == "twice"), torch.clone])
    if library == "albumentations":
        normalize = pytest.importorskip("albumentations").Normalize()
        html = html_of([photo], lambda image: normalize(image=image)["image"].transpose(2, 0, 1), 1)
    else:
        html = html_of([photo], (lambda image: (ops(image), ops(image // 2))) if library == "two views" else ops, 1)
    assert distance(pictures(html)[0], photo) < 4
    assert np.abs(pictures(html, "collate")[0].mean((0, 1)) - photo.mean((0, 1))).max() < 3
    assert "Normalize undone" in html


def test_a_single_nan_pixel_is_marked():
    image = torch.zeros(3, 1024, 1024)
    image[1, 803, 205] = torch.nan
    marked = np.argwhere((pictures(html_of([image]))[0] == (255, 0, 255)).all(axis=2))
    assert marked.tolist() == [[100, 25]]


@pytest.mark.parametrize("batched", [False, True])
def test_masks_and_boxes_lie_over_their_image(batched):
    mask = torch.zeros(96, 96, dtype=torch.int64)
    mask[:48, :24] = 3
    boxes = tv_tensors.BoundingBoxes([[60, 60, 24, 24]], format="XYWH", canvas_size=(96, 96))
    sample = torch.zeros(3, 96, 96), {"masks": tv_tensors.Mask(mask), "boxes": boxes}
    html = html_of([sample] * 3, batch_size=3, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))
    picture, scale = (pictures(html, "collate")[0][:, 196:], 1) if batched else (pictures(html)[0], 4 / 3)

    def at(row, column):
        return picture[round(row * scale), round(column * scale)]

    assert at(20, 10).sum() > 100 > at(20, 40).sum()
    assert at(70, 60.5)[1] > 150 > at(72, 72)[1]


def test_a_mask_of_another_size_says_so():
    assert "but it is 64×64" in html_of([{"image": PHOTO, "mask": np.eye(64, dtype="uint8")}])


@pytest.mark.parametrize("shape", [(20, 32, 32), (1, 20, 32, 32), (20, 3, 32, 32), (3, 20, 32, 32), (20, 32, 32, 3)])
def test_volumes_and_clips_show_a_few_slices(shape):
    assert "slices 2, 7, 12, 17 of 20" in html_of([torch.rand(shape)])


def test_a_volume_with_a_mask_of_floats():
    html = html_of([{"image": torch.zeros(1, 20, 32, 32), "mask": torch.ones(1, 20, 32, 32)}])
    assert "could not be drawn" not in html
    assert pictures(html)[0][10, 10, 0] > 80


def test_a_tile_shows_the_features_and_not_the_label():
    assert "x: 40×3 float32</div>" in html_of([{"y": torch.tensor([1]), "x": torch.rand(40, 3)}])


def test_other_kinds_of_data():
    assert html_of([torch.rand(2, 4000)]).count('class="df-wave"') == 4
    assert "heat map of 0..1" in html_of([torch.eye(40)])
    row = html_of([torch.tensor([1.5, 2.25, 7])])
    assert "<td>2.25</td>" in row
    assert "histogram of 1.5..7" in row


def test_tokens_show_padding_ignored_labels_and_words(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "hello": 1, "<world>": 2}, "[PAD]"))
    sample = {"input_ids": [1, 2, 0, 0, 0], "attention_mask": [1, 1, 0, 0, 0], "labels": [-100, 2, -100, -100, -100]}
    datafetch.peek(Items([sample])).export(tmp_path / "a.html", tokenizer=tokenizer)
    html = (tmp_path / "a.html").read_text(encoding="utf-8")
    for shown in (">hello<", ">&lt;world&gt;<", ">pad ×3<", ">ignored ×1<", ">ignored ×3<"):
        assert shown in html


@given(
    arrays.arrays(
        st.sampled_from(["float32", "float64", "uint8", "uint16", "int64", "bool"]),
        st.lists(st.sampled_from([0, 1, 2, 3, 4, 9, 70]), max_size=4)
        .filter(lambda shape: shape.count(70) < 3)
        .map(tuple),
    ),
    st.sampled_from(["x", "image", "mask", "boxes", "input_ids", "audio"]),
    st.booleans(),
)
def test_any_array_can_be_drawn(array, name, beside_a_photo):
    sample = {name: array, **({"photo": PHOTO[:9, :9]} if beside_a_photo else {})}
    assert "could not be drawn" not in html_of(
        [sample] * 2, batch_size=2, collate_fn=lambda both: {key: np.stack([sample[key]] * 2) for key in sample}
    )


def test_a_large_peek_stays_small_and_says_what_it_left_out(tmp_path):
    def loader():
        ops = T.Compose([T.RandomHorizontalFlip(), *(T.Lambda(torch.rand_like) for _ in range(12))])
        return DataLoader(Items([torch.rand(3, 64, 64)] * 32, ops), 32)

    capture = datafetch.peek(module_of(train=loader(), val=loader(), test=loader(), predict=loader()))
    capture.export(tmp_path / "a.html")
    assert (tmp_path / "a.html").stat().st_size < 5_000_000
    assert (
        len(re.findall(r"Left out of this view: \d+ samples", (tmp_path / "a.html").read_text(encoding="utf-8"))) == 4
    )


def test_a_capture_without_values_says_so():
    loader = datafetch.wrap(DataLoader([PHOTO]))
    with loader.data_fetcher.enable("light"):
        list(loader)
    page = loader.data_fetcher.capture._repr_html_()
    assert ("No values were kept" in page, "value not kept" in page) == (True, False)
    assert "value not kept" in loader.data_fetcher.capture.select(index=0)._repr_html_()


def test_export_names_a_bad_path(tmp_path):
    capture = datafetch.peek(Items([1]))
    with pytest.raises(ValueError, match=r"Name a \.html file"):
        capture.export(tmp_path / "report.pdf")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        capture.export(tmp_path / "missing" / "report.html")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH, to open the report in a real browser")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def varied(photos):
    ops = v2.Compose([v2.RandomCrop(64), v2.RandomApply([v2.ColorJitter(0.3)]), *[v2.RandomInvert()] * 6, T.ToTensor()])
    text = {
        "<b>x</b>": "<script>document.title = 'run'</script><img src='x.png'>",
        "k" * 90: torch.rand(3),
        "input_ids": torch.arange(300),
    }
    others = [DataLoader([text] * 2, 2), DataLoader(Items([torch.zeros(500)], torch.log))]
    return datafetch.peek(module_of(train=DataLoader(ImageFolder(photos, ops), 8), val=others))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_report_in_a_browser(browser, varied, tmp_path, theme):
    varied.export(tmp_path / "report.html")
    page, requests = browser.new_page(viewport={"width": 900, "height": 700}, color_scheme=theme), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert not page.get_by_text("#7", exact=True).is_visible()
    page.get_by_text("5 more samples").click()
    assert page.get_by_text("#7", exact=True).is_visible()
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    widths = page.evaluate("Promise.all([...document.images].map(one => one.decode().then(() => one.naturalWidth)))")
    assert len(widths) > 80
    assert all(widths)
    assert (
        page.evaluate(
            "Math.max(...[...document.querySelectorAll('body *')].map(one => one.getBoundingClientRect().right))"
        )
        <= 900
    )
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert "<b>x</b>" in page.inner_text("body")
    assert (page.title(), page.locator("script").count()) == ("datafetch report", 0)
    ink = page.evaluate("getComputedStyle(document.querySelector('.df-name')).color")
    assert ink == ("rgb(0, 0, 0)" if theme == "light" else "rgb(255, 255, 255)")


def test_styles_stay_inside_the_view(browser, varied):
    host = "<table class='df-table'><tr><td>x</td></tr></table><p class='df-note'>y</p><img><summary>z</summary>"
    styles = """[...document.querySelectorAll('html, body, #host *')].map(one => getComputedStyle(one))
        .map(s => [s.font, s.color, s.margin, s.padding, s.display, s.opacity, s.boxSizing])"""
    page, seen = browser.new_page(), []
    for cell in ("", varied._repr_html_()):
        page.set_content(f"<div id='host'>{host}</div>{cell}")
        seen.append(page.evaluate(styles))
    assert seen[0] == seen[1]
