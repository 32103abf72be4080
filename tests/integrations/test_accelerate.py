import multiprocessing
import os

import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.session.settings import Settings
from datafetch.training.run import TrainingRun
from tests.api.test_replay import Epochs
from tests.support import Numbers, Stream, noisy, outputs, same, seed
from tests.training import Costs, Paying, spikes

accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize(("dataset", "loaded"), [(Numbers, {2, 3}), (Stream, {0, 1, 2, 3})])
def test_skipped_batches_keep_their_numbers(wrap_first, dataset, loaded):
    prepare, steps = accelerate.Accelerator(cpu=True).prepare, []
    listener = [{"on_train_step_start": lambda event: steps.append((event.epoch, event.batch))}]
    loader = DataLoader(dataset(8), 2)
    loader = (
        prepare(datafetch.wrap(loader, None, listener))
        if wrap_first
        else datafetch.wrap(prepare(loader), None, listener)
    )
    loader.set_epoch(3)
    with datafetch.fetcher_of(loader).watch() as fetcher:
        for _ in accelerate.skip_first_batches(loader, 2):
            Paying()([None, torch.ones(1)]).backward()
    assert {one.batch for one in fetcher.capture.records} == loaded
    assert steps == [(3, 2), (3, 3)]


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for name, is_dispatched in (("sharded", False), ("dispatched", True)):
        options = accelerate.DataLoaderConfiguration(dispatch_batches=is_dispatched)
        accelerator, fetcher = accelerate.Accelerator(cpu=True, dataloader_config=options), datafetch.BaseDataFetcher()
        assert accelerator.num_processes == 2
        with TrainingRun(fetcher, Settings("light")) as training, everywhere(fetcher, training):
            shuffled = DataLoader(Costs(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
            train, val = accelerator.prepare(shuffled, DataLoader(Costs(bad=None), 20))
            for batch in train:
                accelerator.backward(Paying()(batch))
            list(val)
        fetcher.capture.save(folder / f"{name}-{rank}.db")


def test_two_ranks(tmp_path):
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank, tmp_path)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0]
    sharded, dispatched = (
        [datafetch.load(tmp_path / f"{name}-{at}.db") for at in (0, 1)] for name in ("sharded", "dispatched")
    )
    for capture in (*sharded, dispatched[0]):
        assert {one.split for one in capture.records} == {"train", "val"}
    assert [81 in spike.indices for capture in sharded for spike in spikes(capture)] == [True]
    for capture in dispatched:
        assert not spikes(capture)
        assert any("Accelerate dispatches" in note for note in capture.notes)


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_stream_is_replayed_in_the_epoch_that_accelerate_told_it(looks_first):
    loader = datafetch.wrap(accelerate.Accelerator(cpu=True).prepare(DataLoader(Epochs(), 4)))
    if looks_first:
        next(iter(loader))  # Accelerate does not count this as an epoch
    with loader.data_fetcher.enable("auto"):
        batches = [batch for _ in range(3) for batch in loader]
    capture = loader.data_fetcher.capture
    for source in (loader, DataLoader(Epochs(), 4)):
        again = datafetch.replay(source, capture, step=capture.steps[5].step)
        assert same(outputs(again, "collate")[0].value, batches[5])
    assert (loader.dataset.epoch, loader.iteration) == (2, 3)


@pytest.mark.parametrize(("wrap_first", "workers"), [(True, 0), (False, 0), (True, 1)])
def test_a_stateful_loader_has_indices_from_its_first_batch(wrap_first, workers):
    pytest.importorskip("torchdata")
    options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    prepare = accelerate.Accelerator(cpu=True, dataloader_config=options).prepare

    def new():
        seed()
        return DataLoader(Numbers(12, noisy()), 2, shuffle=True, num_workers=workers)

    loader = prepare(new())
    expected = [*loader, *loader]
    loader = prepare(datafetch.wrap(new())) if wrap_first else datafetch.wrap(prepare(new()))
    with datafetch.fetcher_of(loader).enable("auto"):
        assert same([*loader, *loader], expected)
    capture = datafetch.fetcher_of(loader).capture
    assert [list(step.indices) for step in capture.steps] == [indices.tolist() for _, indices in expected]
    assert same(outputs(datafetch.replay(loader, capture, step=1), "collate")[0].value, expected[1])
