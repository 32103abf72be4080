"""Looking changes nothing: every kind of loader, bare against each way of recording, over two epochs."""

import pickle
from contextlib import ExitStack

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, RandomSampler, Subset, get_worker_info

import datafetch
from tests.support import Chain, Noise, Numbers, Stream, double_in_place, generator_states, noisy, outputs, same, seed

SIZE, BATCH = 24, 2


class Together(Numbers):
    def __getitems__(self, indices):
        loaded = {index: self[index] for index in sorted(indices)}
        return [loaded[index] for index in indices]


class Subclass(DataLoader):
    def __init__(self, dataset, extra, **options):
        super().__init__(dataset, BATCH, shuffle=True, **options)
        self.extra = extra

    def _get_iterator(self):
        return super()._get_iterator()

    def __iter__(self):
        for values, indices in super().__iter__():
            yield [values, indices, self.extra]


def set_offset(worker_id):
    get_worker_info().dataset.offset = worker_id + 1.0


def numbers():
    return Numbers(SIZE, noisy())


def shuffled(dataset=numbers, **options):
    return lambda workers: DataLoader(dataset(), BATCH, shuffle=True, num_workers=workers, **options)


def stateful(workers):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(numbers(), BATCH, shuffle=True, num_workers=workers)


LOADERS = {
    "plain": shuffled(),
    "pin_memory": shuffled(pin_memory=True),
    "own generator": lambda workers: shuffled(generator=torch.Generator().manual_seed(3))(workers),
    "subset": shuffled(lambda: Subset(Numbers(SIZE + 5, noisy()), range(SIZE))),
    "concat": shuffled(lambda: ConcatDataset([Subset(numbers(), range(10)), Subset(numbers(), range(10, SIZE))])),
    "getitems": shuffled(lambda: Together(SIZE, noisy())),
    "no batches": lambda workers: DataLoader(Numbers(SIZE // BATCH, noisy()), None, shuffle=True, num_workers=workers),
    "batch sampler": lambda workers: DataLoader(
        numbers(), batch_sampler=BatchSampler(RandomSampler(range(SIZE)), BATCH, False), num_workers=workers
    ),
    "stream": lambda workers: DataLoader(Stream(SIZE, noisy()), BATCH, num_workers=workers),
    "subclass": lambda workers: Subclass(numbers(), "extra", num_workers=workers),
    "stateful": stateful,
    "break": shuffled(),
}
WITH_WORKERS = {
    "persistent": shuffled(persistent_workers=True),
    "persistent stream": lambda workers: DataLoader(
        Stream(SIZE, noisy()), BATCH, num_workers=2, persistent_workers=True
    ),
    "worker_init_fn": shuffled(worker_init_fn=set_offset),
    "spawn": shuffled(multiprocessing_context="spawn", persistent_workers=True),
    "forkserver": shuffled(multiprocessing_context="forkserver", persistent_workers=True),
}
MODES = ["disabled", "light", "stats", "values", "toggled"]
ON, OFF = 3, 10  # the toggle's steps in each epoch


def run(loader, mode, stop):
    batches, states = [], []
    for _ in range(2):
        with ExitStack() as recording:
            if mode in ("light", "stats", "values"):
                recording.enter_context(loader.data_fetcher.enable(mode))
            epoch = []
            for batch in loader:
                epoch.append(batch)
                states.append(generator_states())
                if mode == "toggled" and len(epoch) == ON:
                    recording.enter_context(loader.data_fetcher.enable())
                if mode == "toggled" and len(epoch) == OFF:
                    recording.close()
                if len(epoch) == stop:
                    break
        batches.append(epoch)
    return batches, states


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("name", "workers"), [*((name, n) for name in LOADERS for n in (0, 2)), *((name, 2) for name in WITH_WORKERS)]
)
def test_looking_changes_nothing(name, workers):
    make, stop = (LOADERS | WITH_WORKERS)[name], 9 if name == "break" else None
    # Preloading spares each forkserver worker the import of torch.
    torch.multiprocessing.set_forkserver_preload(["torch"])
    seed()
    bare, bare_states = run(make(workers), "bare", stop)
    for mode in ["light", "toggled"] if name == "spawn" else MODES:
        seed()
        original = make(workers)
        loader = datafetch.wrap(original)
        batches, states = run(loader, mode, stop)
        assert same(batches, bare), mode
        assert states == bare_states, mode
        assert isinstance(loader, type(original))
        assert b"datafetch" not in pickle.dumps(original.dataset)
        check_records(loader.data_fetcher.capture, bare, mode, workers, "stream" in name)


def check_records(capture, epochs, mode, workers, is_stream):
    for epoch, batches in enumerate(epochs):
        for number, batch in enumerate(batches):
            seen = capture.select(epoch=epoch, batch=number)
            if mode == "disabled" or (mode == "toggled" and not ON <= number < OFF):
                assert not seen.records
                continue
            (collated,) = outputs(seen, "collate")
            assert collated.kept == (mode in ("values", "toggled"))
            assert not collated.kept or same(collated.value, batch[:2])
            if mode == "toggled" and number < ON + 2 * workers:
                assert "prefetched" in collated.note
                continue
            indices = torch.as_tensor(batch[1]).reshape(-1).tolist()
            positions = [index // max(workers, 1) for index in indices] if is_stream else indices
            assert collated.worker == (number % 2 if workers else None)
            assert len(seen.records) == 5 * len(indices) + 2
            for at, position in enumerate(positions):
                records = seen.select(index=position).records
                names = [(record.op or record.stage).split()[0] for record in records]
                assert names == ["load_sample", "Noise", "double_in_place", "Chain", "per_sample_transform"]
                if collated.kept:
                    final = batch[0].reshape(-1, 2)[at]
                    assert same(records[1].value, final / torch.tensor([1.0, 2.0]))
                    assert same(records[-1].value, (final, indices[at]))


def test_out_of_order_batches_keep_their_own_records():
    class Uneven(Numbers):
        def __getitem__(self, index):
            if index < BATCH:
                release.wait(20)
            return super().__getitem__(index)

    release, order = torch.multiprocessing.Event(), []
    loader = datafetch.wrap(DataLoader(Uneven(SIZE, noisy()), BATCH, num_workers=2, in_order=False))
    with loader.data_fetcher.enable():
        for batch in loader:
            order.append(batch[1].tolist())
            release.set()
    assert order != sorted(order)
    capture = loader.data_fetcher.capture
    assert [[one.index for one in outputs(capture, "load_sample", batch=at)] for at in range(len(order))] == order


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_the_users_objects_are_put_back(ending):
    def last(value):
        if ending:
            raise ending
        return value

    noise = Noise()
    chain = Chain(noise, double_in_place, last)
    dataset = Numbers(4, chain)
    dataset.others = (double_in_place, noise)
    before = dict(vars(dataset))
    loader = datafetch.wrap(DataLoader(dataset, 2))
    with loader.data_fetcher.enable(), ExitStack() as stack:
        if ending:
            stack.enter_context(pytest.raises(ending))
        next(iter(loader))
    assert (type(noise), type(chain)) == (Noise, Chain)
    assert [id(step) for step in chain.steps] == [id(noise), id(double_in_place), id(last)]
    assert {key: id(item) for key, item in vars(dataset).items()} == {key: id(item) for key, item in before.items()}
