"""Opens a file that may be compressed, whatever its name."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from badbatch.bundle.user_code.zips import copy_unpacked

DAMAGE = EOFError | gzip.BadGzipFile | lzma.LZMAError | zlib.error


def _open_zlib(stream: IO[bytes]) -> Any:
    """Only joblib writes a bare zlib stream."""
    return importlib.import_module("joblib.compressor").BinaryZlibFile(stream)


_OPENERS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    (b"BZh",): bz2.open,
    (b"\xfd7zXZ", b"]\0\0"): lzma.open,
    (b"x\x01", b"x^", b"x\x9c", b"x\xda"): _open_zlib,
}


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Yields the plain contents, as a stream that can seek."""
    with path.open("rb") as stream:
        start = stream.read(16)
        stream.seek(0)
        opener = next((x for magic, x in _OPENERS.items() if start.startswith(magic)), None)
        if opener is None or is_safetensors(start):
            yield stream
            return
        with opener(stream) as packed, tempfile.TemporaryFile() as plain:
            copy_unpacked(packed, plain, "A compressed file")
            plain.seek(0)
            yield plain


def is_safetensors(start: bytes) -> bool:
    """Tells safetensors by its first bytes. Ask this before any other format.

    It begins with the length of a JSON header, which can look like any other format's magic.
    """
    return start[4:9] == b"\0\0\0\0{"
