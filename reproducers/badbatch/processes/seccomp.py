"""Compiles a list of rules about system calls into a seccomp filter, and installs it."""

import ctypes
import errno
import os
import platform
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from badbatch.processes import libc
from badbatch.processes.syscalls import ARCHITECTURES, NEWEST, NUMBERS

_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR

# Classic BPF, which runs on a `struct seccomp_data`.
_LOAD, _AND, _IF_EQUAL, _IF_ABOVE, _RETURN = 0x20, 0x54, 0x15, 0x25, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _FAIL, _NOTIFY = 0x7FFF0000, 0x00050000, 0x7FC00000
_INSTRUCTION = struct.Struct("HBBI")


@dataclass(frozen=True)
class Argument:
    """Matches if the low 32 bits of an argument, masked, are among `values`."""

    index: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF


@dataclass(frozen=True)
class Rule:
    """Matches the system calls named in `calls`, always or by an argument's value."""

    calls: str
    when: Argument | None = None
    unless: Argument | None = None


@dataclass(frozen=True)
class Deny(Rule):
    """Makes the calls return `error`."""

    error: int = errno.EPERM


@dataclass(frozen=True)
class Ask(Rule):
    """Holds each call until the filter's listener has answered. See `notifications`."""


def available() -> bool:
    if platform.machine() not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return False
    try:
        libc.call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, 0, 0, 0)
    except OSError as error:
        return error.errno == errno.EFAULT  # it got as far as looking for the filter
    return False


def install(rules: Iterable[Rule]) -> int:
    """Filters this thread and all that it starts. The first rule that matches decides.

    Returns the listener's descriptor, if a rule asks.
    """
    rules = list(rules)
    code = b"".join(_program(rules))
    instructions = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(instructions))
    program = ctypes.create_string_buffer(header)
    flags = _NEW_LISTENER if any(isinstance(rule, Ask) for rule in rules) else 0
    call = number_of("seccomp")
    assert call
    return libc.call("syscall", call, _SET_MODE_FILTER, flags, ctypes.addressof(program))


def number_of(call: str) -> int | None:
    """Returns None if this machine's architecture lacks the call."""
    return NUMBERS[call][list(ARCHITECTURES).index(platform.machine())]


def gaps_in_landlock(abi: int) -> Iterator[Deny]:
    """Denies the ways to change a file that this version of Landlock does not guard."""
    yield Deny("openat2", error=errno.ENOSYS)  # a filter cannot see its flags

    # Metadata. Some calls pass and do nothing, for `shutil.copy`.
    yield Deny("utimensat", when=Argument(2, (0,)))  # or `Path.touch` would create no file
    yield Deny("chmod fchmod fchmodat fchmodat2 utime utimes futimesat utimensat", error=0)
    yield Deny("chown fchown lchown fchownat file_setattr")
    yield Deny("setxattr lsetxattr fsetxattr setxattrat")
    yield Deny("removexattr lremovexattr fremovexattr removexattrat")
    yield Deny("ioctl", when=Argument(1, _SET_FILE_FLAGS))

    if abi < 3:  # it does not yet guard truncation, which needs no opening to write
        mask = os.O_TRUNC | os.O_ACCMODE
        yield Deny("truncate")
        yield Deny("open", when=Argument(1, (os.O_TRUNC, mask), mask))
        yield Deny("openat", when=Argument(2, (os.O_TRUNC, mask), mask))


def _program(rules: Iterable[Rule]) -> Iterator[bytes]:
    # The 32-bit and x32 calls have other numbers, so they are refused whole.
    yield _op(_LOAD, _ARCHITECTURE)
    yield _op(_IF_EQUAL, ARCHITECTURES[platform.machine()], otherwise=2)
    yield _op(_LOAD, _NUMBER)
    yield _op(_IF_ABOVE, NEWEST, otherwise=1)
    yield _op(_RETURN, _FAIL | errno.ENOSYS)
    for rule in rules:
        body = _body(rule)
        for call in rule.calls.split():
            if (number := number_of(call)) is not None:
                yield _op(_IF_EQUAL, number, otherwise=len(body))
                yield from body
    yield _op(_RETURN, _ALLOW)


def _body(rule: Rule) -> list[bytes]:
    """Returns instructions that decide the call, or go on with its number loaded again."""
    decide = _op(_RETURN, _FAIL | rule.error if isinstance(rule, Deny) else _NOTIFY)
    if not (argument := rule.when or rule.unless):
        return [decide]
    body = [_op(_LOAD, _ARGUMENTS + 8 * argument.index), _op(_AND, argument.mask)]
    on_match, on_none = (0, 1) if rule.when else (1, 0)  # 1 jumps over `decide`
    for left, value in reversed(list(enumerate(argument.values))):
        body.append(_op(_IF_EQUAL, value, then=left + on_match, otherwise=0 if left else on_none))
    return [*body, decide, _op(_LOAD, _NUMBER)]


def _op(code: int, operand: int, then: int = 0, otherwise: int = 0) -> bytes:
    """Encodes an instruction. `then` and `otherwise` are how many instructions a test skips."""
    return _INSTRUCTION.pack(code, then, otherwise, operand)
