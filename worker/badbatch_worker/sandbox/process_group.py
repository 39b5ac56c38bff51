"""Finds, measures and kills the processes of a job, which are one process group."""

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import Any

import psutil


def members(leader: int) -> list[psutil.Process]:
    """Returns the leader's process group, oldest first. seccomp lets no process leave it."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                process = psutil.Process(pid)
                if not _is_orphaned_zombie(process, leader):
                    found.append((process.create_time(), pid, process))
    return [process for *_, process in sorted(found)]


def with_children(leader: int, processes: list[psutil.Process]) -> list[psutil.Process]:
    """Returns the leader and its direct children, out of `processes`."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if leader in (process.pid, process.ppid()):
                found.append(process)
    return found


def memory_exceeds(processes: list[psutil.Process], limit: int) -> bool:
    # Resident sizes count the pages that forks share many times, but are far quicker to read.
    return all(sum(_memory(each, exact) for each in processes) > limit for exact in (False, True))


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_all(leader: int) -> None:
    """Kills the whole group with one signal, so that no process escapes by forking."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _is_orphaned_zombie(process: psutil.Process, leader: int) -> bool:
    """Says whether a process is dead and waits for init, which in a container may never reap it."""
    is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return is_dead and os.getpgid(process.ppid()) != leader


def _memory(process: psutil.Process, exact: bool) -> int:
    with contextlib.suppress(psutil.Error):
        if exact and psutil.LINUX:
            with contextlib.suppress(psutil.AccessDenied):
                return sum(map(_unreclaimable, process.memory_maps(grouped=False)))
        return int(process.memory_info().rss)
    return 0


def _unreclaimable(region: Any) -> int:
    """Pages of a file that is mapped privately can be dropped, until they are written."""
    is_file = region.perms.endswith("p") and region.path.startswith("/")
    is_in_memory = region.path.startswith(("/memfd:", "/dev/", "/SYSV"))
    return int(min(region.pss, region.anonymous) if is_file and not is_in_memory else region.pss)
