"""Tell which files a sample's code reads."""

from __future__ import annotations

import os
import stat
import sys
from typing import Any

from datafetch import patches
from datafetch.interrupts import ignoring
from datafetch.ops.active import active_recorder

# Code is read as modules are imported and tracebacks are printed, and the system's files for their settings.
_CODE = (".py", ".pyc", ".pyi", ".so", ".pyd")
_LOCKS = (".lock", "filelock")
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/etc/", "/usr/share/zoneinfo/")
_MOST_FILES_OF_A_SAMPLE = 1024
_MOST_FRAMES = 64
_PATHS = (str, bytes, os.PathLike)


def is_data_file(name: str) -> bool:
    """Whether a file is neither code nor one of the system's."""
    return not (name.endswith(_CODE + _LOCKS) or name.startswith(_SYSTEM))


class OpenedFiles:
    """The files that were read for each sample of a batch, in order. Those under `None` were read for the whole."""

    def __init__(self) -> None:
        patches.listen("open", _on_open)
        self.by_sample: dict[int | None, list[str]] = {}
        self.names: dict[int | None, list[str | None]] = {}  # those of the members that were read from archives
        self.missing: dict[int | None, str] = {}  # the latest file that was asked for, but is not there
        self._attempts: list[tuple[int | None, str]] = []

    def add(self, sample: int | None, path: Any) -> None:
        """Take note of an attempt to read `path`. It counts once `check` has found a file of data there."""
        if isinstance(path, _PATHS):
            name = path if type(path) is str else os.fsdecode(path)
            if not ("-packages" in name and (".dist-info" in name or _is_importing())):
                self._attempts.append((sample, name))

    def check(self) -> list[str]:
        """The files of data among the new attempts. Asking the file system about many in one go is much quicker."""
        attempts, self._attempts = self._attempts, []
        return [found for sample, name in attempts if (found := self._file_of(sample, name))]

    def _file_of(self, sample: int | None, name: str) -> str | None:
        known = self.by_sample.setdefault(sample, [])
        if name in known:
            return name
        if not is_data_file(name) or len(known) >= _MOST_FILES_OF_A_SAMPLE:
            return None
        if (status := _status_of(name)) is None or not stat.S_ISREG(status.st_mode):
            if status is None and os.path.splitext(name)[1] and name.isprintable():
                self.missing[sample] = name
            return None
        # A library may open by its absolute path what it was given by a relative one.
        twin = next((one for one in known[-1:] if (last := _status_of(one)) and os.path.samestat(last, status)), None)
        if twin is None:
            known.append(name)
        return twin or name


def _on_open(path: Any, mode: object, flags: int) -> None:
    if (recorder := active_recorder.get()) is not None and not flags & (os.O_WRONLY | os.O_CREAT):
        recorder.reading(path)


def _status_of(name: str) -> os.stat_result | None:
    # os.path.isfile would swallow the TimeoutError of a signal handler, which is an OSError.
    with ignoring(OSError, ValueError):
        return os.stat(name)
    return None


def _is_importing() -> bool:
    frame: Any = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code.co_filename.startswith("<frozen importlib"):
            break
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith("<frozen importlib")
