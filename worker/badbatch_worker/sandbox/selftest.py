"""Finds out which layers of the sandbox hold on this host, by trying them."""

import json
import logging
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.cuda.gpus import cause_and_remedy
from badbatch.processes import seccomp
from badbatch_worker.sandbox import landlock
from badbatch_worker.sandbox.limits import JobLimits
from badbatch_worker.sandbox.policy import Policy, environment

ESSENTIAL = ("privileges", "files", "network", "syscalls")
TIMEOUT_SECONDS = 300  # torch and CUDA start slowly from a cold disk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layers:
    """The layers that passed the self-test, and those that did not.

    They are those of `ESSENTIAL`, `signals`, and on a GPU `cuda`, which means that a kernel ran.
    """

    holding: tuple[str, ...]
    missing: tuple[str, ...]
    gpu_error: BadInput | None = None  # why `cuda` is missing

    @property
    def confined(self) -> bool:
        return set(ESSENTIAL) <= set(self.holding)

    @property
    def advice(self) -> str | None:
        """Says what a job can do because this host lacks a layer, why, and what to do about it."""
        said = []
        if "files" in self.missing and (reason := landlock.why_missing()):
            said.append(f"A job can read and write the files of the worker's user. {reason}")
        if "network" in self.missing and not seccomp.available():
            said.append(
                "A job can use the network. To stop that takes seccomp, on x86-64 or ARM64."
            )
        return (
            " ".join([*said, "Until then, take jobs only from those you trust."]) if said else None
        )


def selftest(device: str, timeout: float = TIMEOUT_SECONDS) -> Layers:
    """Tries each layer in a confined process. On `cuda:N`, it also runs a kernel from there."""
    limits, gpu = JobLimits(), device != "cpu"
    with (
        tempfile.TemporaryDirectory(prefix="badbatch-") as outside,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        canary, home = Path(outside, "canary"), Path(outside, "job")
        canary.write_text("No job may read this.")
        home.mkdir()
        command = [sys.executable, "-m", "badbatch_worker.sandbox.probes", str(canary)]
        command.append(str(listener.getsockname()[1]))
        if gpu:
            command.append(device.removeprefix("cuda:"))
        policy = Policy(str(home), gpu, limits.job_disk, limits.job_readable)
        found = _run(policy.wrap(command), home, timeout)
    held = tuple(found["holding"])
    missing = tuple(layer for layer in (*ESSENTIAL, "signals") if layer not in held)
    if not gpu:
        return Layers(held, missing)
    if not found["complaint"]:
        return Layers((*held, "cuda"), missing)
    error = _gpu_error(device, found["complaint"], found["exposed"] if "files" in held else [])
    return Layers(held, (*missing, "cuda"), error)


def _gpu_error(device: str, complaint: str, exposed_settings: list[str]) -> BadInput:
    cause, remedy = cause_and_remedy(complaint)
    if exposed_settings and "error 304" in cause:
        cause = (
            "CUDA must write its thread names under /proc. Root's jobs may not, since "
            f"{exposed_settings[0]} is writable here and they could change the kernel's settings."
        )
        remedy = (
            "Run badbatch as a user other than root, or in a container that mounts those "
            "settings read-only, as Docker does by default."
        )
    return BadInput("no_gpu", f"{device} does not work inside the sandbox. {cause}", remedy)


def _run(command: list[str], home: Path, timeout: float) -> dict[str, Any]:
    try:
        probes = subprocess.run(
            command,
            cwd=home,
            env=environment(home),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise _broken(f"It did not end within {timeout:.0f} s.") from error
    said = probes.stderr.strip().rpartition("\n")[2]
    if probes.returncode:
        raise _broken(said or f"It ended with status {probes.returncode}.")
    if said:
        log.warning("the sandbox's self-test said: %s", said)
    return dict(json.loads(probes.stdout.splitlines()[-1]))


def _broken(reason: str) -> BadbatchError:
    remedy = "If it names a path that Python needs, add that path to BADBATCH_JOB_READABLE."
    return BadbatchError("sandbox_broken", f"The sandbox's self-test failed: {reason}", remedy)
