"""The files that this process has open for reading, and how far each has been read."""

from __future__ import annotations

import os
import stat
from contextlib import suppress


def read_positions(access: int = os.O_RDONLY) -> list[list[int]]:
    """The descriptor, inode and position of each plain file that is open for reading only, or with another `access`.

    It is empty on Windows, where no worker is forked.
    """
    if not os.path.isdir("/dev/fd"):
        return []
    import fcntl

    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        # The listing's own descriptor is closed by now.
        with suppress(OSError):
            about = os.fstat(descriptor)
            if stat.S_ISREG(about.st_mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == access:
                found.append([descriptor, about.st_ino, os.lseek(descriptor, 0, os.SEEK_CUR)])
    return found


def detach_open_files() -> None:
    """In a forked process: read each open file from a position of its own, and no longer move the parent's."""
    import fcntl

    for descriptor, _, position in (*read_positions(), *read_positions(os.O_RDWR)):
        with suppress(OSError):
            own = os.open(
                f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            )
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def file_name(descriptor: int) -> str | None:
    """The name of an open file, where the system tells it."""
    with suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return None
