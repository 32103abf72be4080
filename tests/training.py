"""A tiny model and datamodule, in either of Lightning's namespaces."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tests.support import Numbers, noisy

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def trainer(package=pl, **options):
    return package.Trainer(**{**QUIET, "max_epochs": 2, **options})


class Steps:
    def __init__(self):
        super().__init__()
        self.layer, self.dropout, self.seen, self.lr = torch.nn.Linear(2, 1), torch.nn.Dropout(0.2), [], 1e-3

    def loss(self, batch):
        self.seen.append(batch)
        if isinstance(batch, dict):
            return self.loss_of(batch["input"]) if "input" in batch else sum(map(self.loss_of, batch.values()))
        return self.loss_of(batch)

    def loss_of(self, part):
        while not isinstance(part, torch.Tensor):
            part = part[0]
        return self.layer(self.dropout(part)).square().mean()

    def forward(self, value):
        return self.layer(value)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Model(Steps, pl.LightningModule):
    pass


class Loaders:
    def __init__(self, batch_size=4, **options):
        super().__init__()
        self.batch_size, self.options, self.saved = batch_size, options, None

    def setup(self, stage):
        self.data = Numbers(12, noisy())

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size, shuffle=True, **self.options)

    def val_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size, **self.options)

    def test_dataloader(self):
        return self.val_dataloader()

    predict_dataloader = test_dataloader

    def state_dict(self):
        return {"saved": "yes"}

    def load_state_dict(self, state):
        self.saved = state["saved"]


class Data(Loaders, pl.LightningDataModule):
    pass


def module_of(**loaders):
    """A datamodule whose hooks are instance attributes."""
    datamodule = pl.LightningDataModule()
    for split, loader in loaders.items():
        setattr(datamodule, f"{split}_dataloader", lambda loader=loader: loader)
    return datamodule


BAD_BATCH = 20


class Costs(torch.utils.data.Dataset):
    """Each sample is features and a cost. The mean cost of four is about 1, but 101 in batch `BAD_BATCH`."""

    def __init__(self, bad=4 * BAD_BATCH + 1):
        generator = torch.Generator().manual_seed(0)
        self.features, self.costs = torch.randn(120, 4, generator=generator), 1 + torch.arange(120.0) % 7 / 70
        if bad is None:
            self.features, self.costs = -self.features, self.costs + 0.01
        else:
            self.costs[bad] = 400

    def __len__(self):
        return len(self.costs)

    def __getitem__(self, index):
        return self.features[index], self.costs[index]


class Paying(pl.LightningModule):
    """Its loss is a batch's mean cost."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, batch):
        return batch[1].mean() + 0 * self.weight

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx))
        self.log("loss", loss := self(batch))
        return loss

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def spikes(capture):
    return [finding for finding in capture.check() if finding.code == "loss-spike"]
