import os

import pytest

from datafetch.incidents import cgroups

VERSION_1 = {"job/cpu.cfs_quota_us": "250000", "job/cpu.cfs_period_us": "100000", "job/memory.limit_in_bytes": "4096"}
VERSION_1 |= {"job/step/cpu.cfs_quota_us": "-1", "job/step/cpu.cfs_period_us": "100000"}
VERSION_2 = {"job/cpu.max": "250000 100000", "job/memory.max": "4096"}
VERSION_2 |= {"job/step/cpu.max": "max 100000", "job/step/memory.max": "max", "cpu.max": "800000 100000"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(group, mount, files):
        for name, text in {"cgroup": group, "mountinfo": mount.format(tmp_path), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return build


@pytest.mark.parametrize(
    ("group", "mount", "files"),
    [
        ("0::/job/step", "3 2 0:4 / {} rw shared:9 - cgroup2 cgroup2 rw", VERSION_2),
        ("0::/pod/job/step", "3 2 0:4 /pod {} rw - cgroup2 cgroup2 rw", VERSION_2),
        ("0::/", "3 2 0:4 / {}/job rw - cgroup2 cgroup2 rw", VERSION_2),
        ("4:cpu,memory:/job/step\n0::/", "3 2 0:4 / {} rw - cgroup cgroup rw,cpu,memory", VERSION_1),
        ("4:cpu,memory:/docker/ab", "3 2 0:4 /docker/ab {}/job rw - cgroup cgroup rw,cpu,memory", VERSION_1),
    ],
)
def test_the_tightest_limit_of_a_group_and_those_above_it_holds(machine, group, mount, files):
    machine(group, mount, files)
    assert (cgroups.usable_cores(), cgroups.usable_memory()) == (3, 4096)


def test_without_control_groups_every_core_counts(machine):
    assert cgroups.usable_cores() == 64
