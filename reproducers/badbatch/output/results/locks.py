"""Marks a folder as in use, for as long as a process lives, across an `exec` too."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lock:
    file: Path
    descriptor: int

    def release(self) -> None:
        with contextlib.suppress(OSError):  # the script may have removed the folder
            if os.path.samestat(os.fstat(self.descriptor), self.file.stat()):
                self.file.unlink()
        os.close(self.descriptor)


def take(file: Path, holder: str) -> Lock | None:
    """Locks the file, or returns None if another has. A killed process's lock is taken over."""
    while True:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        if not _try_lock(descriptor):
            os.close(descriptor)
            return None
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, holder.encode())
                return Lock(file, descriptor)
        os.close(descriptor)  # its last holder has just removed this file


def holder_of(file: Path) -> str | None:
    """Returns what the lock's holder has called itself, or None if it has none."""
    try:
        with file.open("r+", encoding="utf-8", errors="replace") as stream:
            return None if _try_lock(stream.fileno()) else stream.read()
    except FileNotFoundError:
        return None
    except PermissionError:
        return ""  # another user's


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a file system with no locks, where a holder's name must do
        return not os.fstat(descriptor).st_size
    return True
