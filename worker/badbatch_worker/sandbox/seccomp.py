"""The system calls that a job may not make: those that reach past what Landlock guards."""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from badbatch_worker.sandbox import libc
from badbatch_worker.sandbox.syscalls import ARCHITECTURES, NEWEST, NUMBERS

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _MODE_FILTER = 4, 22, 2
_NEW_NAMESPACES = 0x7E020000  # every CLONE_NEW* flag
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR
_SOCKET_TYPE = 0xF  # without SOCK_CLOEXEC and SOCK_NONBLOCK

# Classic BPF, which runs on a `struct seccomp_data`.
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_INSTRUCTION = struct.Struct("HBBI")


@dataclass(frozen=True)
class Argument:
    """Matches if the low 32 bits of an argument, masked, are among `values`."""

    index: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF


@dataclass(frozen=True)
class Refusal:
    calls: str
    when: Argument | None = None
    unless: Argument | None = None
    error: int = errno.EPERM


def available() -> bool:
    if platform.machine() not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return False
    try:
        libc.call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, 0, 0, 0)
    except OSError as error:
        return error.errno == errno.EFAULT  # it got as far as looking for the filter
    return False


def restrict(gpu: bool, landlock_abi: int) -> None:
    code = b"".join(_program(platform.machine(), _refusals(gpu, landlock_abi)))
    instructions = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(instructions))
    program = ctypes.create_string_buffer(header)
    libc.call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program), 0, 0)


def _refusals(gpu: bool, landlock_abi: int) -> Iterator[Refusal]:
    # The network. A datagram socket, even one of a pair, can send to any address.
    connected = Argument(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _SOCKET_TYPE)
    yield Refusal("connect io_uring_setup" if gpu else "connect io_uring_setup socket listen")
    yield Refusal("socket socketpair", unless=Argument(0, (socket.AF_UNIX,)))  # CUDA binds one
    yield Refusal("socket socketpair", unless=connected)

    # Other processes, and what is shared with them.
    yield Refusal("ptrace process_vm_readv process_vm_writev pidfd_getfd")
    yield Refusal("prlimit64", unless=Argument(0, (0,)))
    yield Refusal("setpriority", unless=Argument(0, (os.PRIO_PROCESS,)))
    yield Refusal("setpriority", unless=Argument(1, (0,)))
    yield Refusal("shmget shmat shmctl semget semop semtimedop semctl")
    yield Refusal("msgget msgsnd msgrcv msgctl mq_open mq_unlink keyctl add_key request_key")

    # Ways out of the supervisor's sight, or to fill a disk between two of its looks.
    yield Refusal("setsid setpgid")
    yield Refusal("prctl", when=Argument(0, (_PR_SET_DUMPABLE,)))
    yield Refusal("fallocate", error=errno.EOPNOTSUPP)

    # Parts of the kernel that no model needs.
    yield Refusal("unshare setns mount umount2 pivot_root bpf perf_event_open userfaultfd syslog")
    yield Refusal("clone", unless=Argument(0, (0,), _NEW_NAMESPACES))
    yield Refusal("clone3 openat2", error=errno.ENOSYS)  # a filter cannot see their flags

    # Metadata, which Landlock does not guard. Some calls pass and do nothing, for `shutil.copy`.
    yield Refusal("utimensat", when=Argument(2, (0,)))  # or `Path.touch` would create no file
    yield Refusal("chmod fchmod fchmodat fchmodat2 utime utimes futimesat utimensat", error=0)
    yield Refusal("chown fchown lchown fchownat file_setattr")
    yield Refusal("setxattr lsetxattr fsetxattr setxattrat")
    yield Refusal("removexattr lremovexattr fremovexattr removexattrat")
    yield Refusal("ioctl", when=Argument(1, _SET_FILE_FLAGS))

    if landlock_abi < 3:  # it does not yet guard truncation, which needs no opening to write
        mask = os.O_TRUNC | os.O_ACCMODE
        yield Refusal("truncate")
        yield Refusal("open", when=Argument(1, (os.O_TRUNC, mask), mask))
        yield Refusal("openat", when=Argument(2, (os.O_TRUNC, mask), mask))


def _program(machine: str, refusals: Iterator[Refusal]) -> Iterator[bytes]:
    column = list(ARCHITECTURES).index(machine)
    # The 32-bit and x32 calls have other numbers, so they are refused whole.
    yield _op(_LOAD, _ARCHITECTURE)
    yield _op(_IF_EQUAL, ARCHITECTURES[machine], otherwise=2)
    yield _op(_LOAD, _NUMBER)
    yield _op(_IF_ABOVE, NEWEST, otherwise=1)
    yield _op(_RETURN, _FAIL | errno.ENOSYS)
    for refusal in refusals:
        body = _body(refusal)
        for call in refusal.calls.split():
            if (number := NUMBERS[call][column]) is not None:
                yield _op(_IF_EQUAL, number, otherwise=len(body))
                yield from body
    yield _op(_RETURN, _ALLOW)


def _body(refusal: Refusal) -> list[bytes]:
    """Fails the call, or falls through with its number loaded again."""
    fail, resume = _op(_RETURN, _FAIL | refusal.error), _op(_LOAD, _NUMBER)
    if not (argument := refusal.when or refusal.unless):
        return [fail]
    body = [_op(_LOAD, _ARGUMENTS + 8 * argument.index), _op(_AND, argument.mask)]
    on_match, on_none = (0, 1) if refusal.when else (1, 0)  # 1 jumps over `fail`
    for left, value in reversed(list(enumerate(argument.values))):
        body.append(_op(_IF_EQUAL, value, then=left + on_match, otherwise=0 if left else on_none))
    return [*body, fail, resume]


def _op(code: int, operand: int, then: int = 0, otherwise: int = 0) -> bytes:
    """`then` and `otherwise` are how many instructions a test skips."""
    return _INSTRUCTION.pack(code, then, otherwise, operand)
