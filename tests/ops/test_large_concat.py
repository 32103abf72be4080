"""A ConcatDataset with many parts is explored only where a batch touches it."""

import pickle

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

import datafetch
from tests.support import Chain, Items, Noise, Numbers, double_in_place, ops_of, outputs, same, seed


def many(transform=lambda: Chain(Noise(), double_in_place), parts=100):
    return ConcatDataset([Numbers(2, transform()) for _ in range(parts)])


WRAPPERS = {
    "plain": lambda concat: concat,
    "subset": lambda concat: Subset(concat, range(len(concat))),
    "own": lambda concat: Items(concat),
    "nested": lambda concat: ConcatDataset([concat, *[Numbers(1)] * 40]),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_only_the_parts_in_a_batch_are_intercepted_and_have_their_generators_read(wrapper):
    def loader_of(concat):
        seed()
        return DataLoader(wrapper(concat), 2, sampler=[7, 150, 151, 198], collate_fn=collate)

    def collate(samples):
        intercepted.append([at for at, part in enumerate(concat.datasets) if type(part.transform) is not Chain])
        return samples

    concat, intercepted = many(), []
    bare = list(loader_of(concat))
    loader, intercepted = datafetch.wrap(loader_of(concat := many())), []
    with loader.data_fetcher.enable("light"):
        assert same(list(loader), bare)
    assert intercepted == [[3, 75], [75, 99]]
    steps = ["Noise (transform.steps.0)", "double_in_place (transform.steps.1)", "Chain (transform)"]
    assert ops_of(loader.data_fetcher.capture) == steps * 4
    owned = [[name for name in log.generators if "rng" in name] for log in loader.data_fetcher._session.store.logs]
    assert list(map(len, owned)) == [2, 2]
    assert type(concat) is ConcatDataset
    assert b"datafetch" not in pickle.dumps(concat)


@pytest.mark.parametrize("shared", [False, True])
def test_a_sample_of_any_part_replays(shared):
    noise = Noise()
    loader = datafetch.wrap(DataLoader(many(lambda: noise if shared else Noise()), 16, shuffle=True))
    with loader.data_fetcher.enable() as fetcher:
        list(loader)
    for index in (0, 77, 199):
        replayed = datafetch.replay(loader, fetcher.capture, index)
        made, recorded = (outputs(one, "per_sample_transform", index=index)[0] for one in (replayed, fetcher.capture))
        assert torch.equal(made.value[0], recorded.value[0])


def test_a_generator_that_all_parts_share_is_found_to_repeat_in_two_workers():
    noise = Noise()
    findings = datafetch.scan(DataLoader(many(lambda: noise), 8, shuffle=True, num_workers=2)).check()
    assert "repeated-randomness" in [finding.code for finding in findings.alarms]
