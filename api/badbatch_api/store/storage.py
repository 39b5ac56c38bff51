"""`Storage`: writes, reads and deletes objects by key, in the data folder or in a bucket."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import fsspec

from badbatch.contract.pieces import PIECE_BYTES

CALLS_AT_ONCE = 16
# The clients retry for minutes, so a request should learn soon that the store is down.
_S3_CLIENT = {"retries": {"total_max_attempts": 2}}


class StorageDown(Exception):
    """The bucket does not answer, or refuses."""


@dataclass(frozen=True)
class Storage:
    """No object is ever changed: only a lost one is written again, with the same bytes."""

    name: str  # the folder's path, or the bucket's URL
    is_local: bool
    _system: fsspec.AbstractFileSystem

    @classmethod
    def folder(cls, data: Path) -> "Storage":
        return cls(str(data), True, fsspec.filesystem("file", auto_mkdir=True))

    @classmethod
    def bucket(cls, url: str) -> "Storage":
        # Other replicas write there too, so no listing may be remembered.
        system = fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=_S3_CLIENT)
        return cls(url.rstrip("/"), False, system)

    def write(self, key: str, blocks: Iterable[bytes]) -> None:
        """Returns once the object would outlast a loss of power."""
        with self._path(key) as path:
            with self._system.open(path, "wb") as file:
                for block in blocks:
                    file.write(block)
            if self.is_local:
                _flush(path)
                _flush(os.path.dirname(path))

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        for first in range(start, end, PIECE_BYTES):
            last = min(first + PIECE_BYTES, end)
            with self._path(key) as path:
                block: bytes = self._system.cat_file(path, start=first, end=last)
            if len(block) != last - first:
                raise FileNotFoundError(f"{path} is shorter than it was written")
            yield block

    def size(self, key: str) -> int | None:
        """Returns None if there is no such object."""
        with contextlib.suppress(FileNotFoundError), self._path(key) as path:
            return int(self._system.size(path))
        return None

    def lost(self, sizes: Mapping[str, int]) -> set[str]:
        """Returns the keys whose objects are missing, or do not have these sizes."""
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            found = zip(sizes, pool.map(self.size, sizes), strict=True)
            return {key for key, size in found if size != sizes[key]}

    def delete(self, keys: Iterable[str]) -> None:
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            list(pool.map(self._delete, keys))

    def _delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._path(key) as path:
            self._system.rm_file(path)
            if self.is_local:
                with contextlib.suppress(OSError):  # unless they hold more
                    os.removedirs(os.path.dirname(path))

    @contextlib.contextmanager
    def _path(self, key: str) -> Iterator[str]:
        try:
            yield f"{self.name}/{key}"
        except Exception as error:  # botocore and aiohttp each raise their own kinds
            if self.is_local or isinstance(error, FileNotFoundError):
                raise
            raise StorageDown(str(error) or type(error).__name__) from error


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
