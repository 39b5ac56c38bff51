"""Measures, reads and removes a job's folder, in which uploaded code may have put anything."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

LEAST_ENTRY_BYTES = 4096  # so that empty files count too


def disk_exceeds(folder: Path, pids: Iterable[int], limit: int) -> bool:
    """Says whether the folder, plus deleted files that the processes hold open, exceeds `limit`."""
    used, seen = 0, set()
    try:
        for status in _files(folder, pids):
            is_new = (status.st_dev, status.st_ino) not in seen
            seen.add((status.st_dev, status.st_ino))
            used += max(status.st_blocks * 512 if is_new else 0, LEAST_ENTRY_BYTES)
            if used > limit:
                return True
    except OSError:
        return True  # a folder made unreadable, or too deep to name, could hide any amount
    return False


def open_result(folder: Path, name: str) -> IO[bytes] | None:
    """Opens the plain file `name` in `folder`, or returns None. Neither may be a symbolic link."""
    try:
        parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # Opening a pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return os.fdopen(descriptor, "rb")
    os.close(descriptor)
    return None


def remove(folder: Path) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # these cope with any depth and any mode, and follow no link inside
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], stderr=subprocess.DEVNULL, check=False)


def _files(folder: Path, pids: Iterable[int]) -> Iterator[os.stat_result]:
    pending = [str(folder)]
    while pending:
        for path, status in _entries(pending.pop(), follow=False):
            yield status
            if stat.S_ISDIR(status.st_mode):
                pending.append(path)
    for pid in pids:
        with contextlib.suppress(OSError):  # it has just ended
            held = (status for _, status in _entries(f"/proc/{pid}/fd", follow=True))
            yield from (each for each in held if stat.S_ISREG(each.st_mode) and not each.st_nlink)


def _entries(folder: str, follow: bool) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                yield entry.path, entry.stat(follow_symlinks=follow)
