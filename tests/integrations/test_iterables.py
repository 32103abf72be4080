"""Iterables of batches that are no DataLoader, on small stand-ins of the shapes that libraries have."""

import gc
import inspect
import pickle
import queue
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import datafetch
from tests.support import Items, Noise, Numbers, generator_states, noisy, ops_of, outputs, same, seed


class Erase:
    def __call__(self, inputs):
        inputs[:, 1] = torch.rand(len(inputs))
        return inputs


class Wrapper:
    def __init__(self, loader):
        self.loader, self.erase = loader, Erase()

    def finish(self, batch):
        return self.erase(batch[0] * 10), batch[1]


class Ahead(Wrapper):
    """Like timm's prefetcher, it has finished the next batch when it yields one."""

    def __iter__(self):
        ready = None
        for batch in self.loader:
            coming = self.finish(batch)
            if ready is not None:
                yield ready
            ready = coming
        yield ready


class Late(Wrapper):
    """It fetches the next batch first, and then finishes the one before."""

    def __iter__(self):
        held = None
        for batch in self.loader:
            if held is not None:
                yield self.finish(held)
            held = batch
        yield self.finish(held)


class Skipping(Wrapper):
    def __iter__(self):
        return (self.finish(batch) for at, batch in enumerate(self.loader) if at % 2)


class Threaded(Wrapper):
    def __iter__(self):
        waiting = queue.Queue()
        thread = threading.Thread(target=lambda: [waiting.put(batch) for batch in [*self.loader, None]])
        thread.start()
        thread.join()
        return (self.finish(batch) for batch in iter(waiting.get, None))


class Relabelling(Ahead):
    def finish(self, batch):
        return self.erase(batch[0] * 10), batch[1] + 100


class Regrouping(Wrapper):
    def __iter__(self):
        rows = [row for batch in self.loader for row in zip(*batch, strict=True)]
        random.shuffle(rows)
        return (default_collate(rows[at : at + 6]) for at in range(0, len(rows), 6))


class Batcher:
    """It loads and collates by itself, as fastai's loader does."""

    def __init__(self, dataset):
        self.dataset, self.sampler = dataset, RandomSampler(dataset)
        self.after_item, self.collate, self.erase = Noise(), default_collate, Erase()

    def __iter__(self):
        order = list(self.sampler)
        for at in range(0, len(order), 4):
            samples = [
                (self.after_item(value), label) for value, label in (self.dataset[i] for i in order[at : at + 4])
            ]
            inputs, labels = self.collate(samples)
            yield self.erase(inputs * 10), labels


def loader(workers=0):
    return DataLoader(Numbers(16, noisy()), 4, shuffle=True, num_workers=workers)


def recorded(make):
    """The capture of two epochs, after a check that they are the same as without datafetch."""
    seed()
    source = make()
    bare, states = [list(source) for _ in range(2)], generator_states()
    seed()
    wrapped = datafetch.wrap(make())
    with wrapped.data_fetcher.enable():
        assert same([list(wrapped) for _ in range(2)], bare)
    assert generator_states() == states
    assert isinstance(wrapped, type(source))
    return wrapped.data_fetcher.capture, bare[0] + bare[1]


def indices_of(capture, record):
    (log,) = [
        log
        for log, _ in capture.select(
            epoch=record.epoch, batch=record.batch, loader=record.loader, stage=record.stage, op=None
        )._selection.records.parts
    ]
    return log.indices


@pytest.mark.parametrize(
    ("kind", "workers"), [(Ahead, 0), (Ahead, 2), (Late, 0), (Skipping, 0), (Threaded, 0), (Relabelling, 0)]
)
def test_what_a_wrapper_does_is_tied_to_the_samples_that_it_did_it_to(kind, workers):
    capture, batches = recorded(lambda: kind(loader(workers)))
    finals = outputs(capture, "per_batch_transform")
    assert same([one.value for one in finals], batches)
    assert len(capture.select(op="Noise").records) == 32
    for final in finals:
        where = {"epoch": final.epoch, "batch": final.batch}
        assert [10 * one.index for one in outputs(capture, "load_sample", **where)] == final.value[0][:, 0].tolist()
        (erased,) = capture.select(op="Erase", **where).records
        assert same(erased.value, final.value[0])
    assert not capture.notes


