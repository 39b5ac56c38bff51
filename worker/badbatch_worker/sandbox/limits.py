"""What one job may use, as the operator set it."""

import contextlib
import os
import re
from dataclasses import dataclass

import psutil

from badbatch.errors import BadbatchError, BadInput
from badbatch_api.limits import parse_size

SECONDS = "BADBATCH_JOB_SECONDS"
MEMORY = "BADBATCH_JOB_MEMORY"
PROCESSES = "BADBATCH_JOB_PROCESSES"
DISK = "BADBATCH_JOB_DISK"
UNPACKED = "BADBATCH_MAX_UNPACKED"
READABLE = "BADBATCH_JOB_READABLE"

_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


@dataclass(frozen=True)
class Limits:
    seconds: int
    memory: int
    processes: int
    disk: int
    unpacked: int
    readable: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> "Limits":
        return cls(
            seconds=_count(SECONDS, 7200),
            memory=_size(MEMORY, psutil.virtual_memory().total * 3 // 4),
            processes=_count(PROCESSES, 64),
            disk=_size(DISK, 32 << 30),
            unpacked=_size(UNPACKED, 16 << 30),
            readable=_paths(READABLE),
        )

    def breach(self, setting: str) -> BadbatchError:
        """What to tell a user whose job has passed the limit that `setting` sets."""
        name, amount = {
            SECONDS: ("time", f"{self.seconds} s"),
            MEMORY: ("memory", _in_units(self.memory)),
            PROCESSES: ("process", str(self.processes)),
            DISK: ("disk", _in_units(self.disk)),
        }[setting]
        return BadbatchError(
            f"{name}_limit",
            f"The job was stopped at its {name} limit of {amount}.",
            f"Ask the operator to raise {setting}, or run `badbatch shrink` yourself.",
        )


def _count(setting: str, default: int) -> int:
    text = os.environ.get(setting, "").strip() or str(default)
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise _bad(setting, f"a whole number above 0, such as {default}")
    return int(text)


def _size(setting: str, default: int) -> int:
    text = os.environ.get(setting, "").strip() or str(default)
    with contextlib.suppress(ValueError, OverflowError):
        if 1 <= (size := parse_size(text)) < 1 << 62:
            return size
    raise _bad(setting, "a size above 0, such as 512MiB or 8GiB")


def _paths(setting: str) -> tuple[str, ...]:
    paths = tuple(filter(None, os.environ.get(setting, "").split(os.pathsep)))
    if not all(os.path.isabs(path) and os.path.exists(path) for path in paths):
        raise _bad(setting, f"absolute paths that exist, separated by `{os.pathsep}`")
    return paths


def _in_units(size: int) -> str:
    unit = next(unit for unit, scale in _UNITS.items() if size >= scale)
    return f"{size / _UNITS[unit]:.4g} {unit}"


def _bad(setting: str, expected: str) -> BadInput:
    message = f"{setting} cannot be {os.environ[setting]!r:.200}."
    return BadInput("bad_setting", message, f"Give {expected}.")
