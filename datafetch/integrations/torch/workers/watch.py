"""Watch one iteration of a loader for stalls, dead workers and growing workers, from the watchdog's thread."""

from __future__ import annotations

import math
import multiprocessing.util
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from datafetch import patches
from datafetch.frames import local_value, local_values
from datafetch.incidents import stacks, watchdog
from datafetch.incidents.stacks import StackFrame
from datafetch.incidents.wording import at_line, batch_name
from datafetch.incidents.worker_status import StatusReader, WorkerStatus
from datafetch.integrations.frames import module_of
from datafetch.integrations.torch.workers import activity
from datafetch.integrations.torch.workers.activity import Activity
from datafetch.integrations.torch.workers.memory import Allowance, MemoryWatch
from datafetch.interrupts import ignoring
from datafetch.recording.samples import SampleTable
from datafetch.recording.sources import FileLists
from datafetch.records.alerts import announce, reason_for, warn
from datafetch.records.incidents import STALL, WORKER_DEATH, WORKER_MEMORY, Incident, Samples, tells_of_shared_memory
from datafetch.records.log import Origin
from datafetch.values.reach import attributes_of

_STDERR = 2
_MOST_PRINTED = 10  # of each code, for one loader
# With workers, a longer gap between two looks is the doing of a step that held the GIL, and no wait for a batch.
_LONGEST_TICK = 2.0
# A scheduler or a person sends these to the whole job. No sample does.
_FROM_OUTSIDE = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
# A dying worker's sockets close a moment before its exit can be seen.
_DYING = 1.0
_NO_WORKER = "No worker is known to be"
_SHARED_MEMORY = (
    "Shared memory is full, and no sample is to blame: workers pass their batches through it. Make /dev/shm larger "
    "(docker run --shm-size), or lower num_workers, prefetch_factor or the batch size."
)
# What outlasts an epoch, by loader: how many incidents of each code it has had, and the time for reading memory.
_LASTING: weakref.WeakKeyDictionary[Any, tuple[Counter[str], Allowance]] = weakref.WeakKeyDictionary()


class ListedFiles:
    """Finds the files that a dataset lists for some indices, for as long as anyone else holds the dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset: Callable[[], Any] = lambda: None
        with suppress(TypeError):  # a list cannot be referred to weakly, and lists no files
            self.dataset = weakref.ref(dataset)

    def __call__(self, indices: Sequence[Any], sources: Sequence[str | None] = ()) -> Samples:
        """`sources` are the samples' files, where their batch was recorded in detail."""
        if any(sources):
            return tuple(zip(indices, sources, strict=True))
        dataset = self.dataset()
        table = SampleTable(None if isinstance(dataset, IterableDataset) else dataset, FileLists(), None)
        table.add(indices)
        return tuple(zip(table.indices, table.sources, strict=True))


