import re

import numpy as np
import pytest
import torch
from rich.cells import cell_len
from torch.utils.data import DataLoader
from torchvision import transforms as T

import datafetch
from tests.render.test_page import PHOTO, distance, pictures
from tests.support import Items, printed


class Brighten:
    def __call__(self, image):
        gain = 2
        image = image * gain
        return image + 1


class Inline(Items):
    def __getitem__(self, index):
        image = PHOTO.copy()
        top = index % 2
        image = image[top : top + 96]
        if index % 4 == 0:
            image = image[:, ::-1].copy()
        for _ in range(100):
            image[0, 0] += 1
        image = self.transform(image)
        image = image.double()
        return image, index


@pytest.fixture(scope="module")
def capture():
    return datafetch.peek(DataLoader(Inline(range(8), T.Compose([T.ToTensor(), Brighten()])), 8))


def headings(table):
    """The rows of steps, with their indentation and without places, effects and times."""
    rows = [row for row in table.splitlines()[4:] if re.search(r"\d (µs|ms|s)$", row)]
    return [re.match(r" *\S.*?(?=  |$)", re.sub(r"\w+\.py:\d+  ", "", row))[0] for row in rows]


def row_with(table, text, below=0):
    rows = table.splitlines()
    return next(rows[at + below] for at, row in enumerate(rows) if text in row)


def test_statements_ops_and_bodies_stand_in_running_order(capture):
    table = printed(capture)
    assert headings(table) == [
        "image = PHOTO.copy()",
        "image = image[top : top + 96]",
        "image = image[:, ::-1].copy()",
        "image[0, 0] += 1",
        "load_sample",
        "image = self.transform(image)",
        " ToTensor",
        " Brighten",
        "  image = image * gain",
        "  return image + 1",
        "image = image.double()",
        "per_sample_transform",
        "collate",
    ]
    assert row_with(table, "top + 96]", 1).split()[:4] == ["image", "·", "96×128×3", "·"]
    assert row_with(table, "double()", 1).split()[:4] == ["image", "·", "·", "float64"]
    assert "ran in 2 of 8" in row_with(table, "::-1")
    assert "×100" in row_with(table, "+= 1")
    assert "Folded: 5 statements that changed no array, image or text." in table
    assert len(table.splitlines()) <= 40


@pytest.mark.parametrize("width", [50, 80, 120, 200])
def test_any_width(capture, width):
    table = printed(capture, width)
    assert max(map(cell_len, table.splitlines())) <= width
    assert f"test_lines.py:{Inline.__getitem__.__code__.co_firstlineno + 1}  image = PH" in table


def test_full_folds_nothing(capture, capsys):
    capture.show(full=True)
    table = capsys.readouterr().out
    assert "top = index % 2" in table
    assert "gain = 2" in table
    assert "Folded" not in table


def test_a_saved_capture_shows_the_same(capture, tmp_path):
    capture.save(tmp_path / "a.db")
    assert printed(datafetch.load(tmp_path / "a.db")) == printed(capture)


def test_the_report_has_a_picture_for_each_statement(capture):
    html = capture._repr_html_()
    names = re.findall(r'<img src="[^"]+" alt="([^"]+)"', html)
    assert names[:3] == ["image = PHOTO.copy()", "image = image[top : top + 96]", "image = image[:, ::-1].copy()"]
    assert distance(pictures(html, re.escape(names[2]))[0], PHOTO[:96, ::-1]) < 6
    assert html.count("did not run") == 6


def test_a_record_names_its_line(capture):
    record = capture.select(op="image[0, 0] += 1").lines[0]
    assert re.match(r"train #0 test_lines.py:\d+ `image\[0, 0\] \+= 1` ×100: ndarray 96×128×3 uint8", repr(record))


def test_diff_ignores_lines(capture):
    loader = DataLoader(Inline(range(8), T.Compose([T.ToTensor(), Brighten()])), 8)
    assert not capture.diff(datafetch.peek(loader, lines=False))


def test_source_text_stays_text(tmp_path):
    source = tmp_path / "odd.py"
    source.write_text('def load(value):\n    text = "[red]<b>\x1b[2J" + str(value)\n    return len(text)\n')
    names = {}
    exec(compile(source.read_text(), source, "exec"), names)
    capture = datafetch.peek(Items([1], names["load"]))
    for shown in (printed(capture), printed(capture.lines[0], 200), printed(capture.profile(), 200)):
        assert "\x1b" not in shown
    assert 'text = "[red]<b>\\x1b[2J"' in printed(capture)
    assert "[red]&lt;b&gt;" in capture._repr_html_()
    assert "[red]<b>" not in capture._repr_html_()


def test_a_statement_that_raised_is_shown():
    class Fails(Items):
        def __getitem__(self, index):
            size = 1 // (index - 2)
            return torch.ones(2) * size

    assert "raised in 1" in row_with(printed(datafetch.scan(Fails(range(4)))), "size = 1 //")


def scaled(values, rounds):
    for _ in range(rounds):
        values = values * 2
    return values


def test_a_helper_stands_under_each_of_its_callers():
    class Twice(Items):
        def __getitem__(self, index):
            left = scaled(np.ones(3), 10)
            right = scaled(np.ones(5), 12)
            return left, right

    table = printed(datafetch.peek(Twice(range(2))))
    assert ("×10" in row_with(table, "left =", 1), "1024" in row_with(table, "left =", 2)) == (True, True)
    assert ("×12" in row_with(table, "right =", 1), "4096" in row_with(table, "right =", 2)) == (True, True)


def test_helpers_are_folded_where_the_table_would_be_long(tmp_path):
    source = tmp_path / "long.py"
    helper = "def helper(x):\n" + "    x = x + 1\n" * 30 + "    return x\n"
    source.write_text(helper + "def load(x):\n    y = helper(x)\n    y = -y\n    return y\n")
    names = {}
    exec(compile(source.read_text(), source, "exec"), names)
    table = printed(datafetch.peek(Items([np.zeros(3)], names["load"])))
    assert "31 steps inside others" in " ".join(table.split())
    assert "30" in row_with(table, "y = helper(x)", 1)


def test_a_block_and_a_stream():
    class Blocks(torch.utils.data.IterableDataset):
        def __iter__(self):
            for index in range(4):
                image = torch.ones(3) * index
                with datafetch.op("scale"):
                    image = image + 1
                    image = image * 2
                yield image - 1

    found = [heading.strip() for heading in headings(printed(datafetch.peek(DataLoader(Blocks(), 4))))]
    wanted = ["image = torch.ones(3) * index", "image = image + 1", "image = image * 2", "yield image - 1"]
    assert [heading for heading in found if heading in wanted] == wanted
    assert [heading for heading in found[: found.index(wanted[1])] if "scale" in heading]
