"""Installs a seccomp filter, which denies the system calls that Landlock does not cover."""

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
class Deny:
    """Makes the system calls named in `calls` return `error`, always or by an argument's value."""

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
    code = b"".join(_program(platform.machine(), _denied_calls(gpu, landlock_abi)))
    instructions = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(instructions))
    program = ctypes.create_string_buffer(header)
    libc.call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program), 0, 0)


def _denied_calls(gpu: bool, landlock_abi: int) -> Iterator[Deny]:
    # The network. A datagram socket, even one of a pair, can send to any address.
    connected = Argument(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _SOCKET_TYPE)
    yield Deny("connect io_uring_setup" if gpu else "connect io_uring_setup socket listen")
    yield Deny("socket socketpair", unless=Argument(0, (socket.AF_UNIX,)))  # CUDA binds one
    yield Deny("socket socketpair", unless=connected)

    # Other processes, and what is shared with them.
    yield Deny("ptrace process_vm_readv process_vm_writev pidfd_getfd")
    yield Deny("prlimit64", unless=Argument(0, (0,)))
    yield Deny("setpriority", unless=Argument(0, (os.PRIO_PROCESS,)))
    yield Deny("setpriority", unless=Argument(1, (0,)))
    yield Deny("shmget shmat shmctl semget semop semtimedop semctl")
    yield Deny("msgget msgsnd msgrcv msgctl mq_open mq_unlink keyctl add_key request_key")

    # Ways to hide from the watchdog, or to fill a disk between two of its polls.
    yield Deny("setsid setpgid")
    yield Deny("prctl", when=Argument(0, (_PR_SET_DUMPABLE,)))
    yield Deny("fallocate", error=errno.EOPNOTSUPP)

    # Parts of the kernel that no model needs.
    yield Deny("unshare setns mount umount2 pivot_root bpf perf_event_open userfaultfd syslog")
    yield Deny("clone", unless=Argument(0, (0,), _NEW_NAMESPACES))
    yield Deny("clone3 openat2", error=errno.ENOSYS)  # a filter cannot see their flags

    # Metadata, which Landlock does not guard. Some calls pass and do nothing, for `shutil.copy`.
    yield Deny("utimensat", when=Argument(2, (0,)))  # or `Path.touch` would create no file
    yield Deny("chmod fchmod fchmodat fchmodat2 utime utimes futimesat utimensat", error=0)
    yield Deny("chown fchown lchown fchownat file_setattr")
    yield Deny("setxattr lsetxattr fsetxattr setxattrat")
    yield Deny("removexattr lremovexattr fremovexattr removexattrat")
    yield Deny("ioctl", when=Argument(1, _SET_FILE_FLAGS))

    if landlock_abi < 3:  # it does not yet guard truncation, which needs no opening to write
        mask = os.O_TRUNC | os.O_ACCMODE
        yield Deny("truncate")
        yield Deny("open", when=Argument(1, (os.O_TRUNC, mask), mask))
        yield Deny("openat", when=Argument(2, (os.O_TRUNC, mask), mask))


def _program(machine: str, rules: Iterator[Deny]) -> Iterator[bytes]:
    column = list(ARCHITECTURES).index(machine)
    # The 32-bit and x32 calls have other numbers, so they are refused whole.
    yield _op(_LOAD, _ARCHITECTURE)
    yield _op(_IF_EQUAL, ARCHITECTURES[machine], otherwise=2)
    yield _op(_LOAD, _NUMBER)
    yield _op(_IF_ABOVE, NEWEST, otherwise=1)
    yield _op(_RETURN, _FAIL | errno.ENOSYS)
    for rule in rules:
        body = _body(rule)
        for call in rule.calls.split():
            if (number := NUMBERS[call][column]) is not None:
                yield _op(_IF_EQUAL, number, otherwise=len(body))
                yield from body
    yield _op(_RETURN, _ALLOW)


def _body(rule: Deny) -> list[bytes]:
    """Returns instructions that fail the call, or go on with its number loaded again."""
    fail, resume = _op(_RETURN, _FAIL | rule.error), _op(_LOAD, _NUMBER)
    if not (argument := rule.when or rule.unless):
        return [fail]
    body = [_op(_LOAD, _ARGUMENTS + 8 * argument.index), _op(_AND, argument.mask)]
    on_match, on_none = (0, 1) if rule.when else (1, 0)  # 1 jumps over `fail`
    for left, value in reversed(list(enumerate(argument.values))):
        body.append(_op(_IF_EQUAL, value, then=left + on_match, otherwise=0 if left else on_none))
    return [*body, fail, resume]


def _op(code: int, operand: int, then: int = 0, otherwise: int = 0) -> bytes:
    """Encodes an instruction. `then` and `otherwise` are how many instructions a test skips."""
    return _INSTRUCTION.pack(code, then, otherwise, operand)
