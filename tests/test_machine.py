"""A container's limits, on a cgroup tree made for the test, and its read-only folders."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import bitkernels
from pipeline.support import machine

GB = 10**9
V2 = ("0::/pod/job", "/ {}/v2 rw shared:4 - cgroup2 cgroup2 rw")
V1 = (
    "4:memory:/docker/x/job\n2:cpu,cpuacct:/docker/x/job\n0::/",
    "/docker/x {}/memory rw - cgroup cgroup rw,memory",
    "/docker/x {}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
)


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On 64 cores with 100 GB free, in a process that holds 0.3 GB and maps 0.2 GB of files."""
    held = SimpleNamespace(rss=GB // 2, shared=GB // 5)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: held)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)

    def make(version, files):
        mounts = "\n".join(f"36 27 0:32 {mount.format(tmp_path)}" for mount in version[1:])
        for name, text in {"cgroup": version[0], "mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


@pytest.mark.parametrize(
    ("version", "files", "gigabytes"),
    [
        (V2, {"v2/pod/job/memory.max": "max"}, 100.5),
        (V2, {"v2/pod/job/memory.max": 2 * GB, "v2/pod/job/memory.current": GB // 4}, 2),
        (V2, {"v2/pod/job/memory.max": 8 * GB, "v2/pod/memory.max": 3 * GB}, 3),
        (V2, {"v2/pod/job/memory.high": GB, "v2/pod/other/memory.max": 1}, 1),
        (
            V2,
            {
                "v2/pod/job/memory.max": 3 * GB,
                "v2/pod/memory.max": 4 * GB,
                "v2/pod/memory.current": 4 * GB,
                "v2/pod/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {GB}",
            },
            2.3,
        ),
        (V1, {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 100.5),
        (V1, {"memory/job/memory.limit_in_bytes": GB, "memory/memory.limit_in_bytes": 2 * GB}, 1),
        (V1, {"memory/memory.stat": f"hierarchical_memory_limit {2 * GB}"}, 2),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GB,
                "memory/memory.usage_in_bytes": 3 * GB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
            },
            2.3,
        ),
    ],
)
def test_memory_is_the_least_that_any_cgroup_leaves(container, version, files, gigabytes):
    container(version, files)
    assert machine.available_bytes() == round(gigabytes * GB)


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (V2, {"v2/pod/job/cpu.max": "max 100000"}, 64),
        (V2, {"v2/pod/job/cpu.max": "800000 100000", "v2/pod/cpu.max": "125000 50000"}, 3),
        (V2, {"v2/cpu.max": "10000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        (V1, {"cpu/job/cpu.cfs_quota_us": 400000, "cpu/job/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_cores_are_within_every_quota(container, version, files, cores):
    container(version, files)
    assert machine.cores() == cores


def test_a_system_without_cgroups_has_the_whole_machine(container):
    assert (machine.available_bytes(), machine.cores()) == (100.5 * GB, 64)


def test_kernels_run_with_no_folder_for_their_cache(tmp_path):
    """A file stands where each folder would be, which stops root too."""
    package, home, scratch = (tmp_path / name for name in ("bitkernels", "home", "scratch"))
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(bitkernels.__file__).parent, package, ignore=caches)
    (package / "__pycache__").touch()
    home.touch()
    scratch.mkdir()
    script = "import numpy, bitkernels.histograms as h; print(h._chunk_keys(numpy.int32([4, 2])))"
    env = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    env |= {"PYTHONPATH": str(tmp_path), "TMPDIR": str(scratch)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "(2, 4)\n", done.stderr
    assert "Set NUMBA_CACHE_DIR" in done.stderr
    assert not list(scratch.iterdir())
