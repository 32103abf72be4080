import io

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
