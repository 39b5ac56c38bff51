"""Notices when a job's bundle or checkpoint is overwritten, as by a training that goes on.

A mapped file is read page by page for the whole job. Rewritten in place, it gives a mixture of two
checkpoints, and truncated, SIGBUS. Either would pass for a bug of the model.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.bundle.mapping import LEAST_BYTES
from badbatch.contract.checkpoint_files import files_of
from badbatch.contract.errors import BadInput, FileChanged
from badbatch.contract.request import Request

Stamp = tuple[int, int, int]  # a file's inode, size and time of change


@dataclass(frozen=True)
class InputFile:
    path: Path
    stamp: Stamp
    descriptor: int | None  # if it may be mapped. Like the mapping, it outlasts a rename or unlink


@dataclass(frozen=True)
class InputFiles:
    """The files of a request, as they were before the job first read them."""

    files: tuple[InputFile, ...] = ()

    @classmethod
    def of(cls, request: Request) -> "InputFiles":
        """Notes the files as they are now. Descriptors stay open: an engine serves one job."""
        files = []
        for given in map(Path, filter(None, (request.bundle, request.model, *request.state))):
            with contextlib.suppress(BadInput, OSError):  # loading says what is wrong
                for path in files_of(given):
                    # `from_pretrained` maps the weights of a folder, however small.
                    is_mapped = given.is_dir() or path.stat().st_size >= LEAST_BYTES
                    descriptor = os.open(path, os.O_RDONLY) if is_mapped else None
                    files.append(InputFile(path, _stamp(path), descriptor))
        return cls(tuple(files))

    def being_read(self) -> contextlib.AbstractContextManager[None]:
        """Guards a block that opens the files by their paths."""
        return _unchanged([(each, each.path) for each in self.files])

    def being_mapped(self) -> contextlib.AbstractContextManager[None]:
        """Guards a block that uses what was loaded, which only a write in place can change."""
        return _unchanged([(x, x.descriptor) for x in self.files if x.descriptor is not None])


@contextlib.contextmanager
def _unchanged(files: list[tuple[InputFile, Path | int]]) -> Iterator[None]:
    """Raises `FileChanged` after the block, in place of whatever that returned or raised."""
    try:
        yield
    finally:
        for file, found_at in files:
            if not os.path.exists(found_at) or _stamp(found_at) != file.stamp:
                raise FileChanged.of(file.path.name)


def _stamp(file: Path | int) -> Stamp:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns
