"""The limits on one job's time, memory, processes and disk. See docs/how-to/service.md."""

import os
from typing import Annotated

import psutil
from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from badbatch.contract.errors import BadbatchError
from badbatch_api.environment import Count, EnvironmentSettings, Size, expecting, variable

SECONDS = variable("job_seconds")
MEMORY = variable("job_memory")
PROCESSES = variable("job_processes")
DISK = variable("job_disk")

_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}


def _parse_paths(text: str) -> tuple[str, ...]:
    paths = tuple(filter(None, text.split(os.pathsep)))
    if not all(os.path.isabs(path) and os.path.exists(path) for path in paths):
        raise ValueError(text)
    return paths


Paths = Annotated[
    tuple[str, ...],
    NoDecode,  # pydantic-settings would read a tuple as JSON
    BeforeValidator(_parse_paths),
    expecting(f"absolute paths that exist, separated by `{os.pathsep}`"),
]


def _parse_modules(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError(text)
    return names


Modules = Annotated[
    tuple[str, ...],
    NoDecode,
    BeforeValidator(_parse_modules),
    expecting("modules, such as timm,peft"),
]


class JobLimits(EnvironmentSettings):
    job_seconds: Count = 7200
    job_memory: Size = Field(default_factory=lambda: psutil.virtual_memory().total * 3 // 4)
    job_processes: Count = 64
    job_disk: Size = 64 << 30
    job_readable: Paths = ()
    preload: Modules = ()
    max_unpacked: Size = 32 << 30
    keep_files: Size = 64 << 30

    def error(self, setting: str) -> BadbatchError:
        """Returns the error for a job that exceeded the limit that the variable `setting` sets."""
        name, amount = {
            SECONDS: ("time", f"{self.job_seconds} s"),
            MEMORY: ("memory", _in_units(self.job_memory)),
            PROCESSES: ("process", str(self.job_processes)),
            DISK: ("disk", _in_units(self.job_disk)),
        }[setting]
        return BadbatchError(
            f"{name}_limit",
            f"The job was stopped at its {name} limit of {amount}.",
            f"Ask the operator to raise {setting}, or run `badbatch shrink` yourself.",
        )


def _in_units(size: int) -> str:
    unit = next(unit for unit, scale in _UNITS.items() if size >= scale)
    return f"{size / _UNITS[unit]:.4g} {unit}"
