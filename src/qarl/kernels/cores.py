"""How many cores, and how much memory, this process really has.

loky's `cpu_count` misses a quota on a cgroup below the root, as systemd sets, and rounds a quota up.
Only the standard library is imported: the benchmarks' peers load this file where qarl is not installed.
"""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each is "QUOTA PERIOD". cgroups v2 keeps them in one file, and v1 in two.
    limits = _in_each_group("cpu.max", cgroups, membership)
    limits.append(_read(cgroups / "cpu/cpu.cfs_quota_us") + " " + _read(cgroups / "cpu/cpu.cfs_period_us"))
    for limit in limits:
        match limit.split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def memory_limit(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> float:
    limits = _in_each_group("memory.max", cgroups, membership)
    limits.append(_read(cgroups / "memory/memory.limit_in_bytes"))
    sizes = [int(limit) for limit in limits if limit.strip().isdigit()]
    return min(sizes, default=math.inf)


def _in_each_group(name: str, cgroups: Path, membership: Path) -> list[str]:
    """A file's text in this process's cgroup, and in each one above it."""
    own = Path(_read(membership).rpartition("0::/")[2].strip())
    return [_read(cgroups / group / name) for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
