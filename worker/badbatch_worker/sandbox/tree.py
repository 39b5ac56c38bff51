"""A job's processes: finds them, measures them and ends them."""

import contextlib
import os
import signal
from collections.abc import Iterable

import psutil


def members(leader: int) -> list[psutil.Process]:
    """The leader's process group, which seccomp lets nobody leave. The oldest come first."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == leader:
                process = psutil.Process(pid)
                if not _is_left_for_init(process, leader):
                    found.append((process.create_time(), pid, process))
    return [process for *_, process in sorted(found)]


def with_children(leader: int, processes: list[psutil.Process]) -> list[psutil.Process]:
    """Of `processes`, the leader and those that it started itself."""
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
    """Reaches the whole group at once, so that no fork can outrun it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _is_left_for_init(process: psutil.Process, leader: int) -> bool:
    """A dead orphan is no longer the job's doing, and a container's init may never collect it."""
    is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return is_dead and os.getpgid(process.ppid()) != leader


def _memory(process: psutil.Process, exact: bool) -> int:
    with contextlib.suppress(psutil.Error):
        if exact and psutil.LINUX:
            with contextlib.suppress(psutil.AccessDenied):
                return int(process.memory_full_info().pss)
        return int(process.memory_info().rss)
    return 0
