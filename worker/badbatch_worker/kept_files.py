"""Keeps the large files that this worker has fetched, for later jobs of the same user.

A file is found by its identity, which no two users share. Its folder is outside every sandbox.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from badbatch.contract.pieces import PIECE_BYTES
from badbatch_api.protocol import MAX_KEPT_FILES, PartInfo
from badbatch_worker.sandbox.folder import remove
from badbatch_worker.sandbox.reaper import reaper

ROOM_PER_BYTE = 3  # a job may unpack its weights, and writes them again into minimal.pt


@dataclass(frozen=True)
class _Kept:
    path: Path
    size: int
    stamp: tuple[int, int, int]  # a job gets a hard link, so it can change the file
    job_id: str  # the last that used it


class KeptFiles:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._kept: dict[str, _Kept] = {}  # by identity, the least recently used first
        self._folder: Path | None = None
        self._resources = contextlib.ExitStack()

    def place(self, job_id: str, part: PartInfo, path: Path, fetch: Callable[[], None]) -> None:
        """Puts a job's file at `path`, and calls `fetch` to write it there only if none is kept."""
        with self._lock:
            if self._link(job_id, part, path):
                return
            while self._kept and shutil.disk_usage(path.parent).free < part.size * ROOM_PER_BYTE:
                self._drop(next(iter(self._kept)))
        fetch()
        if PIECE_BYTES <= part.size <= self._max_bytes:
            with self._lock, contextlib.suppress(OSError):  # not every disk has hard links
                self._keep(job_id, part, path)

    def job_ids(self) -> tuple[str, ...]:
        with self._lock:
            return tuple({each.job_id for each in self._kept.values()})

    def drop_those_of(self, job_ids: Collection[str]) -> None:
        with self._lock:
            for identity in [key for key, each in self._kept.items() if each.job_id in job_ids]:
                self._drop(identity)

    def close(self) -> None:
        self._resources.close()

    def _link(self, job_id: str, part: PartInfo, path: Path) -> bool:
        if kept := self._kept.get(part.identity):
            with contextlib.suppress(OSError):  # a cleaner of TMPDIR has removed it
                if _stamp(kept.path) == kept.stamp:
                    path.hardlink_to(kept.path)
                    del self._kept[part.identity]  # it becomes the most recently used
                    self._kept[part.identity] = replace(kept, job_id=job_id)
                    return True
            self._drop(part.identity)
        return False

    def _keep(self, job_id: str, part: PartInfo, path: Path) -> None:
        while (
            len(self._kept) >= MAX_KEPT_FILES
            or part.size + sum(each.size for each in self._kept.values()) > self._max_bytes
        ):
            self._drop(next(iter(self._kept)))
        own = self._own_folder() / part.identity
        os.utime(path, (0, path.stat().st_mtime - 10))  # so that a write shows, on any clock
        own.hardlink_to(path)
        self._kept[part.identity] = _Kept(own, part.size, _stamp(own), job_id)

    def _own_folder(self) -> Path:
        if not (self._folder and self._folder.exists()):
            self._resources.close()
            self._folder = Path(tempfile.mkdtemp(prefix="badbatch-kept-"))
            self._resources.enter_context(reaper(self._folder))
            self._resources.callback(remove, self._folder)
        return self._folder

    def _drop(self, identity: str) -> None:
        self._kept.pop(identity).path.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_mode
