"""Which batch a loss is tied to, and which number is shown for it, in loops that have no callbacks."""

import itertools
import queue
import threading

import pytest
import torch
from lightning import Fabric
from torch.utils.data import DataLoader

import datafetch
from datafetch.api.everywhere import everywhere
from datafetch.session.settings import Settings
from datafetch.training.run import TrainingRun
from tests.training import BAD_BATCH, Costs, Paying, spikes


def as_it_comes(batches):
    return batches


def through_a_generator(batches):
    yield from batches


def one_ahead(batches):
    batches = iter(batches)
    current = next(batches)
    for following_one in batches:
        yield current
        current = following_one
    yield current


def in_fours(batches):
    batches = iter(batches)
    while some := list(itertools.islice(batches, 4)):
        yield from some


def in_a_thread(batches):
    waiting = queue.Queue(3)

    def fill():
        for batch in itertools.chain(batches, [None]):
            waiting.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    yield from iter(waiting.get, None)


def copied(batches):
    return ([part.clone() for part in batch] for batch in batches)


def changed(batches):
    """Like a copy on a device, these have neither the tensors nor readable numbers of the loader's batches."""
    return ([batch[0] + 1, batch[1] + 1e-3] for batch in batches)


PREFETCHERS = [as_it_comes, through_a_generator, one_ahead, in_fours, in_a_thread]


def train(prefetch, prepare, *, skipped=(), calls_model=True, passes=1):
    loader, model = datafetch.wrap(DataLoader(Costs(), 4)), Paying()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with loader.data_fetcher.watch(model, None, optimizer):
        for _ in range(2):
            for at, batch in enumerate(prefetch(prepare(loader))):
                for _ in range(0 if at in skipped else passes):
                    (model(batch) if calls_model else model.forward(batch)).backward()
                    optimizer.step()
    return loader.data_fetcher.capture


def blamed(capture):
    return [(spike.origin.epoch, spike.origin.batch) for spike in capture._selection.store.run.spikes]


BOTH_EPOCHS = [(0, BAD_BATCH), (1, BAD_BATCH)]


@pytest.mark.parametrize("prefetch", PREFETCHERS)
@pytest.mark.parametrize("prepare", [as_it_comes, changed])
def test_order_alone_tells_the_batch(prefetch, prepare):
    assert blamed(train(prefetch, prepare, calls_model=False)) == BOTH_EPOCHS


@pytest.mark.parametrize("prefetch", PREFETCHERS)
@pytest.mark.parametrize("prepare", [as_it_comes, copied])
def test_the_models_input_tells_the_batch_whatever_is_skipped_or_repeated(prefetch, prepare):
    call = torch.nn.Module.__call__
    assert blamed(train(prefetch, prepare, skipped=(0, 1, 9, 14, 29), passes=2)) == BOTH_EPOCHS
    assert torch.nn.Module.__call__ is call


@pytest.mark.parametrize("prefetch", PREFETCHERS)
@pytest.mark.parametrize("prepare", [as_it_comes, changed])
@pytest.mark.parametrize("skipped", [(0,), (9, 14)])
def test_a_batch_that_cannot_be_told_is_never_blamed(prefetch, prepare, skipped):
    capture = train(prefetch, prepare, skipped=skipped, calls_model=False)
    if blamed(capture) != BOTH_EPOCHS:
        assert not blamed(capture)
        assert any("went to 101" in note and "could not be told" in note for note in capture.notes)


@pytest.mark.parametrize("compiles_step", [False, True])
def test_compiled_code_is_compiled_once_behind_a_prefetcher(compiles_step):
    loader, model, graphs = datafetch.wrap(DataLoader(Costs(), 4)), torch.nn.Linear(4, 1), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def step(features):
        return model(features)

    compiled = torch.compile(step if compiles_step else model, backend=backend, fullgraph=True)
    with loader.data_fetcher.watch():
        for features, costs in one_ahead(loader):
            (0 * compiled(features).sum() + costs.mean()).backward()
    assert (blamed(loader.data_fetcher.capture), len(graphs)) == ([(0, BAD_BATCH)], 1)


def test_an_endless_loop_that_begins_by_skipping_blames_no_wrong_batch():
    loader, model = datafetch.wrap(DataLoader(Costs(), 4)), Paying()
    endless = changed(batch for _ in itertools.count() for batch in loader)
    with loader.data_fetcher.watch():
        for batch in itertools.islice(endless, 5, 45):
            model(batch).backward()
    assert not blamed(loader.data_fetcher.capture)
    assert any("could not be told" in note for note in loader.data_fetcher.capture.notes)


