"""Keeps a process tree from writing outside a few folders, and tells which path it was refused.

Landlock does the refusing. It tells nobody, so the same calls are also shown to `FileGate`.
"""

import contextlib
import glob
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from badbatch.processes.notifications import HeldCall
from badbatch.processes.seccomp import Argument, Ask

SHARED_MEMORY = Path("/dev/shm")
_AT_FDCWD, _PATH_MAX = -100, 4096
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# The paths that each call changes: the argument of the folder that one is relative to, and its own.
_PATHS: dict[str, tuple[tuple[int | None, int], ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "mkdir", "rmdir", "unlink"), ((None, 0),)),
    **dict.fromkeys(("openat", "mkdirat", "unlinkat"), ((0, 1),)),
    **dict.fromkeys(("link", "symlink"), ((None, 1),)),
    **dict.fromkeys(("renameat", "renameat2"), ((2, 3), (0, 1))),
    "rename": ((None, 1), (None, 0)),
    "linkat": ((2, 3),),
    "symlinkat": ((1, 2),),
}
_FOLLOWS_LINKS = ("open", "openat", "creat", "truncate")


def landlock_abi() -> int:
    """Returns the version of Landlock that the kernel offers, or 0."""
    from py_landlock import LandlockError, get_abi_version

    try:
        return get_abi_version()
    except (LandlockError, OSError):
        return 0


@dataclass(frozen=True)
class FileGate:
    writable: Sequence[Path]  # beside the devices and shared memory; with no link in them

    def restrict(self) -> None:
        """Confines this thread and all that it starts. They may read whatever they could."""
        from py_landlock import AccessFs, Landlock

        read = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
        use = AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
        share = use | AccessFs.MAKE_REG | AccessFs.REMOVE_FILE
        rules = Landlock(strict=False).allow_all_network().allow_all_scope()
        rules.add_path_rule("/", access=read)
        rules.add_path_rule(*self.writable, access=~AccessFs(0))
        # The NVIDIA driver names its threads through /proc.
        rules.add_path_rule("/proc", *_devices(), access=use)
        rules.add_path_rule(*filter(Path.exists, [SHARED_MEMORY]), access=share)
        rules.apply()

    @staticmethod
    def rules() -> Iterator[Ask]:
        yield Ask("open", unless=Argument(1, (0,), WRITING_FLAGS))
        yield Ask("openat", unless=Argument(2, (0,), WRITING_FLAGS))
        yield Ask(" ".join(_PATHS.keys() - {"open", "openat"}))

    @staticmethod
    def judges(call: HeldCall) -> bool:
        return call.name in _PATHS

    def refused_path(self, call: HeldCall) -> Path | None:
        """Returns the path that the call would change and may not."""
        with contextlib.suppress(OSError):  # a bad address or descriptor is the kernel's to refuse
            paths = (_path(call, *arguments) for arguments in _PATHS[call.name])
            return next((x for x in paths if not (self._allows(x) or _fails(call, x))), None)
        return None

    def _allows(self, path: Path) -> bool:
        if any(map(path.is_relative_to, self.writable)):
            return True
        if path.is_relative_to(SHARED_MEMORY):  # a folder in it holds files, and no shared memory
            return path.parent == SHARED_MEMORY
        return path.is_relative_to("/dev") or path.is_relative_to("/proc")


def _devices() -> Iterator[str]:
    """Yields the character devices, and the folders in which drivers add more."""
    for path in glob.glob("/dev/*"):
        if stat.S_ISCHR(os.lstat(path).st_mode):
            yield path
    folders = ("pts", "dri", "infiniband", "nvidia-caps*", "accel", "vfio")
    yield from (path for name in folders for path in glob.glob(f"/dev/{name}"))


def _path(call: HeldCall, folder_argument: int | None, argument: int) -> Path:
    given = os.fsdecode(call.read(call.arguments[argument], _PATH_MAX).partition(b"\0")[0])
    folder = _AT_FDCWD if folder_argument is None else call.descriptor(folder_argument)
    start = "cwd" if folder == _AT_FDCWD else f"fd/{folder}"
    path = Path(f"/proc/{call.thread}/{start}", given)
    if given.startswith(("/proc/", "/dev/fd/", "/dev/std")):  # here, these would mean our own
        return path
    if call.name in _FOLLOWS_LINKS:
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


def _fails(call: HeldCall, path: Path) -> bool:
    """Returns whether the call changes nothing in any case, as `mkdir -p` of a folder does."""
    if call.name.startswith("mkdir"):
        return os.path.lexists(path)
    return call.name.startswith(("unlink", "rmdir")) and not os.path.lexists(path)
