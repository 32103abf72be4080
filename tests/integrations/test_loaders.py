import copy
import gc
import io
import multiprocessing
import pickle
import tarfile

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset, dataloader
from torchvision import transforms as T

import datafetch
from tests.support import Numbers, Stream, noisy, ops_of, outputs, printed, same, seed


def record(loader):
    fetcher = datafetch.fetcher_of(loader)
    with fetcher.enable():
        return list(loader), fetcher.capture


def test_wrapping_twice_records_once():
    once = datafetch.wrap(DataLoader(Numbers(4), 2))
    assert datafetch.wrap(once) is once
    second, calls = datafetch.BaseDataFetcher(), []
    twice = datafetch.wrap(once, second, [{"on_collate": lambda *_: calls.append(1)}])
    with once.data_fetcher.enable():
        _, capture = record(twice)
    assert twice.data_fetcher is second
    assert len(outputs(capture, "collate")) == len(outputs(once.data_fetcher.capture, "collate")) == len(calls) == 2


def test_the_original_stays_unwrapped_even_on_shared_workers():
    original = DataLoader(Numbers(4), 2, num_workers=1, persistent_workers=True)
    loader = datafetch.wrap(original)
    with loader.data_fetcher.enable():
        assert same(list(loader), list(original))
    assert len(outputs(loader.data_fetcher.capture, "collate")) == 2
    assert not hasattr(original, "data_fetcher")
    assert original.worker_init_fn is None


