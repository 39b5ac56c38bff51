"""Tells how much more of the host's memory this process may take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: the folder, the limit, the use, and the page cache in that.
_VERSIONS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def free() -> int:
    """Returns what the machine has left, or less if a container or a Slurm job sets a limit."""
    return min([psutil.virtual_memory().available, *_left_in_groups()])


def _left_in_groups() -> Iterator[int]:
    for group in _own_groups():
        for mount, limit, use, cache in _VERSIONS:
            folder = _GROUPS / mount / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(counts[cache])


def _own_groups() -> set[Path]:
    """Returns this process's groups and those above them, any of which may have the limit."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return set()
    groups = [Path(line.split(":", 2)[2]) for line in lines]
    return {each for group in groups for each in (group, *group.parents)}