class LoaderWatch:
    """Reports the incidents of one `LoaderIteration`.

    The watchdog's thread calls `look`, which reads the count of batches and, only while that stands still, the
    stacks. The loop's thread calls the other methods as workers start and stop. Reports are made under one lock, and
    never in the main thread, where torch's handler for a dead worker may raise at any line.
    """

    def __init__(self, iteration: Any, loader: Any, facts: dict[str, Any]) -> None:
        self._iteration, self._sink, self._facts = weakref.ref(iteration), iteration.sink, facts
        self._origin: Origin = iteration._origin
        self._printed, allowance = _LASTING.setdefault(iteration.instrumentation, (Counter(), Allowance()))
        self.listed = ListedFiles(getattr(loader, "dataset", None))
        self._is_stream = bool(facts.get("stream"))
        self._has_workers = bool(getattr(loader, "num_workers", 0))
        self._folder: _Folder | None = None
        self._workers: list[BaseProcess] = []
        self._memory = MemoryWatch(loader, allowance)
        self.deaths: dict[int, tuple[WorkerStatus, Activity]] = {}  # by worker
        self._lock, self._process = threading.RLock(), os.getpid()
        self._has_failed = self._is_over = False
        self._is_vague = False  # whether this wait has been reported without a worker to name
        self._received, self._waited, self._has_stalled, self._began = -1, 0.0, False, time.monotonic()
        watchdog.add(self)
        if sessions := self._sink.sessions:
            for session in sessions:
                session.begin_iteration()
            watchdog.wake()
            self._show_crashes()

    def new_folder(self) -> Path:
        """Where the workers that are about to start are to keep their status."""
        self._folder, self.deaths = _Folder(), {}
        return self._folder.path

    def attach(self, iterator: Any) -> None:
        """Watch the workers of torch's iterator. MONAI's may be threads, which cannot die alone."""
        self._workers = [one for one in getattr(iterator, "_workers", ()) if isinstance(one, BaseProcess)]

    def take_over(self, earlier: LoaderWatch) -> None:
        """Go on with the persistent workers of the last epoch."""
        self._folder, self._workers, self.deaths = earlier._folder, earlier._workers, earlier.deaths
        earlier.release()

    def release(self) -> None:
        """Have a last look at the workers, which are about to be stopped."""
        self.settle()
        self._workers, self._folder = [], None

    @property
    def patience(self) -> float:
        sessions = () if self._has_workers or self._is_over else self._sink.sessions
        return min((session.settings.stall for session in sessions), default=math.inf)

    def look(self, passed: float) -> bool:
        if self._has_failed or not (sessions := self._sink.sessions):
            return False
        stall = min(session.settings.stall for session in sessions)
        self._guarded(self._look, stall, min(passed, time.monotonic() - self._began))
        return True

    def ended(self) -> None:
        """The loader has run out."""
        self.settle()
        self._is_over = True

    def settle(self) -> None:
        if self._workers and self._process == os.getpid() and self._sink.sessions and not sys.is_finalizing():
            if self._unreported_exits() or self._memory.is_suspect:
                self._aside(self._settle)
            # The watchdog may be in the middle of a report.
            with self._lock:
                pass

    def raised(self, error: BaseException) -> None:
        """Report the cause of an exception that is leaving torch's iterator, if it is a matter of the workers."""
        if isinstance(error, ConnectionError | EOFError | FileNotFoundError) and "worker process" not in str(error):
            deadline = time.monotonic() + _DYING
            while self._workers and not (self.deaths or self._unreported_exits()) and time.monotonic() < deadline:
                time.sleep(0.01)
        if self._has_workers and tells_of_shared_memory(reason_for(error)) and self._sink.sessions:
            message = f"A worker could not hand over its batch ({batch_name(self._now())}). {_SHARED_MEMORY}"
            self._aside(self._report, WORKER_DEATH, message, "shared memory")
        self.settle()

    def failed_to_start(self, error: BaseException) -> None:
        """A worker may die so soon that torch raises while it is still making the iterator."""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "__init__" and "_workers" in attributes_of(made := local_value(frame, "self")):
                self.attach(made)
        self.raised(error)

    def _aside(self, work: Callable[..., None], *args: Any) -> None:
        """Do work in a thread. In the main one, torch's SIGCHLD handler may raise at any line, and must get through."""
        if threading.current_thread() is not threading.main_thread():
            self._guarded(work, *args)
        elif not multiprocessing.util.is_exiting():
            thread = threading.Thread(target=self._guarded, args=(work, *args), name="datafetch-report", daemon=True)
            thread.start()
            thread.join()

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            with self._lock:
                work(*args)
        except Exception as error:
            self._has_failed = True
            message = f"datafetch stopped watching a loader after a fault of its own: {reason_for(error)}"
            self._sink.note(message)
            warn(message)

    def _show_crashes(self) -> None:
        """Without workers, a crash ends this process, and only faulthandler can still say where."""
        if not self._has_workers:
            with ignoring(OSError, RuntimeError):
                patches.dump_stack_on_crash(_STDERR, all_threads=True)

    def _now(self) -> Origin:
        """The batch that the loop gets next."""
        if (iteration := self._iteration()) is not None:
            self._origin = iteration.next_origin
        return self._origin

    def _report(
        self, code: str, message: str, cause: str, samples: Samples = (), stack: Sequence[StackFrame] = ()
    ) -> None:
        origin = self._now()
        incident = Incident(code, origin, message, samples, stacks.users_line(stack), cause=cause)
        for session in self._sink.sessions:
            session.learn(origin, self._facts)
            session.archive.add_incident(incident)
        self._printed[code] += 1
        if self._printed[code] <= _MOST_PRINTED:
            more = " Later ones are only in the report." * (self._printed[code] == _MOST_PRINTED)
            announce(code, message + more, stacks.shown(stack))

    def _look(self, stall: float, passed: float) -> None:
        if (iteration := self._iteration()) is None:
            return
        self._show_crashes()
        self._report_deaths()
        if self._is_over:
            return
        if self._memory.read(self._workers, iteration.received):
            self._report_growth()
        has_moved, self._received = iteration.received != self._received, iteration.received
        # After a long gap, native code has held the GIL, and it is in the stack for just this moment.
        is_held_up = passed > stall and not self._has_workers
        frames = [] if has_moved and not is_held_up else _waiting_frames(iteration)
        if has_moved or not frames:
            self._waited, self._has_stalled, self._is_vague = 0.0, False, False
        if frames:
            self._waited += passed if is_held_up else min(passed, _LONGEST_TICK)
            # The first tick may have begun before the wait did.
            if self._waited >= stall + watchdog.TICK * (not is_held_up) and not self._has_stalled:
                self._has_stalled = True
                self._report_stall(frames, stall)

    def _settle(self) -> None:
        self._report_deaths()
        if self._memory.is_suspect:
            self._report_growth()

    def _reader(self, worker: int) -> StatusReader:
        return StatusReader((self._folder or _Folder()).path / str(worker))

    def _report_stall(self, frames: list[FrameType], stall: float) -> None:
        if any(frame.f_code.co_name == "_get_data" for frame in frames):
            who, where, stack = self._stuck_worker()
            if who == _NO_WORKER:
                # A worker that is slow to start may yet get stuck within this same wait.
                self._waited, self._has_stalled, was_vague, self._is_vague = 0.0, False, self._is_vague, True
                if was_vague:
                    return
        else:
            who, stack = "Its own thread is", list(map(stacks.described, frames))
            where = activity.of_thread(frames, self.listed, is_stream=self._is_stream)
        line = stacks.users_line(stack)
        message = f"The loop has waited {stall:g} s for a batch ({batch_name(self._now())}). "
        message += f"{who} {where.doing}{at_line(line)}."
        self._report(STALL, message, line.place if line else where.doing, where.samples, stack)

    def _stuck_worker(self) -> tuple[str, Activity, list[StackFrame]]:
        workers = self._workers
        statuses = {number: self._reader(number).status() for number in range(len(workers))}
        busy = [number for number, status in statuses.items() if status.began and number not in self.deaths]
        if not busy:
            doing = "busy with a batch, so the workers are still starting, or it was lost on its way from one"
            full = f". {_SHARED_MEMORY[:-1]}" if activity.is_shared_memory_full() else ""
            return _NO_WORKER, Activity(doing + full), []
        number = min(busy, key=lambda one: statuses[one].began)
        reader, process = self._reader(number), workers[number].pid or 0
        answer = reader.ask()
        stack, file = (answer.stack, answer.file) if answer else (reader.force_stack(process), None)
        # A worker that is only slow may have gone on meanwhile.
        status = later if (later := reader.status()).began == statuses[number].began else statuses[number]
        where = activity.of_worker(status, self.listed, is_stream=self._is_stream, file=file)
        return f"Worker {number} (pid {process}) is", where, stack if status is later else []

    def _unreported_exits(self) -> dict[int, int]:
        """By worker, the exit codes of those that did not end in the ordinary way."""
        codes = {number: _exit_code(one) for number, one in enumerate(self._workers) if number not in self.deaths}
        ended = {number: code for number, code in codes.items() if code is not None}
        return {number: code for number, code in ended.items() if code or self._reader(number).status().began}

    def _report_deaths(self) -> None:
        workers = self._workers
        for number, code in {} if multiprocessing.util.is_exiting() else self._unreported_exits().items():
            reader = self._reader(number)
            status, crashed = reader.status(), reader.crash_stack()
            where = activity.of_worker(status, self.listed, is_stream=self._is_stream)
            stack = stacks.inside(crashed, "_worker_loop")
            how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
            message = f"Worker {number} (pid {workers[number].pid}; {batch_name(self._now())}) {how}"
            if how.endswith(_FROM_OUTSIDE):
                where, stack = Activity("ended"), []
                message += ", which came from outside, as when a job is preempted. No sample is to blame."
            elif activity.lacks_shared_memory(code, where, stack):
                where, stack, message = Activity("sharing"), [], f"{message}. {_SHARED_MEMORY}"
            else:
                message += f" while it was {where.doing}{at_line(stacks.users_line(stack))}."
            if how.endswith("SIGKILL"):
                message += " The kernel does that when memory runs out, not always to the process that took it."
            self.deaths[number] = status, where
            self._memory.has_died = True
            line = stacks.users_line(stack)
            self._report(WORKER_DEATH, message, f"{how} {line and line.place}", where.samples, stack)

    def _report_growth(self) -> None:
        found = self._memory.verdict(self.listed.dataset(), self._reader)
        # Each epoch's new workers grow in the same way.
        if found is not None and not self._printed[WORKER_MEMORY]:
            self._report(WORKER_MEMORY, f"{found[0]} ({batch_name(self._now())}). {found[1]}", found[2])


