"""Carries messages between a parent and its child, over the child's standard input and output."""

import contextlib
import json
import os
import struct
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LENGTH = struct.Struct("!Q")  # of the message that follows


@dataclass(frozen=True)
class Codec:
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    max_bytes: int  # of one message


def _storable(data: bytes) -> Any:
    """Parses JSON that can be stored as it is: NaN is refused, and a lone surrogate becomes `?`."""
    strict = json.dumps(json.loads(data), ensure_ascii=False, allow_nan=False)
    return json.loads(strict.encode(errors="replace"))


JSON = Codec(lambda message: json.dumps(message).encode(), _storable, 16 << 20)
"""For a child that is trusted less than its parent. Any other may use `calls.PICKLE`."""


class Channel:
    """One end of the line. No fork inherits it, so the other end sees when this process dies."""

    def __init__(self, incoming: int, outgoing: int, codec: Codec) -> None:
        # Unbuffered, since a fork could not close a buffer that another thread has locked.
        self.incoming = os.fdopen(incoming, "rb", buffering=0)
        self.outgoing = os.fdopen(outgoing, "wb", buffering=0)
        self._codec, self._lock = codec, threading.RLock()
        _CHANNELS.add(self)

    @classmethod
    def to_parent(cls, codec: Codec = JSON) -> "Channel":
        """Takes over the standard streams, so that nothing the user's code prints is a message."""
        channel = cls(os.dup(0), os.dup(1), codec)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        return channel

    def send(self, message: Any) -> None:
        """Does nothing if the other end is gone, which `receive` reports. Safe from any thread."""
        if self.outgoing.closed:
            return
        data = self._codec.encode(message)
        unsent = memoryview(_LENGTH.pack(len(data)) + data)
        with self._lock, contextlib.suppress(OSError, ValueError):
            while unsent:
                unsent = unsent[self.outgoing.write(unsent) :]

    def receive(self) -> Any:
        """Waits for a message. Raises `EOFError` if the other end is gone, or sends too much."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > self._codec.max_bytes:
            raise EOFError
        return self._codec.decode(self._read(length))

    def _read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            if not (part := self.incoming.read(min(length - len(data), 1 << 20))):
                raise EOFError
            data += part
        return bytes(data)


def _close_all() -> None:
    for channel in list(_CHANNELS):
        channel.incoming.close()
        channel.outgoing.close()


_CHANNELS = weakref.WeakSet[Channel]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
