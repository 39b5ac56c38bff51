"""Restricts a job's files with Landlock. On newer kernels, also its signals and TCP."""

import contextlib
import glob
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from py_landlock import (
    AccessFs,
    Landlock,
    LandlockDisabledError,
    LandlockError,
    LandlockNotAvailableError,
    RulesetAttr,
    RulesetError,
    Scope,
    create_ruleset,
    get_abi_version,
)

from badbatch_worker.sandbox import procfs
from badbatch_worker.sandbox.policy import Policy

_READ = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
_USE = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE
_OWN = _READ | _USE | AccessFs.REFER | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR
_OWN |= AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.MAKE_SYM | AccessFs.MAKE_FIFO

# Never a whole prefix: services keep their data in /usr/src/app, or beside a `pyvenv.cfg`.
_IN_A_PREFIX = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
_LOADER_CACHE = Path("/etc/ld.so.cache")
_SYSTEM = (
    *("/proc", "/sys", "/usr/local/cuda*", "/dev/random", "/dev/urandom"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/os-release", "/etc/mime.types"),
    *("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/python3*"),
)
_GPU_DEVICES = ("/dev/nvidia*", "/dev/dxg")


def why_missing() -> str | None:
    """Returns why there is no Landlock here and what to do about it, or None if there is."""
    if sys.platform != "linux":
        return "Only Linux has Landlock and seccomp. Run the worker on Linux 5.13 or later."
    try:
        get_abi_version()
    except LandlockDisabledError:
        return (
            "This kernel has Landlock, and it is switched off. Add `landlock` to the list in "
            "/sys/kernel/security/lsm, give that list as the boot parameter `lsm=`, and restart."
        )
    except LandlockNotAvailableError:
        return (
            f"This kernel, {platform.release()}, offers no Landlock. Run the worker on Linux 5.13 "
            "or later, such as Ubuntu 22.04 or RHEL 9.6, and not under gVisor."
        )
    except (LandlockError, OSError):
        return (
            "Landlock's system calls are refused, as by a container's seccomp profile. "
            "Update the container runtime, or allow the three calls named `landlock_*`."
        )
    return None


def restrict(policy: Policy) -> None:
    rules = Landlock(strict=False)  # what an old kernel leaves open is for seccomp to close
    for scope in Scope:
        if not _has_scope(scope):
            rules.allow_scope(scope)

    def allow(access: AccessFs, paths: Iterable[str | Path]) -> None:
        for path in filter(os.path.exists, paths):
            fitting = access if os.path.isdir(path) else access & ~AccessFs.READ_DIR
            rules.add_path_rule(path, access=fitting)

    projects = [Path(entry) for entry in sys.path if os.path.isdir(entry)]
    allow(_OWN, [policy.folder])
    allow(_USE, ["/dev/null", "/dev/zero"])
    allow(_READ, [*_expand(_SYSTEM), *_installed(), *_cached_libraries(), *policy.readable])
    allow(AccessFs.READ_DIR, projects)
    allow(_READ, (part for project in projects for part in _importable(project)))
    if policy.gpu:
        allow(_USE | AccessFs.IOCTL_DEV, _expand(_GPU_DEVICES))
        # The driver names its threads through /proc/PID. With the narrow rule, CUDA can start
        # only in this one process, and the self-test says why.
        allow(_USE, ["/proc/self" if procfs.exposed_settings() else "/proc"])
    rules.apply()


def _has_scope(scope: Scope) -> bool:
    """Tries it, since some kernels of RHEL 9 claim a version whose scope for signals they lack."""
    try:
        os.close(create_ruleset(RulesetAttr(scoped=scope)))
    except RulesetError:
        return False
    return True


def _cached_libraries() -> Iterator[str]:
    """Yields the libraries that the loader finds by name, such as a driver in /usr/local/nvidia.

    It yields the files and not their folders, which may hold anything else.
    """
    with contextlib.suppress(OSError):
        paths = re.findall(rb"/[ -~]*\.so[ -~]*", _LOADER_CACHE.read_bytes())
        yield from filter(os.path.isfile, map(os.fsdecode, paths))


def _installed() -> Iterator[str]:
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}:
        yield from (os.path.join(prefix, name) for name in _IN_A_PREFIX)
    yield from filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for entry in sys.path:
        if entry.endswith(("site-packages", "dist-packages", ".zip", ".egg")):
            yield entry
    for name, module in sys.modules.copy().items():
        if name.startswith("__editable__"):  # how setuptools maps packages to their sources
            yield from getattr(module, "MAPPING", {}).values()


def _importable(project: Path) -> Iterator[Path]:
    """Yields only the code of an editable install, as its folder may hold the service's data."""
    for pattern in ("*.py", "*.so", "*.dist-info", "*.egg-info"):
        yield from project.glob(pattern)
    yield from (marker.parent for marker in project.glob("*/__init__.py"))


def _expand(patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern)]
