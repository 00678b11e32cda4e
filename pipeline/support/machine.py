"""The memory and cores that this process may use: the machine's, within its cgroups' limits."""

import math
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")


def available_bytes() -> int:
    """The most that the process can hold, what it holds already included."""
    held = psutil.Process().memory_info()
    private = held.rss - getattr(held, "shared", 0)  # the rest is mapped files, such as libraries
    rooms = [psutil.virtual_memory().available + held.rss]
    for folder in _cgroups("memory"):
        stat = _memory_stat(folder)
        # Version 1 gives its descendants' figures as total_*. File cache is given up on demand.
        cache = sum(
            stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file")
        )
        used = sum(map(int, _words(folder, "memory.current", "memory.usage_in_bytes")))
        others = max(0, used - cache - private)
        rooms += [limit - others for limit in _memory_limits(folder)]
    return max(0, min(rooms))


def total_bytes() -> int:
    limits = [limit for folder in _cgroups("memory") for limit in _memory_limits(folder)]
    return min([psutil.virtual_memory().total, *limits])


def card_bytes() -> int:
    """The memory of the first NVIDIA card, or 0."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True).stdout.split()[0]) * 2**20
    except (OSError, IndexError, ValueError):  # no program, no card, or no memory of its own
        return 0


def _memory_limits(folder: Path) -> list[int]:
    limits = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    unseen = _memory_stat(folder).get("hierarchical_memory_limit", "max")  # of ancestors
    return [int(limit) for limit in (*limits, unseen) if limit != "max"]


def _memory_stat(folder: Path) -> dict[str, int]:
    words = _words(folder, "memory.stat")
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def cores() -> int:
    """Those that the process may run on, or its quota of processor time, rounded up."""
    pinned = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if pinned else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no quota is "max" or -1
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, in versions 1 and 2."""
    paths = {}  # by the type of file system
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        # ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount starts at its own cgroup, and not at the hierarchy's root.
            below = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (mount / folder for folder in (below, *below.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Of those files that exist. Each version has its own names."""
    return [word for name in names for word in _text(folder / name).split()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
