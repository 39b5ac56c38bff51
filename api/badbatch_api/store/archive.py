"""Zips a job's result files as they are sent, so that the zip takes no room on the disk."""

import time
import zipfile
from collections.abc import Iterator, Mapping

from badbatch_api.store.files import StoredFile

ARCHIVE = "reproducer.zip"


def zipped(files: Mapping[str, StoredFile], written_at: float | None) -> Iterator[bytes]:
    """Yields the zip in blocks. It is not compressed."""
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name, time.localtime(written_at)[:6])
            entry.file_size, entry.external_attr = file.size, 0o644 << 16
            with archive.open(entry, "w") as target:
                for block in file.blocks():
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
