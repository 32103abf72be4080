"""What `audit` finds for common loaders under each trainer. Those whose library is not installed are left out."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import datafetch

_COUNT, _BATCH, _WORKERS = 192, 4, 2
_ROWS = [{"x": row} for row in np.random.default_rng(0).normal(size=(_COUNT, 12)).astype("float32")]
Make = Callable[[], Any]


def _plain(folder: Path) -> Make:
    return lambda: DataLoader(_ROWS, _BATCH, shuffle=True, num_workers=_WORKERS)


def _stateful(folder: Path) -> Make:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return lambda: StatefulDataLoader(_ROWS, _BATCH, shuffle=True, num_workers=_WORKERS)


def _datasets(folder: Path, buffer: int = 0) -> Make:
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    table = datasets.Dataset.from_list(_ROWS)

    def make() -> Any:
        stream = table.to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
        return StatefulDataLoader(stream.with_format("torch"), _BATCH, num_workers=_WORKERS)

    return make


def _webdataset(folder: Path) -> Make:
    import webdataset as wds

    shards = [str(folder / f"{at}.tar") for at in range(4)]
    for at, shard in enumerate(shards):
        with wds.TarWriter(shard) as tar:
            for index in range(at, _COUNT, 4):
                tar.write({"__key__": str(index), "x.npy": _ROWS[index]["x"]})

    def make() -> Any:
        stream = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1).decode()
        return DataLoader(
            stream.map(lambda one: {"x": one["x.npy"]}).compose(_without_key), _BATCH, num_workers=_WORKERS
        )

    return make


def _without_key(samples: Any) -> Any:
    return ({"x": one["x"]} for one in samples)


def _litdata(folder: Path) -> Make:
    import litdata

    cache = litdata.streaming.Cache(str(folder), chunk_size=16)
    for index, row in enumerate(_ROWS):
        cache[index] = row
    cache.done()
    cache.merge()
    return lambda: litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True), batch_size=_BATCH, num_workers=_WORKERS
    )


def _mosaic(folder: Path) -> Make:
    import streaming

    with streaming.MDSWriter(out=str(folder), columns={"x": "ndarray"}, size_limit=1 << 11) as writer:
        for row in _ROWS:
            writer.write(row)

    def make() -> Any:
        streaming.base.util.clean_stale_shared_memory()
        stream = streaming.StreamingDataset(local=str(folder), shuffle=True, batch_size=_BATCH)
        return streaming.StreamingDataLoader(stream, batch_size=_BATCH, num_workers=_WORKERS)

    return make


_SOURCES: dict[str, tuple[str, Callable[[Path], Make]]] = {
    "DataLoader": ("torch", _plain),
    "StatefulDataLoader": ("torchdata", _stateful),
    "datasets stream": ("datasets", _datasets),
    "datasets stream, shuffled": ("datasets", lambda folder: _datasets(folder, 16)),
    "WebDataset": ("webdataset", _webdataset),
    "litdata": ("litdata", _litdata),
    "Mosaic": ("streaming", _mosaic),
}


def _under_lightning(make: Make) -> Any:
    import lightning

    module = lightning.LightningDataModule()
    vars(module)["train_dataloader"] = make
    return module


def _under_transformers(make: Make) -> Any:
    """The Trainer makes its own loader, so it gets the dataset."""
    import torch
    import transformers

    options = {"use_cpu": True, "report_to": [], "remove_unused_columns": False, "max_steps": 1}
    sizes = {"per_device_train_batch_size": _BATCH, "dataloader_num_workers": _WORKERS}
    arguments = transformers.TrainingArguments(tempfile.gettempdir(), **options, **sizes)
    return transformers.Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=make().dataset)


def resumes() -> None:
    from transformers import Trainer  # noqa: F401  (or each trial would import it again)

    ways = {"state_dict": lambda make: make(), "Lightning": _under_lightning, "transformers": _under_transformers}
    for name, (package, prepare) in _SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            make = prepare(Path(folder)) if importlib.util.find_spec(package) else None
            for way, source in ways.items() if make else ():
                findings = datafetch.audit(lambda source=source, make=make: source(make))
                said = [f"{one.severity}: {one.message.partition('. ')[0]}" for one in findings]
                print(f"{name}, {way}: {'; '.join(said) or findings.skipped.get('broken-resume', 'exact')}", flush=True)
