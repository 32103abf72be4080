"""Start a producer program, read its frames within size and time limits, and make sure that it ends with us."""

from __future__ import annotations

import fcntl
import json
import os
import select
import shlex
import signal
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from datafetch.producer import FD, LENGTHS, SHARD, SHARDS

_STDERR_BYTES, _PIPE_BYTES = 2000, 1 << 20
# Holds the read end of a pipe of ours, and so outlives us just long enough to end the group, even after kill -9.
_WATCHDOG = 'read _; kill -9 -"$0" 2>/dev/null'


class ProducerError(RuntimeError):
    """The producer failed, or broke the protocol."""


class Child:
    """A running producer program. `close()` kills its process group, and so does collecting this object.

    The thread that reads the samples calls its methods. A second thread only copies the program's stderr.
    """

    def __init__(
        self,
        command: Sequence[str],
        shard: tuple[int, int],
        timeout: float | None,
        most_bytes: int,
        options: Mapping[str, Any],
    ) -> None:
        self._name, self._timeout, self._most_bytes = shlex.join(command)[:200], timeout, most_bytes
        self.last: str | None = None  # the name of the last whole sample
        self._fd, writer = os.pipe()
        with suppress(OSError, AttributeError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        env = {**os.environ, **(options.get("env") or {}), FD: str(writer), SHARD: str(shard[0]), SHARDS: str(shard[1])}
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[writer],
                env=env,
                cwd=options.get("cwd"),
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._fd)
            raise ProducerError(f"The producer {self._name} could not be started: {error}.") from None
        finally:
            os.close(writer)
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self._process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        self._stderr, self._poll = bytearray(), select.poll()
        self._poll.register(self._fd, select.POLLIN)
        self._echo = threading.Thread(target=_echo, args=(self._process.stderr, self._stderr), daemon=True)
        self._echo.start()
        self.close = weakref.finalize(self, _end, self._process, watchdog, self._fd, os.getpid())

    def frame(self) -> tuple[dict[str, Any], list[Any]]:
        """Read the next frame, and return its JSON object and its buffers."""
        length, head_length = LENGTHS.unpack(self._read(LENGTHS.size).data)
        if length > self._most_bytes or not 2 <= head_length <= length - 4:
            if length >= 1 << 40 or length <= self._most_bytes:
                raise self.error("sent garbage in place of a frame")
            raise self.error(
                f"sent a frame of {length:,} bytes, past the limit of {self._most_bytes:,} (max_frame_bytes)"
            )
        try:
            head = json.loads(self._read(head_length).tobytes())
            sizes = head.get("buffers", [])
            if not all(type(size) is int and size >= 0 for size in sizes) or sum(sizes) != length - 4 - head_length:
                raise ValueError("its buffers do not add up to its length")
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise self.error(f"sent garbage in place of a frame ({error})") from None
        # A buffer each, so that arrays are aligned and one that is kept does not keep the others.
        return head, [self._read(size) for size in sizes]

    def _read(self, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        view, waited = data.data, 0.0
        while view:
            if self._poll.poll(100):
                count, waited = os.readv(self._fd, [view]), 0.0
                if not count:
                    raise self.error("ended with no closing frame", has_ended=True)
                view = view[count:]
            elif self._process.poll() is not None and not self._poll.poll(0):
                # Something that it started still holds the pipe.
                raise self.error("ended with no closing frame", has_ended=True)
            elif self._timeout is not None and (waited := waited + 0.1) >= self._timeout:
                raise self.error(f"was silent for {self._timeout:g} s (timeout)")
        return data

    def finish(self) -> None:
        """Wait for the program to exit after its closing frame, and raise if its exit code is not zero."""
        with suppress(subprocess.TimeoutExpired):
            if self._process.wait(min(self._timeout or 10, 10)):
                raise self.error("failed after its closing frame", has_ended=True)

    def error(self, what: str, *, has_ended: bool = False) -> ProducerError:
        """Stop the program, and return an error with `what` it did, its exit code, last sample and stderr."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2 if has_ended else 0)
        code = self._process.returncode
        self.close()
        self._echo.join(1)
        ending = (
            "" if code is None else f", with exit code {code}" + (f" ({signal.strsignal(-code)})" if code < 0 else "")
        )
        last = "It sent no sample." if self.last is None else f"Its last sample was {self.last!r}."
        stderr = self._stderr.decode(errors="replace").strip()
        return ProducerError(
            f"The producer {self._name} {what}{ending}. {last}" + (f" Its stderr ends:\n{stderr}" if stderr else "")
        )


def _echo(pipe: Any, tail: bytearray) -> None:
    """Copy the program's stderr to ours, and keep the end of it in `tail` for error messages."""
    with pipe:
        while chunk := os.read(pipe.fileno(), 1 << 16):
            tail[:] = (tail + chunk)[-_STDERR_BYTES:]
            with suppress(OSError):
                os.write(2, chunk)


def _end(process: subprocess.Popen[bytes], watchdog: subprocess.Popen[bytes], fd: int, owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked worker's copy
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    watchdog.kill()
    watchdog.communicate()
    process.wait()
    os.close(fd)
