import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import datafetch


class Tagged(Dataset):
    def __init__(self, bad=45, size=64):
        self.paths, self.bad = [f"rows/{at}.bin" for at in range(size)], bad

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"x": torch.full((3,), index / 64), "labels": 7 if index == self.bad else index % 4, "id": index}


def failures(capture):
    return [one for one in capture.check() if one.code == "step-failure"]


def watched(loader, step, error):
    loader = datafetch.wrap(loader)
    with pytest.raises(error), loader.data_fetcher.watch():  # noqa: PT012
        for batch in loader:
            step(batch).backward()
    return failures(loader.data_fetcher.capture)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_new_label_is_named_and_running_numbers_are_not(capsys, workers):
    net, loader = nn.Linear(3, 4), DataLoader(Tagged(), 4, num_workers=workers)
    (failure,) = watched(
        loader, lambda batch: nn.functional.cross_entropy(net(batch["x"]), batch["labels"]), IndexError
    )
    assert (failure.indices, failure.sources) == ([45], ["rows/45.bin"])
    assert "labels holds 7, where all earlier batches had 0..3" in failure.message
    assert failure.message in capsys.readouterr().err


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_longest_sample_of_a_padded_batch_is_named(side):
    rows = [1 + torch.arange(30 if at == 42 else 4 + at % 4) % 5 for at in range(64)]
    positions = nn.Parameter(torch.zeros(16))
    loader = DataLoader(rows, 4, collate_fn=lambda some: nn.utils.rnn.pad_sequence(some, True, padding_side=side))
    (failure,) = watched(loader, lambda ids: (ids + positions[: ids.shape[1]]).sum(), RuntimeError)
    assert failure.indices == [42]
    assert "length of 30" in failure.message


def test_a_label_in_a_list_of_targets_is_named():
    rows = [(torch.ones(2), {"labels": torch.tensor([0, 9 if at == 30 else 1])}) for at in range(40)]
    table = nn.Embedding(2, 1)
    loader = DataLoader(rows, 4, collate_fn=lambda some: tuple(zip(*some, strict=True)))
    (failure,) = watched(loader, lambda batch: sum(table(one["labels"]).sum() for one in batch[1]), IndexError)
    assert failure.indices == [30]


def test_a_last_batch_of_one_is_named_by_its_size():
    norm = nn.BatchNorm1d(3)
    (failure,) = watched(DataLoader(Tagged(None, 33), 4), lambda batch: norm(batch["x"]).sum(), ValueError)
    assert failure.indices == [32]
    assert "it has 1 sample, where earlier batches had 4" in failure.message


def test_an_ordinary_batch_is_named_whole():
    net = nn.Linear(3, 1)
    (failure,) = watched(
        DataLoader(Tagged(None), 4),
        lambda batch: net(batch["x"]).sum() * (1 / int(batch["id"][0] - 40)),
        ArithmeticError,
    )
    assert failure.indices == [40, 41, 42, 43]
    assert "Nothing about its batch stands out" in failure.message


@pytest.mark.parametrize("steps", [0, 3, 100])
def test_an_exception_after_the_loop_is_no_step_failure(steps):
    net, loader = nn.Linear(3, 1), datafetch.wrap(DataLoader(Tagged(), 4))
    with pytest.raises(OSError, match="disk"), loader.data_fetcher.watch():  # noqa: PT012
        for at, batch in enumerate(loader):
            if at == steps:
                break
            net(batch["x"]).sum().backward()
        raise OSError("disk")
    assert not failures(loader.data_fetcher.capture)


class Tagger(nn.Linear):
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}


def test_under_lightning(tmp_path):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tagger(3, 4)

        def training_step(self, batch, _):
            return self.net(batch["x"], batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    monitor = datafetch.DataMonitor(to=tmp_path / "run.db")
    with pytest.raises(IndexError):
        L.Trainer(callbacks=[monitor], accumulate_grad_batches=2, **quiet).fit(Module(), DataLoader(Tagged(), 4))
    (failure,) = failures(datafetch.load(tmp_path / "run.db"))
    assert (failure.indices, failure.step) == ([45], 5)


def test_under_transformers_which_fetches_ahead(tmp_path):
    transformers = pytest.importorskip("transformers")
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    options = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, **quiet
    )
    monitor = datafetch.TransformersMonitor()
    with pytest.raises(IndexError):
        transformers.Trainer(Tagger(3, 4), options, train_dataset=Tagged(), callbacks=[monitor]).train()
    (failure,) = failures(monitor.capture)
    assert failure.indices == [45]
