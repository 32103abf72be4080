"""The cores and the memory that one rank's trials may use."""

from __future__ import annotations

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

import torch

from datafetch.api.forks import TrialFailed
from datafetch.incidents.cgroups import usable_cores, usable_memory
from datafetch.incidents.memory_growth import memory_of
from datafetch.render import words

# By torchrun, Open MPI and SLURM: how many ranks the node has, and which of them this is.
_LOCAL_RANKS = (
    ("LOCAL_WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_NTASKS_PER_NODE", "SLURM_LOCALID"),
)
# The rest of the memory is left for the model and the system.
_MEMORY_SHARE = 0.7
_SOFT_PAUSE = 1


class Share:
    """This rank's part of the node, within the limits of its control group."""

    def __init__(self) -> None:
        size, rank = next((one for one in _LOCAL_RANKS if os.environ.get(one[0], "").isdigit()), _LOCAL_RANKS[0])
        self.ranks, self._rank = max(1, int(os.environ.get(size) or 1)), int(os.environ.get(rank) or 0)
        # SLURM may have given each task its own cores already.
        own = os.environ.get("SLURM_CPUS_PER_TASK", "") if size.startswith("SLURM") else ""
        self.cores = min(usable_cores(), int(own)) if own.isdigit() else max(1, usable_cores() // self.ranks)
        _, taken = memory_of(os.getpid()) or (0, 0)
        self.memory = int(_MEMORY_SHARE * max(0, min(usable_memory() / self.ranks - taken, _available() / self.ranks)))

    def threads(self) -> int:
        """How many threads torch gets in a trial without workers. Call it before each fork.

        OpenMP's idle threads do not survive a fork, and a child would wait for them. So they are ended first, by the
        call that OpenMP has for this. It starts others when it next needs them.
        """
        threads, release = (
            min(torch.get_num_threads(), self.cores),
            getattr(ctypes.CDLL(None), "omp_pause_resource_all", None),
        )
        return threads if threads > 1 and release and release(_SOFT_PAUSE) == 0 else 1

    def confine(self) -> None:
        """Keep a trial to these cores, and make it the first to go if memory runs out."""
        if self.ranks > 1 and hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[(self._rank * self.cores + at) % len(cores)] for at in range(self.cores)])
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


class MemoryGauge:
    """Follows the memory of a trial and its workers from outside, and ends the trial at a limit."""

    def __init__(self, limit: int) -> None:
        self._limit, self._due, self.peak = limit, 0.0, 0
        self._inherited = _allocated(os.getpid())

    def read(self, process: int) -> None:
        processes = process, *_children_of(process)
        self.note(sum(max(0, _allocated(one) - self._inherited) for one in processes))
        # Only the maps show the pages that were copied on writing. Reading them takes long, and disturbs the trial.
        if (began := time.monotonic()) >= self._due:
            self.note(sum((memory_of(one) or (0, 0))[0] for one in processes))
            self._due = time.monotonic() + 30 * (time.monotonic() - began)

    def note(self, memory: int) -> None:
        self.peak = max(self.peak, memory)
        if memory > self._limit:
            raise TrialFailed(f"took {words.size(memory)} of memory, where {words.size(self._limit)} are to spare")


def _children_of(process: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for task in Path(f"/proc/{process}/task").iterdir():
            children += map(int, (task / "children").read_text().split())
    return children


def _allocated(process: int) -> int:
    """The resident bytes of a process that are no file's, those that it shares with its parent included."""
    with suppress(OSError):
        _, resident, of_files, *_ = map(int, Path(f"/proc/{process}/statm").read_text().split())
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _available() -> float:
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    return float("inf")
