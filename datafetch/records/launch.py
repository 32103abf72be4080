"""The rank that a launcher has given this process, which is known before it joins its group."""

from __future__ import annotations

import os


def launched_as() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun, `srun` or `mpirun` has set them, or else 0 and 1."""
    # The script of a SLURM job has rank 0 and the job's count of tasks too, even if it never starts them.
    tasks = "SLURM_NTASKS" if os.environ.get("SLURM_PROCID") != "0" else ""
    for names in (
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID", tasks),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ):
        rank, ranks = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks):
            return int(rank), int(ranks)
    return 0, 1
