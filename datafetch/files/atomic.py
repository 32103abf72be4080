"""Replace a file in one step, so that a failure leaves the old one whole, and keep it as private as it was."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def checked_destination(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    return path


def create(path: Path, like: Path) -> int | None:
    """Make an empty file with the group and mode of `like`, if that exists, except that its owner can write to it.

    Return the mode that it has without that exception. It raises `FileExistsError` if `path` is taken.
    """
    try:
        earlier = like.stat()
    except FileNotFoundError:
        path.touch(exist_ok=False)
        return None
    path.touch(0o600, exist_ok=False)
    mode = stat.S_IMODE(earlier.st_mode)
    if path.stat().st_gid != earlier.st_gid:
        try:
            os.chown(path, -1, earlier.st_gid)
        except OSError:
            mode &= ~0o070 | (mode & 0o007) << 3  # Another group gets no more than everyone has.
    _set_mode(path, mode | 0o600)
    return mode


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # Some file systems, such as FAT and mounted buckets, have no modes.
        path.chmod(mode)


@contextmanager
def writable(path: Path) -> Iterator[None]:
    """Let the owner of a read-only file write to it inside a block."""
    if (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IWUSR:
        yield
        return
    _set_mode(path, mode | stat.S_IWUSR)
    try:
        yield
    finally:
        _set_mode(path, mode)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Give an empty file beside `path`, which then takes its place, with its mode or with that of `like`."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        mode = create(draft, like or path)
        yield draft
        if mode is not None:
            _set_mode(draft, mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