def test_regrouped_batches_name_their_samples():
    capture, batches = recorded(lambda: Regrouping(loader()))
    finals = outputs(capture, "per_batch_transform")
    assert same([one.value for one in finals], batches)
    assert {one.loader for one in finals} == {None}
    assert [indices_of(capture, one) for one in finals] == [labels.tolist() for _, labels in batches]
    assert len(outputs(capture, "collate")) == 8
    assert "regroups" in capture.notes[0]


def test_batches_that_cannot_be_recognised_are_tied_to_nothing():
    class Blurring(Regrouping):
        def __iter__(self):
            return (inputs + 0.5 for inputs, _ in super().__iter__())

    capture, _ = recorded(lambda: Blurring(loader()))
    assert {(one.loader, len(indices_of(capture, one))) for one in outputs(capture, "per_batch_transform")} == {
        (None, 0)
    }
    assert "could not be recognised" in capture.notes[0]


def test_a_loader_of_its_own_shows_its_dataset_and_its_ops():
    capture, batches = recorded(lambda: Batcher(Numbers(8, noisy())))
    assert same([one.value for one in outputs(capture, "per_batch_transform")], batches)
    assert [one.index for one in outputs(capture, "load_sample")] == torch.cat([one[1] for one in batches]).tolist()
    first = capture.select(epoch=0, batch=0)
    names = ["Noise", "double_in_place", "Chain", "Noise"] * 4 + ["Erase"]
    assert sorted(op.split()[0] for op in ops_of(first)) == sorted(names)
    assert [one.stage for one in first.records if one.index is None] == ["collate", *["per_batch_transform"] * 2]


def nodes_loader():
    nodes, dataset = pytest.importorskip("torchdata.nodes"), Numbers(16, noisy())
    samples = nodes.Mapper(nodes.SamplerWrapper(RandomSampler(dataset)), dataset.__getitem__)
    return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, 4), default_collate))


def test_torchdata_nodes():
    capture, batches = recorded(nodes_loader)
    assert [one.index for one in outputs(capture, "load_sample")] == torch.cat([one[1] for one in batches]).tolist()
    assert {op.split()[0] for op in ops_of(capture)} == {"Noise", "double_in_place", "Chain"}


def test_ops_with_a_map_method_and_no_dataset(photos, tmp_path, monkeypatch):
    # A library is known by where it is installed.
    grain = types.SimpleNamespace(__file__=str(tmp_path / "site-packages" / "grain" / "transforms.py"))
    monkeypatch.setitem(sys.modules, "grain.transforms", grain)
    base = type("Map", (), {"__module__": "grain.transforms"})

    class Decode(base):
        def map(self, path):
            return np.frombuffer(path.read_bytes()[-8:], np.uint8)

    class Shift(base):
        def random_map(self, sample, rng):
            return sample + rng.integers(9, dtype=np.uint8)

    class Loader:
        def __init__(self):
            self.paths, self.operations = sorted(photos.glob("*/*.jpg"))[:8], [Decode(), Shift()]

        def __iter__(self):
            (decode, shift), rng = self.operations, np.random.default_rng(0)
            for at in (0, 4):
                yield np.stack([shift.random_map(decode.map(path), rng) for path in self.paths[at : at + 4]])

    capture, _ = recorded(Loader)
    shifted = capture.select(op="Shift", epoch=0).records
    assert [(one.index, one.source) for one in shifted] == list(enumerate(map(str, Loader().paths)))


def test_ops_that_only_ever_get_whole_batches():
    class Augmenter:
        def __init__(self):
            self.erase = Erase()

        def __iter__(self):
            return (self.erase(torch.rand(4, 2)) for _ in range(2))

    capture, batches = recorded(Augmenter)
    assert same([one.value for one in capture.select(op="Erase", stage="per_batch_transform").records], batches)
    assert "No single samples" in capture.notes[0]


def test_of_any_other_iterable_only_what_it_yields_is_seen():
    capture = datafetch.peek((torch.full((2, 3), float(at)) for at in range(5)), batches=2)
    assert [one.value[0, 0] for one in outputs(capture, "collate")] == [0, 1]
    assert any("Only what generator yielded" in note for note in capture.notes)
    assert any("used up" in note for note in capture.notes)
    assert next(datafetch.wrap(iter([7]))) == 7


