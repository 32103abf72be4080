import io
import random
import re

import pytest
import torch
from rich.cells import cell_len
from rich.console import Console
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import datafetch
from tests.support import Items, printed


@pytest.fixture(scope="module")
def capture(photos):
    choice = T.RandomChoice([T.RandomInvert(1), T.Grayscale(3), T.RandomSolarize(128)])
    ops = [T.CenterCrop(32), T.RandomHorizontalFlip(1), choice, T.ToTensor(), T.Normalize(0.5, 0.5)]
    return datafetch.peek(DataLoader(ImageFolder(photos, T.Compose(ops)), 24))


def line_after(table, start):
    lines = table.splitlines()
    return next(lines[at + 1] for at, line in enumerate(lines) if line.strip().startswith(start)).split()


@pytest.mark.parametrize("width", [60, 80, 100, 120, 160])
def test_every_step_in_running_order_within_the_width(capture, width):
    table = printed(capture, width)
    assert max(map(cell_len, table.splitlines())) <= width
    names = ["load_sample", "CenterCrop", "RandomHorizontalFlip", "RandomChoice", "RandomInvert", "Grayscale"]
    names += ["RandomSolarize", "ToTensor", "Normalize", "per_sample_transform", "collate", "per_batch_transform"]
    assert [word for line in table.splitlines() for word in line.split()[:1] if word in names] == names
    for cell in ("24×3×32×32", "float32", "cpu", "0..255", "295 kB" if width >= 80 else "0..1"):
        assert cell in table
    assert "240×(" in table


def test_without_colour_what_an_op_left_alone_is_a_dot(capture):
    table = printed(capture)
    assert line_after(table, "RandomHorizontalFlip") == ["·"] * 7
    assert line_after(table, "Normalize")[:3] == ["·"] * 3
    assert line_after(table, "ToTensor")[:3] == ["Tensor", "3×32×32", "float32"]
    assert "fired 24 of 24" in table


@pytest.mark.parametrize("width", [80, 160])
def test_nan_and_inf_are_counted(width):
    capture = datafetch.peek(Items([torch.tensor([0.0, 0.0, -1.0])], torch.log))
    assert "1 NaN, 2 inf" in printed(capture, width)


@pytest.mark.parametrize("width", [80, 160])
def test_users_text_stays_text(width):
    sample = {"[red]x[/red]": "\x1b[2J:smile:", "a_long_key_" * 4: torch.ones(1), "猫": 1}
    table = printed(datafetch.peek(Items([sample])), width)
    assert "[red]x[/red]" in table
    assert "a_long_key_" * 4 in table
    assert "\\x1b[2J" in table
    assert "\x1b" not in table
    assert max(map(cell_len, table.splitlines())) <= width


def test_an_ascii_pipe(capture):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    Console(file=pipe, width=80).print(capture)
    assert b"24x3x32x32" in pipe.buffer.getvalue()


def test_a_long_list_of_targets_is_one_line():
    samples = [{"boxes": torch.ones(at + 1, 4)} for at in range(8)]
    assert "[*].boxes Tensor (1..8)×4" in " ".join(
        printed(datafetch.peek(DataLoader(samples, 8, collate_fn=list))).split()
    )


def test_an_empty_capture_says_what_to_do(capsys):
    datafetch.BaseDataFetcher().capture.show()
    assert "fetcher.enable()" in capsys.readouterr().out


def test_fields_that_do_not_change_are_folded(capsys):
    sample = {"image": torch.ones(3), "mask": torch.ones(2), "version": 1, "tag": "a", "none": None, "x": 0.0, "y": 2}
    capture = datafetch.peek(Items([sample], lambda one: one | {"image": -one["image"]}), lines=False)
    table = printed(capture)
    assert (table.count("  image "), table.count("  mask "), table.count("version")) == (3, 2, 0)
    assert "fields that did not change" in table
    capture.show(full=True)
    assert capsys.readouterr().out.count("version") == 3


def test_like_fields_share_a_line_unless_one_is_not_finite():
    columns = {f"column{at}": float("nan" if at == 20 else at) for at in range(40)}
    sample = columns | {"objects": [{"id": at, "box": torch.ones(4) * at} for at in range(3)]}
    table = printed(datafetch.peek([sample]), 120)
    assert [line.split()[:6] for line in table.splitlines() if "column21" in line] == [
        ["column21", "…", "column39", "float", "21..39", "30"]
    ]
    for text in ("column20 ", "1 NaN", "objects[*].box", "merged with like ones"):
        assert text in table


def _level(image):
    return 2


def double(image):
    return image * 2


def halve(image):
    return image / 2


class Choice:
    def __init__(self, name, apply):
        self.name, self.level, self.apply = name, _level, apply

    def __call__(self, image):
        return self.apply(image) if self.level(image) and random.random() < 0.5 else image


def test_ops_stand_under_the_container_that_called_them_and_private_helpers_are_folded(capsys):
    choices = T.RandomChoice([Choice("up", double), Choice("down", halve)])
    capture = datafetch.peek(DataLoader(Items([torch.ones(2)] * 32, choices), 32), lines=False)
    names = [line.split("  ")[1:3] for line in printed(capture).splitlines() if re.match("  (Choice| [dh_])", line)]
    assert [name[0] for name in names] == ["Choice (up)", " double", "Choice (down)", " halve"]
    assert "2 private helpers" in printed(capture)
    capture.show(full=True)
    assert "_level" in capsys.readouterr().out


def test_containers_are_folded_in_a_long_table_but_not_one_with_a_fault():
    def view(last):
        return T.RandomApply([*[T.Lambda(torch.exp), T.Lambda(torch.log)] * 4, last], 1)

    ops = T.Compose([*(view(T.Lambda(torch.abs)) for _ in range(5)), view(T.Lambda(torch.acos))])
    table = printed(datafetch.peek(Items([torch.tensor([0.5, 2.0])], ops), lines=False))
    assert len(table.splitlines()) < 75
    for text in ("steps inside others", "9 inside", "acos"):
        assert text in table


def test_the_collator_is_named_without_a_record():
    class PadCollator:
        def __call__(self, samples):
            return torch.stack(samples)

    capture = datafetch.peek(DataLoader([torch.ones(2)] * 2, 2, collate_fn=PadCollator()), lines=False)
    assert "collate  PadCollator" in printed(capture)
    assert "PadCollator" in capture._repr_html_()
    assert not [record.op for record in capture.records if record.op]
    assert "default_collate" not in printed(datafetch.peek(DataLoader([torch.ones(2)] * 2, 2)))


def test_not_checked_lists_only_what_could_apply(capture):
    text = " ".join(printed(capture.check()).split())
    listed = text.partition("Not checked: ")[2]
    assert "mutated-dataset" in listed
    assert "run datafetch.scan()" in listed
    for code in ("uneven-ranks", "split-leak", "loss-spike", "shared-handle"):
        assert (code in capture.check().skipped, code in text) == (True, False)
    assert "did not apply here" in text


def test_a_tile_that_repeats_the_one_before_is_left_out(tmp_path):
    capture = datafetch.peek(Items([torch.rand(3, 16, 16)], T.Compose([T.RandomHorizontalFlip(0), T.RandomInvert(1)])))
    html = capture._repr_html_()
    assert ('alt="RandomHorizontalFlip"' in html, 'alt="RandomInvert"' in html) == (False, True)
    assert "1 repeated tile" in html
    capture.export(tmp_path / "a.html", full=True)
    assert 'alt="RandomHorizontalFlip"' in (tmp_path / "a.html").read_text(encoding="utf-8")
