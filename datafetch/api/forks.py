"""Run a trial in forked processes, which start from the caller's objects and can neither change nor crash them."""

from __future__ import annotations

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from datafetch.records.alerts import reason_for
from datafetch.values.generators import get_states, global_generators, restore_states
from datafetch.values.secrets import without_secrets
from datafetch.values.state.open_files import detach_open_files

T = TypeVar("T")
_LONGEST_REASON = 400
_LAUNCH = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class TrialFailed(Exception):
    """A trial raised, died or hung. The message says which, as the end of a sentence that begins with "It"."""


def require_fork(caller: str) -> None:
    if "fork" not in multiprocessing.get_all_start_methods():
        raise RuntimeError(f"{caller}() runs its trials in forked processes, which this system does not have.")


def in_forks(
    work: Callable[[], T], seconds: float, ranks: int = 0, watch: Callable[[int], None] | None = None
) -> list[T]:
    """Call `work` in one process or, with `ranks`, in so many that form a process group. Return what each returned.

    Meanwhile `watch` is called again and again with a running process's id. It ends them by raising.
    """
    context, states = multiprocessing.get_context("fork"), get_states(global_generators())
    with tempfile.TemporaryDirectory(prefix="datafetch-") as folder:
        places = [(rank, ranks, Path(folder)) for rank in range(max(ranks, 1))]
        processes = [context.Process(target=_run, args=(work, states, *place)) for place in places]
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        try:
            for process in processes:
                process.start()
            _wait_for(processes, Path(folder), seconds, watch)
        finally:
            for process in filter(lambda one: one.pid, processes):
                # Its workers are in its group.
                with suppress(OSError):
                    os.killpg(process.pid or 0, signal.SIGKILL)
                process.kill()
                process.join()
        # Only our own children wrote these, into a folder that no other user can reach.
        return [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(len(processes))]


def _wait_for(processes: list[Any], folder: Path, seconds: float, watch: Callable[[int], None] | None) -> None:
    deadline = time.monotonic() + seconds
    while running := [one for one in processes if one.is_alive()]:
        _raise_if_failed(processes, folder)
        if time.monotonic() > deadline:
            raise TrialFailed(f"did not end within {seconds:.0f} s")
        if watch:
            watch(running[0].pid)
        # A worker that has inherited the sentinel keeps it open, so that alone does not tell.
        wait([one.sentinel for one in running], 0.02)
    _raise_if_failed(processes, folder)


def _raise_if_failed(processes: list[Any], folder: Path) -> None:
    for rank, process in enumerate(processes):
        if process.exitcode is not None and not (folder / str(rank)).exists():
            reason = folder / f"{rank}.error"
            raise TrialFailed(
                f"raised {reason.read_text()}" if reason.exists() else f"died with code {process.exitcode}"
            )


def _run(work: Callable[[], Any], states: dict[str, bytes], rank: int, ranks: int, folder: Path) -> None:
    try:
        _isolate()
        restore_states(global_generators(), states)  # A fork reseeds Python's generator.
        if ranks:
            os.environ.update(zip(_LAUNCH, map(str, (rank, rank, ranks, ranks)), strict=True))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        result = pickle.dumps(work())
        if ranks:
            torch.distributed.barrier()
        (folder / str(rank)).write_bytes(result)
    except BaseException as error:
        # A worker's exception comes with its traceback, which ends in the cause.
        text = str(error).strip()
        reason = without_secrets(text.splitlines()[-1]) if "Original Traceback" in text else reason_for(error)
        (folder / f"{rank}.error").write_text(" ".join(reason.split())[:_LONGEST_REASON], errors="replace")
    finally:
        os._exit(0)  # The caller's exit handlers and buffers are not ours.


def _isolate() -> None:
    os.setpgid(0, 0)
    detach_open_files()
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    logging.disable()
    warnings.simplefilter("ignore")
    # Neither OpenMP's threads nor CUDA survive a fork.
    torch.set_num_threads(1)
    if torch.cuda.is_initialized() or torch.cuda._is_in_bad_fork():
        vars(torch.cuda)["is_available"] = lambda: False
