"""Zips a job's result files as they are sent, so that the zip takes no room on the disk."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

ARCHIVE = "reproducer.zip"
BLOCK_BYTES = 1 << 20


def zipped(files: Iterable[Path]) -> Iterator[bytes]:
    """Yields the zip in blocks. It is not compressed."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for path in files:
            entry = zipfile.ZipInfo.from_file(path, path.name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(entry, "w") as target:
                while block := source.read(BLOCK_BYTES):
                    target.write(block)
                    yield sink.taken()
    yield sink.taken()


class _Sink:
    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def write(self, block: bytes, /) -> int:
        self._blocks.append(block)
        return len(block)

    def flush(self) -> None:
        pass

    close = flush

    def taken(self) -> bytes:
        blocks, self._blocks = self._blocks, []
        return b"".join(blocks)
