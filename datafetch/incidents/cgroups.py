"""The limits that Linux's control groups put on this process, as a container or a cluster's scheduler sets them."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from datafetch.interrupts import ignoring

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """How many cores the process can keep busy: those that it may run on, or fewer under a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """The bytes of the machine's memory, or fewer under a limit."""
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that sets a limit. Versions 1 and 2 name their files differently."""
    for folder in _folders(controller):
        # No limit is written as "max" or as -1.
        with ignoring(OSError, ValueError):
            numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _folders(controller: str) -> list[Path]:
    """The folders of the process's group and of the groups above it, whose limits hold too."""
    found: list[Path] = []
    with ignoring(OSError, ValueError):
        lines = (line.split(":", 2) for line in (_PROCESS / "cgroup").read_text().splitlines())
        groups = {name: PurePosixPath(group) for _, names, group in lines for name in names.split(",")}
        for line in (_PROCESS / "mountinfo").read_text().splitlines():
            _, _, _, root, mount, *_, kind, _, options = line.split(" ")
            is_version_1 = kind == "cgroup" and controller in options.split(",")
            group = groups.get(controller) if is_version_1 else groups.get("") if kind == "cgroup2" else None
            if group is not None:
                # A container may have only its own group mounted, and still be told the host's name for it.
                inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                found += [Path(mount, one) for one in (inner, *inner.parents)]
    return found
