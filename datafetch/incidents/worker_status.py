"""What a worker is doing, in a form that the consumer can read while the worker is stuck, and after it has died.

Each worker maps a small file. A process that is killed leaves no stack, so the place in the batch must be there
beforehand. It is written by iterators of the standard library, so no Python code runs for a sample.
"""

from __future__ import annotations

import json
import mmap
import operator
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, repeat
from pathlib import Path
from typing import Any, NamedTuple

from datafetch import patches
from datafetch.incidents import stacks
from datafetch.incidents.gil_alarm import STACK_SIGNAL
from datafetch.incidents.memory_growth import container_sizes
from datafetch.incidents.stacks import StackFrame
from datafetch.interrupts import faults, ignoring
from datafetch.recording.opened_files import is_data_file
from datafetch.values.secrets import data_without_secrets

# The file begins with these 64-bit numbers. Then come the name of the last opened file, and the batch's indices.
_BEGAN, _PLACE, _INDICES_SIZE, _NAME_SIZE, _NAME_PLACE, _QUESTION, _HAS_HANDLER = range(7)
_NAME_AT, _INDICES_AT, _SIZE = 64, 4096, 1 << 16
_NO_PLACE = -1
_LISTEN_EVERY, _ANSWER_WITHIN = 0.25, 1.0  # seconds
_SECOND = operator.itemgetter(1)


class _Followed(list[Any]):
    """A batch's indices. Iterating them writes the place of each into the status, and at the end their number."""

    __slots__ = ("numbers",)
    numbers: memoryview

    def __iter__(self) -> Iterator[Any]:
        places = map(self.numbers.__setitem__, repeat(_PLACE), count())
        return map(_SECOND, zip(places, super().__iter__(), strict=False))


