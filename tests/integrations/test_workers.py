import gc

import pytest
from torch.utils.data import DataLoader, dataloader

import datafetch
from datafetch.session.archive import Archive
from datafetch.session.policy import Policy
from datafetch.session.session import Session
from datafetch.session.settings import Settings
from tests.support import Numbers


@pytest.mark.parametrize("workers", range(9))
def test_every_takes_one_batch_in_so_many_and_reaches_each_worker(workers):
    for every in range(1, 25):
        session, blocks = Session(Policy(Archive(Settings(every=every)))), max(workers, 1)
        chosen = [batch for batch in range(every * blocks) if (not session.request(batch, workers).is_empty)]
        assert [batch // every for batch in chosen] == list(range(blocks))
        assert {batch % blocks for batch in chosen} == set(range(blocks))
        assert workers > 1 or all(
            (not session.request(batch, workers).is_empty) == (batch % every == 0) for batch in range(99)
        )


def test_every_with_real_workers():
    loader = datafetch.wrap(DataLoader(Numbers(16), 1, num_workers=2))
    with loader.data_fetcher.enable("light", every=4):
        list(loader)
    assert {(one.batch, one.worker) for one in loader.data_fetcher.capture.records} == {(0, 0), (5, 1), (8, 0), (13, 1)}


def test_workers_that_are_threads_leave_torch_as_it_was():
    threaded = pytest.importorskip("monai.data").ThreadDataLoader
    create = dataloader._DatasetKind.create_fetcher
    plain = threaded(Numbers(8), batch_size=2, num_workers=2, use_thread_workers=True)
    loader = datafetch.wrap(plain)
    with loader.data_fetcher.enable("light"):
        assert [type(batch) for one in (loader, plain, loader) for batch in one] == [list] * 12
    gc.collect()
    assert dataloader._DatasetKind.create_fetcher is create
    found = {(one.epoch, one.batch, one.worker) for one in loader.data_fetcher.capture.records}
    assert found == {(epoch, batch, batch % 2) for epoch in (0, 1) for batch in range(4)}