def test_a_loop_that_skips_its_first_batches_and_moves_the_rest():
    loader, model = datafetch.wrap(DataLoader(Costs(), 4)), Paying()
    with loader.data_fetcher.watch():
        for at, batch in enumerate(loader):
            batch = [batch[0] + 1, batch[1] + 1e-3]
            if at >= 5 and at != 12:
                model(batch).backward()
    assert blamed(loader.data_fetcher.capture) == [(0, BAD_BATCH)]


@pytest.mark.parametrize("prefetch", [as_it_comes, one_ahead, in_a_thread])
@pytest.mark.parametrize("together", [False, True])
def test_two_loaders(prefetch, together):
    fetcher, model = datafetch.BaseDataFetcher(), Paying()
    first, second = (datafetch.wrap(DataLoader(data, 4), fetcher) for data in (Costs(), Costs(bad=None)))
    with fetcher.watch():
        for one, other in zip(prefetch(first), prefetch(second), strict=True):
            if together:
                (model(one) + model(other)).backward()
            else:
                model(one).backward()
                model(other).backward()
    found = {(spike.origin.loader, spike.origin.batch) for spike in fetcher.capture._selection.store.run.spikes}
    assert found == ({(0, BAD_BATCH), (1, BAD_BATCH)} if together else {(0, BAD_BATCH)})


@pytest.mark.parametrize("divide", [lambda loss, n: loss / n, lambda loss, n: loss * (1 / n)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_loss_is_shown_unscaled_and_undivided(divide, is_scaled):
    loader, model = datafetch.wrap(DataLoader(Costs(), 4)), Paying()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", enabled=is_scaled)
    with loader.data_fetcher.watch():
        for accumulated in (15, 1, 4):
            for at, batch in enumerate(loader, 1):
                scaler.scale(divide(model(batch), accumulated)).backward()
                if at % accumulated == 0:
                    scaler.step(optimizer)
                    scaler.update()
    found = loader.data_fetcher.capture._selection.store.run.spikes
    assert [(spike.origin.batch, round(spike.loss)) for spike in found] == [(BAD_BATCH, 101)] * 3


def test_a_mean_that_is_written_as_a_division_stays_a_mean():
    loader, model = datafetch.wrap(DataLoader(Costs(), 4)), Paying()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with loader.data_fetcher.watch():
        for batch in loader:
            ((batch[1].sum() + 0 * model.weight) / len(batch[1])).backward()
            optimizer.step()
    assert "went to 101," in spikes(loader.data_fetcher.capture)[0].message


def test_accumulation_under_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = Paying()
    loader, optimizer = accelerator.prepare(
        datafetch.wrap(DataLoader(Costs(), 4)), torch.optim.SGD(model.parameters(), 0.1)
    )
    with datafetch.fetcher_of(loader).watch() as fetcher:
        for batch in changed(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
    (spike,) = spikes(fetcher.capture)
    assert ("went to 101," in spike.message, spike.indices) == (True, [80, 81, 82, 83])


def test_accumulation_under_fabric():
    fabric, model = Fabric(accelerator="cpu"), torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    loader = fabric.setup_dataloaders(datafetch.wrap(DataLoader(Costs(), 4)))
    with datafetch.fetcher_of(loader).watch(model, None, optimizer) as fetcher:
        for at, (features, costs) in enumerate(one_ahead(loader), 1):
            fabric.backward((0 * model(features).sum() + costs.mean()) / 5)
            if at % 5 == 0:
                optimizer.step()
    (spike,) = spikes(fetcher.capture)
    assert ("went to 101," in spike.message, spike.indices) == (True, [80, 81, 82, 83])


@pytest.mark.parametrize("counts_tokens", [False, True])
def test_a_transformers_trainer_with_accumulation_and_a_resume(tmp_path, counts_tokens):
    transformers = pytest.importorskip("transformers")

    class Net(torch.nn.Linear):
        accepts_loss_kwargs = counts_tokens

        def forward(self, labels, num_items_in_batch=None):
            return {"loss": (labels.sum() + 0 * self.bias.sum()) / (num_items_in_batch or len(labels))}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    def fit(**options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            num_train_epochs=2,
            save_steps=12,
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        InOrder(Net(1, 1), arguments, train_dataset=[{"labels": cost} for _, cost in Costs()]).train(**options)

    fit()
    fetcher = datafetch.BaseDataFetcher()
    with TrainingRun(fetcher, Settings("light")) as training, everywhere(fetcher, training):
        fit(resume_from_checkpoint=str(tmp_path / "checkpoint-12"))
    (spike,) = spikes(fetcher.capture)
    assert spike.indices == [80, 81, 82, 83]
    assert "went to 101," in spike.message
    assert {(one.epoch, one.batch) for one in fetcher.capture.records} == {(1, batch) for batch in range(6, 30)}