class _Folder:
    """The name of a folder that the first worker makes. It is removed once no watch needs it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.gettempdir(), f"datafetch-{secrets.token_hex(8)}")
        # Unlike weakref's, this finalizer never runs in a forked process, and does run as a spawned rank ends.
        multiprocessing.util.Finalize(self, shutil.rmtree, (self.path, True), exitpriority=-10)


def _waiting_frames(iteration: Any) -> list[FrameType]:
    """The frames below the iteration, of a thread that is waiting for its batch. Empty if none is."""
    for innermost in sys._current_frames().values():
        frames = stacks.frames_from(innermost)
        for depth, frame in enumerate(frames):
            # Only the innermost loader counts, as those around it wait for the same reason.
            if (found := _iteration_in(frame)) is not None:
                if found is iteration:
                    return frames[: depth + 1]
                break
    return []


def _iteration_in(frame: FrameType) -> Any:
    """The iteration for which one of our frames is getting a batch, or making an iterator."""
    function = frame.f_code.co_name
    if function not in ("next", "__next__", "_next_data", "_reset", "instrumented_iterator"):
        return None
    if not module_of(frame).startswith("datafetch.integrations."):
        return None
    variables = local_values(frame, ("self", "iteration"))
    if function == "next":
        return variables.get("self")
    held = getattr(variables.get("self"), "__dict__", {})
    return variables.get("iteration") or held.get("_datafetch_iteration") or held.get("_unused")


def _exit_code(process: BaseProcess) -> int | None:
    """As `Process.exitcode`, but the process is left for torch to find, whose exception would otherwise change."""
    try:
        found = os.waitid(os.P_PID, process.pid or 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (AttributeError, ChildProcessError):  # the system lacks the call, or the process is not our child any more
        return process.exitcode
    return found and (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)


def _signal_name(number: int) -> str:
    return next((one.name for one in signal.Signals if one == number), f"signal {number}")