class StatusWriter:
    """The worker's side. The thread that loads makes it and calls its methods.

    It starts a second thread, which only answers the consumer's questions, so that a stuck worker can still be asked.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        # Written out first, as a full disk would otherwise show only as a crash when the map is used.
        path.write_bytes(bytes(_SIZE))
        with path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), _SIZE)
        self._numbers = memoryview(self._map)[:_NAME_AT].cast("q")
        self._path, self._thread = path, threading.get_ident()
        self.dataset: Any = None
        self.begin(None)
        dump = os.open(path.with_suffix(".stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Other threads run on during a crash, and reading their stacks can crash again before ours is written.
        patches.dump_stack_on_crash(dump, all_threads=False)
        threading.Thread(target=self._listen, name="datafetch-listener", daemon=True).start()
        if patches.dump_stacks_on_signal(STACK_SIGNAL, dump):
            # So the signal goes to the listener, and interrupts no system call of the user's code.
            signal.pthread_sigmask(signal.SIG_BLOCK, {STACK_SIGNAL})
            self._numbers[_HAS_HANDLER] = 1
        patches.listen("open", self._on_open)

    def begin(self, indices: Any) -> None:
        """Write down the start of a batch or, with `None`, of the worker or its stream."""
        numbers = self._numbers
        try:
            # A tensor is slow to pickle.
            data = pickle.dumps(indices.tolist() if hasattr(indices, "tolist") else indices)
        except faults():
            data = pickle.dumps([])
        size = len(data) if len(data) <= _SIZE - _INDICES_AT else 0
        self._map[_INDICES_AT : _INDICES_AT + size] = data[:size]
        numbers[_INDICES_SIZE], numbers[_PLACE], numbers[_NAME_PLACE] = size, _NO_PLACE, _NO_PLACE
        numbers[_BEGAN] = time.monotonic_ns()

    def following(self, indices: list[Any]) -> list[Any]:
        followed = _Followed(indices)
        followed.numbers = self._numbers
        return followed

    def end(self) -> None:
        self._numbers[_BEGAN] = 0

    def _on_open(self, path: Any, mode: object, flags: int) -> None:
        if threading.get_ident() == self._thread:
            is_read = isinstance(path, str | bytes | os.PathLike) and not flags & (os.O_WRONLY | os.O_CREAT)
            if is_read and is_data_file(name := os.fsdecode(path)):
                data = data_without_secrets(name).encode(errors="replace")[: _INDICES_AT - _NAME_AT]
                self._map[_NAME_AT : _NAME_AT + len(data)] = data
                self._numbers[_NAME_SIZE], self._numbers[_NAME_PLACE] = len(data), self._numbers[_PLACE]

    def _listen(self) -> None:
        answered = 0
        while True:
            time.sleep(_LISTEN_EVERY)
            if (question := self._numbers[_QUESTION]) != answered:
                answered = question
                # Whatever fails here, the consumer makes do without an answer.
                with ignoring():
                    self._answer(question)

    def _answer(self, question: int) -> None:
        frames = stacks.frames_from(sys._current_frames()[self._thread])
        stack = stacks.inside(list(map(stacks.described, frames)), "_worker_loop")
        answer = [question, stack, stacks.file_in_use(frames[: len(stack)]), container_sizes(self.dataset)]
        self._path.with_suffix(".answer").write_text(json.dumps(answer))


class WorkerStatus(NamedTuple):
    """What a worker last wrote."""

    began: int = 0  # when it began what it is busy with, in nanoseconds of the monotonic clock; 0 while it is idle
    indices: list[Any] | None = None  # of its batch; there are none while it starts up
    place: int = _NO_PLACE  # of the sample among them, or their number once all are loaded
    file: str | None = None  # the last that it opened
    is_file_of_sample: bool = False


class Answer(NamedTuple):
    """What a living worker says when it is asked."""

    stack: list[StackFrame]
    file: str | None
    sizes: dict[str, int]  # see `container_sizes`


class StatusReader:
    """The consumer's side. A worker that never got as far as its status reads as an idle one.

    It holds nothing but a path, so any thread may use it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def status(self) -> WorkerStatus:
        try:
            data = self._path.read_bytes()
            numbers = memoryview(data)[:_NAME_AT].cast("q")
            # Our own worker wrote this moments ago, in a folder that only this user can enter.
            indices = pickle.loads(data[_INDICES_AT:]) if numbers[_INDICES_SIZE] else []
            indices = None if indices is None else list(indices)
        except faults():  # it may have been caught in the middle of writing
            return WorkerStatus()
        file = data[_NAME_AT : _NAME_AT + numbers[_NAME_SIZE]].decode(errors="replace") or None
        is_of_sample = numbers[_NAME_PLACE] == numbers[_PLACE] != _NO_PLACE
        return WorkerStatus(numbers[_BEGAN], indices, numbers[_PLACE], file, is_of_sample)

    def ask(self) -> Answer | None:
        """The worker's answer, unless native code holds its GIL."""
        question, deadline = time.monotonic_ns(), time.monotonic() + _ANSWER_WITHIN
        with suppress(OSError), self._path.open("r+b") as file:
            file.seek(8 * _QUESTION)
            file.write(question.to_bytes(8, sys.byteorder))
        while time.monotonic() < deadline:
            time.sleep(_LISTEN_EVERY / 5)
            with suppress(OSError, ValueError):
                answered, stack, name, sizes = json.loads(self._path.with_suffix(".answer").read_text())
                if answered == question:
                    return Answer([StackFrame(*one) for one in stack], name, sizes)
        return None

    def force_stack(self, process: int) -> list[StackFrame]:
        """The stack of a worker that does not answer. faulthandler reads it safely only while it stands still."""
        with suppress(OSError, IndexError):
            if memoryview(self._path.read_bytes())[:_NAME_AT].cast("q")[_HAS_HANDLER]:
                self._path.with_suffix(".stack").write_bytes(b"")
                os.kill(process, STACK_SIGNAL)
                time.sleep(_LISTEN_EVERY)
        loading = (one for one in self._dumped("") if any(frame.function == "_worker_loop" for frame in one))
        return stacks.inside(next(loading, []), "_worker_loop")

    def crash_stack(self) -> list[StackFrame]:
        """The stack of the thread that crashed. A thread that native code started has none."""
        return next(iter(self._dumped("Fatal Python error")), [])

    def _dumped(self, after: str) -> list[list[StackFrame]]:
        try:
            text = self._path.with_suffix(".stack").read_text(errors="replace")
        except OSError:
            return []
        return stacks.dumped_stacks(text[text.index(after) :]) if after in text else []
