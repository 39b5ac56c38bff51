"""Cuts a file into pieces, in the same way for a client and a service, so both get one digest."""

import io
from collections.abc import Callable

PIECE_BYTES = 8 << 20
PIECES = "/v1/pieces"
LIST_TYPE = "application/vnd.badbatch.pieces"  # a part of this type lists a file's digests


class Cutter:
    """A file to write to, which passes on each piece once it is complete."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take, self._piece = take, io.BytesIO()

    def write(self, data: bytes, /) -> int:
        rest = memoryview(data)
        while rest:
            if self._piece.tell() == PIECE_BYTES:
                self._pass_on()
            rest = rest[self._piece.write(rest[: PIECE_BYTES - self._piece.tell()]) :]
        return len(data)

    def flush(self) -> None:
        """Does nothing, since only a file's last piece may be short."""

    def close(self) -> None:
        """Passes on the last piece, which is empty only if the file is."""
        self._pass_on()

    def _pass_on(self) -> None:
        piece, self._piece = self._piece, io.BytesIO()
        self._take(piece.getvalue())
