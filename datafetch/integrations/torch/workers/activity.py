"""Work out what a worker, or the loop's own thread, is doing for a loader."""

from __future__ import annotations

import shutil
import signal
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from datafetch.frames import local_values
from datafetch.incidents import stacks
from datafetch.incidents.stacks import StackFrame
from datafetch.incidents.wording import samples_name
from datafetch.incidents.worker_status import WorkerStatus
from datafetch.integrations.frames import module_of
from datafetch.records.incidents import Samples

Listed = Callable[[Sequence[Any]], Samples]
# The functions in which torch moves a tensor to shared memory, or first writes to it there.
_SHARING = {"collate_tensor_fn", "_new_shared", "_share_fd_cpu_", "_share_filename_cpu_", "reduce_storage"}
_NEARLY_FULL = 1 << 20  # bytes


class Activity(NamedTuple):
    doing: str  # such as "loading sample #5"
    samples: Samples = ()
    place: int | None = None  # of the one sample in its batch, where that is known


def of_worker(status: WorkerStatus, listed: Listed, *, is_stream: bool, file: str | None = None) -> Activity:
    """By a worker's status. `file` is one that its variables name."""
    if not status.began:
        return Activity("between batches")
    if status.indices is None:
        return Activity("starting up")
    samples = listed(status.indices)
    if status.place >= len(samples) > 0:
        return Activity(f"collating {samples_name(samples)}", samples)
    if status.place < 0 and len(samples) != 1:
        return Activity(f"loading {samples_name(samples) if samples else 'a batch'} in one call", samples)
    place = max(status.place, 0)
    # A stream reads many samples from the file that it opened last.
    opened = status.file if status.is_file_of_sample or is_stream else None
    return _loading(samples[place], opened or file, is_stream, place) if samples else Activity("loading a batch")


def of_thread(frames: Sequence[FrameType], listed: Listed, *, is_stream: bool) -> Activity:
    """By the variables of torch's frames and ours, for a thread that makes its batches itself."""
    indices, index, doing = None, None, "starting up"
    for frame in reversed(frames):
        module, function = module_of(frame), frame.f_code.co_name
        if function in ("_next_index", "_try_put_index", "_reset") and module.startswith("torch"):
            return Activity("drawing indices from the sampler")
        if function == "_shutdown_workers":
            return Activity("stopping the workers")
        if not module.startswith(("torch.utils.data", "datafetch.recording.loading")):
            continue
        variables = local_values(frame)
        if function == "fetch" and indices is None:
            given, is_batched = variables["possibly_batched_index"], variables["self"].auto_collation
            indices, index = (given, None) if is_batched else ([given], [given])
            doing = "collating" if "collate_fn(" in stacks.text_of(stacks.described(frame)) else "loading"
        if index is None and function != "__getitem__":
            index = next(([variables[name]] for name in ("idx", "index") if name in variables), None)
    file = stacks.file_in_use(frames)
    if indices is None:
        return Activity(doing)
    if is_stream and (doing == "collating" or index in (None, [None])):
        where = f" ({file})" if file else ""
        return Activity(f"{doing} a batch of the stream{where}", ((None, file),) if file else ())
    if doing == "loading" and index is not None:
        return _loading(listed(index)[0], file, is_stream, None)
    samples = listed(list(indices))
    return Activity(f"{doing} {samples_name(samples)}", samples)


def _loading(sample: tuple[Any, str | None], file: str | None, is_stream: bool, place: int | None) -> Activity:
    samples = ((sample[0], sample[1] or file),)
    return Activity(f"loading {samples_name(samples)}{' of its stream' * is_stream}", samples, place)


def lacks_shared_memory(code: int, where: Activity, crashed: Sequence[StackFrame]) -> bool:
    """Whether a worker's exit is for want of shared memory. A mapped file that was cut short gives SIGBUS too."""
    if code != -getattr(signal, "SIGBUS", 0) or not code:
        return False
    is_sharing = any(frame.function in _SHARING for frame in crashed)
    return is_sharing or not where.doing.startswith("loading") or is_shared_memory_full()


def is_shared_memory_full() -> bool:
    try:
        return shutil.disk_usage("/dev/shm").free < _NEARLY_FULL
    except OSError:
        return False
