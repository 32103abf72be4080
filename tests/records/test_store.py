import gc
import pickle
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from datafetch.records.store import Store, parse_budget
from tests.support import Items, Numbers, noisy, outputs, printed


def recorded(dataset, level="values", batch_size=4, **options):
    loader = datafetch.wrap(DataLoader(dataset, batch_size))
    with loader.data_fetcher.enable(level, **options):
        for _ in loader:
            pass
    return loader.data_fetcher.capture


@pytest.mark.parametrize(("text", "size"), [("256MiB", 2**28), ("1.5 GB", 15 * 10**8), ("10k", 10**4), (77, 77)])
def test_budgets(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize("text", ["lots", "-1", -1, None, True, float("nan"), "1 MiBs"])
def test_a_bad_budget_is_named(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_budget(text)


def test_values_stop_at_the_budget_and_records_go_on():
    capture = recorded(Items([torch.full((64, 64), float(at)) for at in range(200)]), budget="1MiB")
    loaded = outputs(capture, "load_sample")
    assert [record.index for record in loaded] == list(range(200))
    kept = [record.kept for record in loaded]
    assert kept == sorted(kept, reverse=True)
    assert 10 < sum(kept) < 64
    assert loaded[-1].value is None
    assert loaded[-1].summary.fields[0].max == 199
    assert "the values of the others were dropped" in " ".join(printed(capture).split())


@pytest.mark.parametrize("level", ["light", "values"])
def test_real_memory_stays_within_the_budget(level):
    recorded(Numbers(8, noisy()), level)
    tracemalloc.start()
    capture = recorded(Numbers(1200, noisy()), level, budget=1_000_000)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    del capture
    gc.collect()
    held -= tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 600_000 < held < 1_200_000


def test_totals_stay_exact_and_faulty_batches_outlast_ordinary_ones():
    items = [torch.tensor([float(at)]) for at in range(400)]
    items[390] = torch.tensor([torch.nan])
    capture = recorded(Items(items), "stats", budget=50_000)
    assert len(outputs(capture, "load_sample")) < 200
    assert capture.select(index=390).records
    table = " ".join(printed(capture).split())
    assert "100 batches, 400 samples" in table
    assert "0..399" in table
    assert "batches were dropped. The table counts them." in table


def test_every_records_one_batch_in_n():
    assert [record.batch for record in outputs(recorded(Numbers(40), every=3), "collate")] == [0, 3, 6, 9]


def test_findings_say_what_every_passed_over():
    notes = recorded(Numbers(40), "light", every=3).check().notes
    assert notes == ["Only one batch in 3 was recorded (every=3). The others were not judged."]


def test_findings_say_how_many_faulty_batches_the_budget_dropped():
    findings = recorded(Items(torch.full((1200, 2), torch.nan)), "light", budget="100kB").check()
    named = len(findings[0].indices)
    assert 0 < named < 1200
    assert f"held {named} of 1,200 samples" in findings.notes[0]
    assert f"{(1200 - named) // 4} were faulty too" in findings.notes[0]


def test_large_batches_that_are_dropped_leave_little_behind():
    logs = recorded(range(2048 * 12), "light", 2048)._selection.store.logs
    store, pickles = Store(0), list(map(pickle.dumps, logs))
    tracemalloc.start()
    for one in pickles:
        store.add(pickle.loads(one), with_values=False)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1_000_000
    assert store.dropped["train", 0].samples == 2048 * 12
