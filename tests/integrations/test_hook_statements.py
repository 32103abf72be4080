import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import datafetch
from tests.training import Data, Model, module_of


def add_noise(self, batch, dataloader_idx):
    noise = torch.rand(len(batch), 1)
    batch = batch + noise
    return batch


@pytest.mark.parametrize("owner", [Data, Model])
def test_a_transfer_hooks_statements_are_recorded_with_the_samples_files(tmp_path, owner):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.load(tmp_path / "row.npy")

    np.save(tmp_path / "row.npy", np.ones(2, "float32"))
    loader = DataLoader(Rows(), 2)
    hooked = type("Hooked", (owner,), {"on_after_batch_transfer": add_noise, "train_dataloader": lambda self: loader})()
    source, model = (hooked, None) if owner is Data else (module_of(train=loader), hooked)
    capture = datafetch.peek(source, split="train", model=model).select(stage="per_batch_transform_on_device")
    assert [line.op for line in capture.lines][:2] == ["noise = torch.rand(len(batch), 1)", "batch = batch + noise"]
    assert {tuple(log.files) for log, _ in capture._selection.records.parts} == {((str(tmp_path / "row.npy"),),) * 2}
