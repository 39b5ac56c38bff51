"""Receives the system calls that a seccomp filter holds back, and answers them."""

import contextlib
import functools
import os
import struct
from dataclasses import dataclass

from badbatch.processes import seccomp
from badbatch.processes.syscalls import NUMBERS

_RECEIVE, _SEND = 0xC0502100, 0xC0182101  # SECCOMP_IOCTL_NOTIF_*
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_CONTINUE = 1


@dataclass(frozen=True)
class HeldCall:
    """A system call that waits for its answer."""

    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def descriptor(self, index: int) -> int:
        """Returns an argument as the signed 32-bit number that a descriptor is."""
        return (self.arguments[index] + (1 << 31)) % (1 << 32) - (1 << 31)

    def read(self, address: int, size: int) -> bytes:
        """Returns up to `size` bytes of the caller's memory."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)


def receive(listener: int) -> HeldCall | None:
    """Returns the next call, or None if a signal has interrupted it meanwhile."""
    import fcntl

    fields = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, fields)
    except (FileNotFoundError, InterruptedError):
        return None
    identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(fields)
    return HeldCall(identifier, thread, _names()[number], tuple(arguments))


def answer(listener: int, call: HeldCall, error: int) -> None:
    """Fails the call with this `errno`, or with 0 lets the kernel run it."""
    import fcntl

    response = _RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE)
    with contextlib.suppress(FileNotFoundError):  # the caller has died
        fcntl.ioctl(listener, _SEND, bytearray(response))


@functools.cache
def _names() -> dict[int | None, str]:
    return {seccomp.number_of(name): name for name in NUMBERS}
