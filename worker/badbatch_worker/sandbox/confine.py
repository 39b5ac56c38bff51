"""Confines this process, and then execs a command: `python -m ...confine POLICY COMMAND...`.

The kernel confines one thread and what descends from it, so this needs a fresh interpreter
or a fresh fork.
A layer that the kernel lacks is left out, and the self-test says so. Any other failure is fatal.
"""

import contextlib
import ctypes
import json
import os
import resource
import sys
from pathlib import Path

from badbatch.processes import libc
from badbatch.processes.file_gate import landlock_abi
from badbatch.processes.guest import FLAT_TRITON_CACHE
from badbatch.processes.seccomp import available as has_seccomp
from badbatch_worker.sandbox import landlock, procfs, seccomp
from badbatch_worker.sandbox.policy import Policy

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


def confine(policy: Policy) -> None:
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, policy.file_bytes)
    if sys.platform == "linux":
        if len(os.listdir("/proc/self/task")) > 1:
            sys.exit("A package started a thread as Python started, and it cannot be confined.")
        with contextlib.suppress(OSError):  # the out-of-memory killer should pick the job first
            Path("/proc/self/oom_score_adj").write_text("1000")
        if abi := landlock_abi():
            if policy.gpu:
                procfs.protect_settings()
            landlock.restrict(policy)
            if abi == 1:  # it refuses every rename across folders
                os.environ.update(FLAT_TRITON_CACHE)
        _drop_privileges()
        if has_seccomp():
            seccomp.restrict(policy.gpu, abi)


def _lower(kind: int, limit: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    limit = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
    resource.setrlimit(kind, (limit, limit))


def _drop_privileges() -> None:
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # or root would regain them at exec
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3), (ctypes.c_uint32 * 6)()
    libc.call("capset", ctypes.addressof(header), ctypes.addressof(no_capabilities))


if __name__ == "__main__":
    terms, *command = sys.argv[1:]
    confine(Policy(**json.loads(terms)))
    os.execv(command[0], command)
