"""Denies a job the system calls that Landlock does not cover."""

import errno
import os
import socket
from collections.abc import Iterator

from badbatch.processes.seccomp import Argument, Deny, gaps_in_landlock, install

_PR_SET_DUMPABLE = 4
_NEW_NAMESPACES = 0x7E020000  # every CLONE_NEW* flag
_SOCKET_TYPE = 0xF  # without SOCK_CLOEXEC and SOCK_NONBLOCK


def restrict(gpu: bool, landlock_abi: int) -> None:
    install(_denied_calls(gpu, landlock_abi))


def _denied_calls(gpu: bool, landlock_abi: int) -> Iterator[Deny]:
    # The network. A datagram socket, even one of a pair, can send to any address.
    connected = Argument(1, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET), _SOCKET_TYPE)
    if gpu:  # the driver looks for the daemon of MPS, and goes on if there is no such socket
        yield Deny("connect", error=errno.ENOENT)
    else:
        yield Deny("connect socket listen")
    yield Deny("io_uring_setup")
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
    yield Deny("clone3", error=errno.ENOSYS)  # a filter cannot see its flags

    yield from gaps_in_landlock(landlock_abi)
