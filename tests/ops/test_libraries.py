"""Ops and files that libraries keep in ways of their own."""

import io
import tarfile
from collections import OrderedDict, UserList
from typing import Any

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import datafetch
from tests.support import Items, Noise, Numbers, ops_of, outputs, same, seed

T = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.mark.parametrize("library", [T, v2])
def test_the_choices_of_randaugment_are_nested_under_it(photos, library):
    images = [Image.open(path).convert("RGB") for path in sorted(photos.glob("*/*.jpg"))[:4]]
    loader = DataLoader(Items(images, T.Compose([library.RandAugment(num_ops=3), T.PILToTensor()])), None)
    seed()
    capture = datafetch.peek(loader, batches=4)
    assert same([one.value for one in outputs(capture, "collate")], list(loader))
    choices = [entry for log in capture._selection.store.logs for entry in log.entries if entry.depth]
    assert len(choices) == 12
    assert {entry.op.name for entry in choices} <= set(v2.RandAugment._AUGMENTATION_SPACE)


def test_ops_under_the_keys_of_any_plain_dict():
    class ByKey(Numbers):
        def __getitem__(self, index):
            return self.steps["train"]["image"](torch.ones(2))

    dataset = ByKey()
    dataset.steps = OrderedDict(train=OrderedDict(image=Noise()))
    assert set(ops_of(datafetch.peek(dataset))) == {"Noise (steps.train.image)"}


def test_ops_in_a_list_class_and_types_that_are_no_ops():
    class Dispatching:
        def __init__(self):
            self.steps, self.table = UserList([Noise()]), [(abs, Any)]

        def __call__(self, value):
            assert self.table[0][1] is Any
            return self.steps[0](value)

    assert "Noise (transform.steps.0)" in ops_of(datafetch.peek(Numbers(1, Dispatching())))


def test_hugging_face_images_have_their_files_and_the_processor_is_an_op(photos):
    datasets, transformers = pytest.importorskip("datasets"), pytest.importorskip("transformers")
    paths = [str(path) for path in sorted(photos.glob("*/*.jpg"))[:6]]
    dataset = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image()).select([4, 1, 3, 0])
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    dataset.set_transform(lambda rows: dict(processor(rows["image"], return_tensors="pt")))
    capture = datafetch.peek(DataLoader(dataset, 4))
    samples = outputs(capture, "per_sample_transform")
    assert [(one.source, *one.files) for one in samples] == [(paths[at],) * 2 for at in (4, 1, 3, 0)]
    assert any(op.startswith("ViTImageProcessor") for op in ops_of(capture))


@pytest.mark.parametrize("keeps_key", [False, True])
def test_webdataset_names_the_key_and_lists_the_shard(photos, tmp_path, keeps_key):
    wds = pytest.importorskip("webdataset")
    shards = {file: str(tmp_path / f"{at % 2}.tar") for at, file in enumerate(sorted(photos.glob("*/*.jpg"))[:8])}
    for file, shard in shards.items():
        with tarfile.open(shard, "a") as archive:
            member = tarfile.TarInfo(file.name)
            member.size = file.stat().st_size
            archive.addfile(member, io.BytesIO(file.read_bytes()))
    data = wds.WebDataset(sorted(set(shards.values())), shardshuffle=False).decode("pil")
    crop = T.Compose([T.CenterCrop(16), T.ToTensor()])
    data = data.shuffle(4, initial=4).map_dict(jpg=crop) if keeps_key else data.to_tuple("jpg").map_tuple(crop)
    loader = wds.WebLoader(data, batch_size=2).unbatched().batched(4).map(lambda batch: batch)
    capture = datafetch.peek(loader, batches=2)
    named = {(one.source, *one.files) for one in outputs(capture, "per_sample_transform")}
    assert named == {(file.stem, shard) for file, shard in shards.items()}
    assert [one.loader for one in outputs(capture, "per_batch_transform")] == [None, None]


@pytest.mark.parametrize("reads_index", [False, True])
def test_a_dataset_that_ignores_its_index_has_no_fixed_order(reads_index):
    class Queue(Numbers):
        def __getitem__(self, index):
            return torch.rand(4)

    class Indexed(Numbers):
        def __getitem__(self, index):
            return torch.rand(4), index

    capture = datafetch.scan(DataLoader((Indexed if reads_index else Queue)(16), 4))
    assert [one.code for one in capture.check().alarms] == ["fixed-order"] * reads_index


@pytest.mark.parametrize("row", ["a/0.jpg\n", ("chair", "a/0.jpg"), ("a/0.jpg\n", 3), ["chair", "a/0.jpg"]])
def test_the_file_in_a_row_of_a_list(row):
    dataset = Numbers(1)
    dataset.paths = [row]
    assert {one.source for one in datafetch.peek(dataset).records} == {"a/0.jpg"}


@pytest.mark.parametrize("name", ["index_to_filename", "shuffler", "_shared_barrier"])
def test_what_finds_a_sample_or_waits_for_it_is_no_op(name):
    class Finding(Numbers):
        def __getitem__(self, index):
            return super().__getitem__(getattr(self, name)(index))

    dataset = Finding(1, Noise())
    setattr(dataset, name, abs)
    assert ops_of(datafetch.peek(dataset)) == ["Noise (transform)"]
