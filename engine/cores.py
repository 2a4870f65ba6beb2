"""Counts the CPU cores and the memory that this process can use."""

import math
import os
from pathlib import Path


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use: in a container its CPU limit, not the node's size."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        if (cgroup / files[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The bytes that this process may use: in a container its limit, not the node's size. None on Windows."""
    if not hasattr(os, "sysconf"):
        return None
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroup v2, v1
        if (cgroup / name).exists() and (limit := (cgroup / name).read_text().strip()) != "max":
            return min(size, int(limit))
    return size
