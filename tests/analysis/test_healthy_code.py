"""Healthy code that looks like a fault, each beside the fault that must still be found, and the counts of findings."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

import datafetch
from tests.analysis import language
from tests.analysis.material import Made, coins
from tests.support import printed


def scanned(dataset, batch_size=8, collate_fn=None, **options):
    torch.manual_seed(0)
    random.seed(0)
    shuffle = not isinstance(dataset, IterableDataset)
    return datafetch.scan(DataLoader(dataset, batch_size, shuffle, collate_fn=collate_fn), **options)


def found(capture, code):
    return [one for one in capture.check() if one.code == code]


def fills_zeros(row):
    ids = torch.zeros(12, dtype=torch.long)
    ids[: len(row)] = torch.tensor(row)
    return ids


def fills_an_empty_array(row):
    ids = np.empty(12, np.int64)
    ids[: len(row)] = row
    ids[len(row) :] = 0
    return ids


def fills_a_copy(row, template=np.arange(12)):  # noqa: B008
    ids = template.copy()
    ids[: len(row)] = row
    return ids


@pytest.mark.parametrize("fill", [fills_zeros, fills_an_empty_array, fills_a_copy])
def test_filling_a_buffer_changes_no_stored_row(fill):
    rows = [list(range(20 + at, 29 + at + at % 4)) for at in range(16)]
    assert not found(scanned(Made(rows, make=fill)), "mutated-dataset")


class Cached(Dataset):
    def __init__(self, halves):
        self.cache, self.halves = np.zeros((16, 20), np.float32), halves

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if not self.cache[index].any():
            self.cache[index] = np.arange(20) + index
        row = self.cache[index]
        if self.halves:
            row /= 2
        return row


@pytest.mark.parametrize("halves", [False, True])
def test_filling_a_cache_is_no_fault_but_changing_it_is(halves):
    assert bool(found(scanned(Cached(halves)), "mutated-dataset")) == halves


class Windows(IterableDataset):
    """Cuts texts into windows, a stride apart. With no stride, it keeps only the first."""

    def __init__(self, stride):
        self.words, self.stride, self.texts = language.causal(), stride, language.sentences(96)

    def __iter__(self):
        for at in range(0, 96, 4):
            ids = self.words(" ".join(self.texts[at : at + 4])).input_ids
            for start in range(0, len(ids), self.stride) if self.stride else [0]:
                window = ids[start : start + 24]
                yield {"input_ids": torch.tensor(window + [self.words.pad_token_id] * (24 - len(window)))}


@pytest.mark.parametrize(("stride", "is_cut"), [(24, False), (16, False), (None, True)])
def test_a_row_whose_rest_comes_next_is_not_cut(stride, is_cut):
    assert bool(found(scanned(Windows(stride), 4), "truncation")) == is_cut


WORDS = ["<pad>", "<s>", "</s>", *(f"w{at}" for at in range(61))]


@pytest.mark.parametrize("first", [1, 2])
def test_a_special_token_that_opens_a_row_is_no_padding(first):
    rows = [{"input_ids": torch.tensor([first if at < 2 else 40 + at, *range(3 + at, 12 + at)])} for at in range(4)]
    shown = printed(datafetch.peek(DataLoader(rows, 4), tokenizer=WORDS))
    assert f"input    {WORDS[first]}" in shown
    assert "  padding " not in shown


def test_a_special_token_that_ends_a_packed_row_is_no_padding():
    rows = [{"input_ids": torch.tensor([*range(3 + at, 12 + at), 40 + at if at else 1])} for at in range(4)]
    assert "  padding " not in printed(datafetch.peek(DataLoader(rows, 4), tokenizer=WORDS))


@pytest.mark.parametrize(
    "count",
    [{"prompt": torch.tensor([20])}, {"num_tokens": torch.tensor([9, 11])}, {"counts": {"text": np.array([9, 11])}}],
)
def test_a_count_of_tokens_is_not_shown_as_text(count):
    rows = [{"input_ids": torch.arange(3, 23), **count}] * 4
    assert printed(datafetch.peek(DataLoader(rows, 4), tokenizer=WORDS)).count(" of #0, ") == 1


def test_full_shows_every_row_of_tokens(capsys):
    rows = [{"input_ids": torch.arange(3, 9) + at} for at in range(12)]
    datafetch.peek(DataLoader(rows, 6), batches=2, tokenizer=WORDS).show(full=True)
    assert capsys.readouterr().out.count("input_ids of #") == 12


@pytest.mark.parametrize(("source", "is_told"), [("input_values", False), ("input_ids", True)])
def test_only_a_decoder_is_told_to_append_an_end_token(source, is_told):
    def collate(rows):
        given = torch.randn(len(rows), 800) if source == "input_values" else torch.randint(3, 60, (len(rows), 20))
        return {source: given, "labels": pad_sequence(rows, True, -100)}

    rows = [torch.arange(3 + at, 10 + at + at % 5) for at in range(16)]
    assert bool(found(scanned(rows, collate_fn=collate, tokenizer=WORDS), "masked-end")) == is_told


def test_equal_buffers_are_each_blamed_on_their_own_line():
    def pad(row):
        values = np.zeros(8)
        seen = np.zeros(8)
        wanted = np.zeros(8)
        values[: len(row)] = row
        seen[: len(row)] = 1
        wanted[:7] = 1
        return values, seen, wanted

    rows = [np.arange(6.0 + at % 3) + at for at in range(24)]
    counts = {one.line_text: len(one.indices) for one in found(scanned(Made(rows, make=pad)), "float64")}
    assert counts == {f"{name} = np.zeros(8)": 24 for name in ("values", "seen", "wanted")}


def test_a_mask_with_two_ids_out_of_range_counts_once():
    rows = [{"image": one["image"], "mask": one["mask"] * (at < 20)} for at, one in enumerate(coins())]
    (finding,) = found(scanned(rows, model=torch.nn.Conv2d(3, 2, 1)), "label-range")
    assert "20 of 32 samples" in finding.message


@pytest.mark.parametrize("apart", [0, 25])
def test_a_rotation_that_fills_the_mask_with_255_is_judged_by_the_ids(apart):
    def rotate(row):
        angle = random.uniform(-30, 30)
        image = Image.fromarray(row["image"]).rotate(angle, Image.BILINEAR)
        mask = Image.fromarray(row["mask"]).rotate(angle + apart, fillcolor=255)
        return {"image": np.array(image), "mask": np.array(mask)}

    assert bool(found(scanned(Made(coins(16), make=rotate)), "unpaired-transform")) == bool(apart)


def test_files_are_named_with_the_folders_that_tell_them_apart(tmp_path):
    def load(path):
        row = np.load(path)
        return row * (np.nan if "drive_5" in str(path) else 1)

    paths = [tmp_path / f"drive_{at}" / "left" / "data" / "0001.npy" for at in range(8)]
    for at, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        np.save(path, np.arange(4, dtype=np.float32) + at)
    capture = scanned(Made(paths, make=load))
    assert "#5 drive_5/left/data/0001.npy." in found(capture, "non-finite")[0].message
    assert " drive_" in printed(capture.profile(), 200)