@pytest.mark.parametrize(
    "make",
    [lambda: Ahead(loader(2)), lambda: Regrouping(loader()), lambda: Batcher(Numbers(16, noisy())), nodes_loader],
)
def test_scan_and_replay_change_nothing(make):
    seed()
    bare = list(make())
    seed()
    source = make()
    capture = datafetch.scan(source)
    assert {one.code for one in capture.check().alarms} <= {"repeated-randomness"}  # Noise has its own generator
    for index in (3, 9):
        again = datafetch.replay(source, capture, index)
        assert len(again.notes) == 1 + isinstance(source, Regrouping)
        original = outputs(capture, "per_sample_transform", index=index, epoch=0)
        assert same(outputs(again, "per_sample_transform")[0].value, original[0].value)
    assert same(list(source), bare)


def test_a_wrappers_fault_is_found_and_a_failing_sample_does_not_reach_it():
    class Spoil:
        def __call__(self, inputs):
            return inputs / (inputs[:, :1] != 50)

    def refuse(value):
        return value if value[0] != 9 else value + None

    wrapper = Ahead(DataLoader(Numbers(16, refuse), 1, shuffle=True))
    wrapper.erase = Spoil()
    findings = {one.code: one for one in datafetch.scan(wrapper).check().alarms}
    assert findings["load-failure"].indices == [9]
    assert (findings["non-finite"].indices, findings["non-finite"].op) == ([5], "Spoil (erase)")


@pytest.mark.parametrize("kind", [Ahead, Late])
def test_an_exception_in_a_wrappers_op_names_the_samples_only_if_they_are_known(kind):
    wrapper = kind(DataLoader(Numbers(8), 4))
    wrapper.erase = lambda inputs: inputs[9]
    with pytest.raises(IndexError) as caught:
        datafetch.peek(wrapper)
    indices = ", indices 0, 1, 2, 3" if kind is Ahead else ""
    assert caught.value.__notes__[0].endswith(f"in per_batch_transform: split train, batch 0{indices}")


def test_an_iterable_with_slots_keeps_its_state_methods():
    class Resumable:
        __slots__ = ()

        def __iter__(self):
            return iter([1])

        def state_dict(self):
            return {"at": 1}

    assert inspect.getattr_static(datafetch.wrap(Resumable()), "state_dict")() == {"at": 1}


def test_the_inner_loader_is_its_own_again_afterwards():
    wrapped = datafetch.wrap(Ahead(inner := loader()))
    with wrapped.data_fetcher.enable():
        iterator = iter(wrapped)
        next(iterator)
        list(inner)
        assert type(pickle.loads(pickle.dumps(inner))) is DataLoader
        del iterator
    gc.collect()
    assert type(inner) is DataLoader
    assert len(outputs(wrapped.data_fetcher.capture, "load_sample")) == 4
    assert len(list(pickle.loads(pickle.dumps(wrapped)))) == 4


@pytest.mark.parametrize("kind", [Ahead, Regrouping])
def test_under_a_trainer_the_transfer_hooks_follow_the_wrappers_batches(kind):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return None

        def train_dataloader(self):
            return kind(loader())

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[1]

    monitor = datafetch.DataMonitor("values")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[monitor], **quiet).fit(Model())
    finals = outputs(monitor.capture, "per_batch_transform_on_device")
    assert sum(len(one.value) for one in finals) == 32
    assert [indices_of(monitor.capture, one) for one in finals] == [one.value.tolist() for one in finals]


class OwnIterator(_MultiProcessingDataLoaderIter):
    pass


class MakesItsIterator(DataLoader):
    """Like litdata's loader."""

    def _get_iterator(self):
        return OwnIterator(self)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsIterator(DataLoader):
    """Like the loaders of ultralytics and timm that keep their workers."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self.batch_sampler.sampler)))


class Mosaic(Items):
    """A sample depends on those that its worker has loaded before."""

    def __getitem__(self, index):
        self.buffer = [*getattr(self, "buffer", ())[-5:], index]
        return self.transform(torch.tensor([float(index), sum(self.buffer)]))


@pytest.mark.parametrize("kind", [MakesItsIterator, KeepsItsIterator])
def test_subclasses_are_looked_into_and_a_mosaic_is_replayed_after_its_history(kind):
    def make():
        seed()
        return kind(Mosaic(range(16), Noise()), 2, shuffle=True, num_workers=2)

    bare, source = list(make()), make()
    capture = datafetch.scan(source)
    last = outputs(capture, "per_sample_transform", epoch=0)[-1]
    again = datafetch.replay(source, capture, last.index)
    assert same(outputs(again, "per_sample_transform")[0].value, last.value)
    assert any("3 earlier batches" in note for note in again.notes)
    assert same(list(source), bare)
