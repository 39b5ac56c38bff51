"""Keeps some of the disk in a file, to give up when something has filled the rest.

The database needs that room to open, and jobs that are running need it to end.
"""

import contextlib
import os
import shutil
import threading
from pathlib import Path

MOST_BYTES = 16 << 20


class Reserve:
    def __init__(self, data: Path) -> None:
        self._file, self._lock = data / "reserve", threading.Lock()
        self._size = min(MOST_BYTES, shutil.disk_usage(data).total // 16)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._file.parent).free

    def is_disk_full(self) -> bool:
        """Gives up the reserve if the disk is full, and takes it again once there is room."""
        with self._lock:
            free, is_held = self.free_bytes(), self._file.exists()
            is_full = free < (self._size // 4 if is_held else self._size * 3 // 2)
            if is_full:
                self.release()
            elif not is_held:
                self._take()
            return is_full

    def release(self) -> None:
        self._file.unlink(missing_ok=True)

    def _take(self) -> None:
        with contextlib.suppress(OSError):
            self._file.write_bytes(os.urandom(self._size))  # zeros could be compressed away
