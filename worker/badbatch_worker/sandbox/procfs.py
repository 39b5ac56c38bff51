"""Decides whether a job on a GPU may write under /proc, and makes that safe for root.

The NVIDIA driver names its threads through /proc/PID/task/TID/comm, and CUDA fails with error 304
if it may not. A Landlock rule cannot name processes that do not exist yet, so it has to cover all
of /proc. File modes keep an ordinary user away from the kernel's settings there. Root owns those
files and needs no capability to write them, so for root they must be on read-only mounts.
"""

import contextlib
import ctypes
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.processes import libc

# What container runtimes mount read-only, or mask.
_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi", "asound")

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR = 442  # the same number on every architecture, and older than Landlock
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1


@dataclass(frozen=True)
class _Mount:
    device: int
    source: str  # the folder of the file system that is mounted
    point: Path


def protect_settings() -> None:
    """Makes all of /proc but its processes read-only, for this process and its children alone.

    That takes root with CAP_SYS_ADMIN. `exposed_settings` says whether it worked.
    """
    if os.geteuid():
        return
    # The first refusal ends it, so nothing is mounted unless the namespace is private.
    with contextlib.suppress(OSError):
        libc.call("unshare", _CLONE_NEWNS)
        libc.call("mount", 0, b"/", 0, _MS_REC | _MS_PRIVATE, 0)
        for proc in _views_of_proc():
            for entry in proc.iterdir():
                if not (entry.name.isdecimal() or entry.is_symlink()):
                    _make_read_only(entry)


def exposed_settings() -> list[str]:
    """Returns the kernel's settings that this process could change if it may write under /proc."""
    if 0 not in (os.getuid(), os.geteuid()):  # either id can be made the effective one
        return []
    settings = [proc / name for proc in _views_of_proc() for name in _SETTINGS]
    # A mount below a read-only one has flags of its own, as /proc/sys/fs/binfmt_misc has.
    below = [each.point for each in _mounts() if any(map(each.point.is_relative_to, settings))]
    return [str(path) for path in dict.fromkeys(settings + below) if _is_writable(path)]


def _views_of_proc() -> Iterator[Path]:
    """Yields /proc and its bind mounts, such as a chroot's. A Landlock rule covers them all."""
    proc = os.stat("/proc").st_dev
    copies = (each.point for each in _mounts() if (each.device, each.source) == (proc, "/"))
    yield from dict.fromkeys([Path("/proc"), *copies])


def _mounts() -> Iterator[_Mount]:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        device, source, point = map(os.fsdecode, line.split(b" ")[2:5])
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
        yield _Mount(os.makedev(*map(int, device.split(":"))), source, Path(point))


def _make_read_only(path: Path) -> None:
    name, attributes = bytes(path), (ctypes.c_uint64 * 4)(_MOUNT_ATTR_RDONLY)
    libc.call("mount", name, name, 0, _MS_BIND | _MS_REC, 0)
    address, size = ctypes.addressof(attributes), ctypes.sizeof(attributes)
    libc.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, name, _AT_RECURSIVE, address, size)


def _is_writable(path: Path) -> bool:
    """Goes by the mount's flags, since trying to write could change the setting."""
    try:
        handle = os.open(path, os.O_PATH)  # unlike a look-up by name, it sets off no automount
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        masked = stat.S_ISCHR(os.fstat(handle).st_mode)  # /dev/null is mounted over it
        return not (masked or os.fstatvfs(handle).f_flag & os.ST_RDONLY)
    finally:
        os.close(handle)