def test_loaders_of_one_fetcher_stay_apart():
    fetcher = datafetch.BaseDataFetcher(enabled=True)
    for split in (None, None, "val"):
        list(datafetch.wrap(DataLoader(range(1)), fetcher, split=split))
    assert [(one.split, one.loader) for one in outputs(fetcher.capture, "collate")] == [
        ("train", 0),
        ("train", 1),
        ("val", 0),
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_wrapped_loader_can_be_copied(clone):
    loader = datafetch.wrap(DataLoader(Numbers(4, noisy()), 2))
    assert ops_of(record(clone(loader))[1])
    assert not loader.data_fetcher.capture.records


def test_an_index_can_be_a_list():
    sampler = BatchSampler(SequentialSampler(range(4)), 2, False)
    _, capture = record(datafetch.wrap(DataLoader(TensorDataset(torch.arange(4)), None, sampler=sampler)))
    assert [one.index for one in outputs(capture, "load_sample")] == [[0, 1], [2, 3]]
    assert outputs(capture, "load_sample", index=3)[0].value[0].tolist() == [2, 3]


def test_workers_stop_at_a_break_without_the_collector():
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = datafetch.wrap(DataLoader(Numbers(40, noisy()), 2, num_workers=2))
    gc.disable()
    try:
        with loader.data_fetcher.enable():
            for _ in loader:
                break
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_a_loaders_own_clean_up_runs_once_and_last():
    ended = []

    class Owner(DataLoader):
        def __del__(self):
            ended.append(1)

    loader = datafetch.wrap(Owner(range(2)))
    gc.collect()
    assert not ended
    del loader
    gc.collect()
    assert ended == [1]


class Bypass(DataLoader):
    def __iter__(self):
        return (self.collate_fn([self.dataset[at] for at in indices]) for indices in self.batch_sampler)


class Early(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        yield from self.iterator


@pytest.mark.parametrize("kind", [Bypass, Early])
def test_a_loader_that_cannot_be_tapped_records_what_it_yields(kind):
    batches, capture = record(datafetch.wrap(kind(Numbers(4, noisy()), 2)))
    assert same([one.value for one in outputs(capture, "collate")], batches)
    assert f"Only what {kind.__name__} yielded was seen" in printed(capture)


def test_a_torch_without_our_private_names(monkeypatch):

    monkeypatch.delattr(dataloader._BaseDataLoaderIter, "_next_data")
    batches, capture = record(datafetch.wrap(DataLoader(Numbers(4), 2, num_workers=2)))
    assert same([one.value for one in outputs(capture, "collate")], batches)
    assert "this release of torch has no _BaseDataLoaderIter._next_data" in capture.notes[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Numbers, Stream])
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_stateful_loader_resumes_across_wrapping(workers, dataset, wrapped_first):
    module = pytest.importorskip("torchdata.stateful_dataloader")

    def make(wrapped):
        loader = module.StatefulDataLoader(dataset(20), 2, shuffle=dataset is Numbers, num_workers=workers)
        return datafetch.wrap(loader, datafetch.BaseDataFetcher(enabled=True)) if wrapped else loader

    first = make(wrapped_first)
    iterator = iter(first)
    for _ in range(3):
        next(iterator)
    state = pickle.dumps(first.state_dict())
    assert b"datafetch" not in state
    second = make(not wrapped_first)
    second.load_state_dict(pickle.loads(state))
    rest = list(second)
    assert same(rest, list(iterator))
    if not wrapped_first:
        collated = outputs(second.data_fetcher.capture, "collate")
        assert [one.batch for one in collated] == list(range(3, 10))
        assert same([one.value for one in collated], rest)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_hugging_face_with_a_padding_collator(streaming, workers):
    datasets, transformers, tokenizers = map(pytest.importorskip, ("datasets", "transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1, "b": 2}, "a"))
    collator = transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    )
    data = datasets.Dataset.from_dict({"input_ids": [[1] * (1 + at) for at in range(8)]})
    loader = DataLoader(data.to_iterable_dataset(2) if streaming else data, 2, num_workers=workers, collate_fn=collator)
    batches, capture = record(datafetch.wrap(loader))
    assert same(batches, list(loader))
    assert same([one.value for one in outputs(capture, "collate")], batches)
    assert sorted(len(one.value["input_ids"]) for one in outputs(capture, "load_sample")) == list(range(1, 9))
    assert "attention_mask" in printed(capture)
    assert not ops_of(capture)


def test_hugging_face_set_transform():
    datasets = pytest.importorskip("datasets")
    ops = noisy()

    def transform(rows):
        return {"x": [ops(torch.tensor([float(at), 1.0])) for at in rows["at"]]}

    capture = datafetch.peek(DataLoader(datasets.Dataset.from_dict({"at": range(4)}).with_transform(transform), 4))
    assert [(one.index, one.value[0].item()) for one in capture.select(op="Noise").records] == [
        (at, at) for at in range(4)
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_loader", [False, True])
def test_webdataset(photos, tmp_path, workers, own_loader):
    wds = pytest.importorskip("webdataset")
    files = sorted(photos.glob("*/*.jpg"))[:8]
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for file in files[shard::2]:
                member = tarfile.TarInfo(file.name)
                member.size = file.stat().st_size
                archive.addfile(member, io.BytesIO(file.read_bytes()))
    data = wds.WebDataset([str(tmp_path / f"{shard}.tar") for shard in range(2)], shardshuffle=False).decode("pil")
    data = data.map_dict(jpg=T.Compose([T.RandomCrop(16), T.ToTensor()]))
    loader = (wds.WebLoader if own_loader else DataLoader)(data, batch_size=2, num_workers=workers)
    seed()
    bare = list(loader)
    seed()
    batches, capture = record(datafetch.wrap(loader))
    assert same(batches, bare)
    assert [op.split()[0] for op in ops_of(capture)] == ["RandomCrop", "ToTensor"] * 8
    assert {one.source for one in outputs(capture, "per_sample_transform")} == {file.stem for file in files}


@pytest.mark.parametrize("library", ["fabric", "accelerate"])
@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("dataset", [Numbers, Stream])
def test_fabric_and_accelerate(library, wrap_first, dataset):
    if library == "fabric":
        prepare = pytest.importorskip("lightning").Fabric(accelerator="cpu").setup_dataloaders
    else:
        prepare = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare

    def make():
        seed()
        return DataLoader(dataset(8, noisy()), 2, shuffle=dataset is Numbers, num_workers=2)

    bare = list(prepare(make()))
    loader = datafetch.wrap(make()) if wrap_first else datafetch.wrap(prepare(make()))
    fetcher = loader.data_fetcher
    loader = prepare(loader) if wrap_first else loader
    batches, capture = record(loader)
    assert datafetch.fetcher_of(loader) is fetcher
    assert same(batches, bare)
    assert len(capture.select(op="Noise").records) == 8


def test_what_is_no_source_is_named():
    with pytest.raises(TypeError, match="Put a dataset in a DataLoader first"):
        datafetch.wrap(Numbers())
    with pytest.raises(ValueError, match="has no fetcher"):
        datafetch.fetcher_of(DataLoader([1]))
