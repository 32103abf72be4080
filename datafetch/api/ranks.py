"""Run a scan on several ranks under Lightning Fabric, and merge what they saw."""

from __future__ import annotations

import functools
import multiprocessing
import os
import random
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric

from datafetch.api.fabric_config import FabricConfig
from datafetch.api.rewind import Rewind
from datafetch.capture import Capture
from datafetch.files.reading import read
from datafetch.integrations.lightning.fabric import starts_children
from datafetch.integrations.torch.distributed import of_all_ranks

Job = Callable[[Any], Capture]
_SETTINGS = ("MASTER_ADDR", "MASTER_PORT", "LT_CLI_USED")


def on_ranks(config: FabricConfig, job: Job) -> Capture:
    """Call `job(fabric)` on each rank, and merge the captures that it returns."""
    if not isinstance(config, FabricConfig):
        raise TypeError(f"fabric= takes a datafetch.FabricConfig, but got a {type(config).__name__}.")
    kwargs, is_launched = config.as_kwargs(), "WORLD_SIZE" in os.environ and "RANK" in os.environ
    if config.num_nodes > 1 and not (is_launched or {"MASTER_ADDR", "SLURM_NTASKS"} & set(os.environ)):
        raise ValueError(f"num_nodes={config.num_nodes} needs a launcher. Start this on each node with torchrun.")
    if kwargs["strategy"] == "auto" and (is_launched or config.num_nodes > 1):
        kwargs["strategy"] = "ddp"
    elif kwargs["strategy"] == "auto" and config.devices != 1:
        # Fabric's own choice would start the whole program again for each rank.
        can_fork = config.accelerator == "cpu" and "fork" in multiprocessing.get_all_start_methods()
        kwargs["strategy"] = "ddp_fork" if can_fork else "ddp_spawn"
    before = {name: os.environ.get(name) for name in _SETTINGS}
    try:
        with Rewind(), tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
            fabric = Fabric(**kwargs)
            fabric.launch(functools.partial(_on_rank, job, Path(folder), starts_children(fabric)))
            store = read(sorted(Path(folder).glob("*.db")), into_memory=True)
    finally:
        for name in (name for name, value in before.items() if value is None):
            os.environ.pop(name, None)
    store.run.setup = config.as_loggable_dict()
    capture = Capture(store)
    if fabric.loggers:
        fabric.log_dict({"data/records": len(capture.records), "data/findings": len(capture.check().alarms)})
        for logger in fabric.loggers:
            logger.finalize("success")
    return capture


def _on_rank(job: Job, folder: Path, is_child: bool, fabric: Fabric) -> None:
    if is_child:
        # OpenMP's threads do not survive a fork, and the ranks share the cores anyway.
        torch.set_num_threads(1)
        if "PL_GLOBAL_SEED" not in os.environ:
            # Forked ranks inherit one state, whereas those of an unseeded run each have their own.
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(secrets.randbits(32))
    mine = folder / f"{fabric.global_rank:06}.db"
    job(fabric).save(mine)
    if fabric.world_size > 1 and not (is_child and fabric.world_size == len(fabric.strategy.parallel_devices)):  # type: ignore[attr-defined]
        # The only collective, and after the scan: ranks with unequal numbers of batches cannot hang it.
        files = of_all_ranks(mine.read_bytes())
        for rank, data in enumerate(files) if not is_child or fabric.local_rank == 0 else ():
            (folder / f"{rank:06}.db").write_bytes(data)
    # No rank may close its connections while another still reads.
    fabric.barrier()
