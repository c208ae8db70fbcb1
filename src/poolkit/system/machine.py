"""How much of the machine this process may use, containers included.

Only Linux has the files that tell of containers and forks. Without them, no quota binds.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from poolkit.system import host


def usable_cores(root: str = "/") -> int:
    """The cores in this process's affinity mask, or its container's CPU quota rounded up if that is less."""
    cores = host.cores()
    for group in _control_groups(root, "cpu"):
        limit = (
            _read(group, "cpu.max")
            or f"{_read(group, 'cpu.cfs_quota_us')} {_read(group, 'cpu.cfs_period_us')}"
        )
        quota, _, period = limit.partition(" ")
        if quota.isdecimal() and period.isdecimal() and int(period):
            cores = min(cores, -(-int(quota) // int(period)))
    return max(cores, 1)


def usable_memory(root: str = "/") -> int:
    """The bytes of physical memory, or the container's limit if that is less."""
    memory = host.physical_memory()
    for group in _control_groups(root, "memory"):
        limit = _read(group, "memory.max") or _read(group, "memory.limit_in_bytes")
        if limit.isdecimal():
            memory = min(memory, int(limit))
    return memory


def may_be_forked() -> bool:
    """Whether this process could be a copy of its parent, even one made before poolkit was imported."""
    fields = _read("/proc/self", "stat").rpartition(")")[2].split()
    forked_without_exec = 0x40  # PF_FORKNOEXEC, in the seventh field after the command's name
    return len(fields) < 7 or bool(int(fields[6]) & forked_without_exec)


def _control_groups(root: str, controller: str) -> Iterator[str]:
    """The folders of this process's cgroup (version 1 or 2) and of its ancestors, whose limits also bind."""
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            steps = [step for step in path.split("/") if step]
            for depth in range(len(steps) + 1):
                yield os.path.join(root, "sys/fs/cgroup", controllers and controller, *steps[:depth])


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
