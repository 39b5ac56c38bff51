"""Finds out which layers of the sandbox hold on this host, by trying them."""

import logging
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from badbatch.errors import BadbatchError
from badbatch_worker.sandbox.limits import Limits
from badbatch_worker.sandbox.policy import Policy, environment, uses_gpu

ESSENTIAL = ("privileges", "files", "network", "syscalls")
PATIENCE_SECONDS = 300  # torch and CUDA start slowly from a cold disk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layers:
    """Beside the essential ones: `signals`, and on a GPU `cuda`, which says that it works."""

    holding: tuple[str, ...]
    missing: tuple[str, ...]

    @property
    def confined(self) -> bool:
        return set(ESSENTIAL) <= set(self.holding)


def selftest(device: str) -> Layers:
    limits, gpu = Limits.from_environment(), uses_gpu(device)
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
            command.append("cuda" if device == "auto" else device)
        held = _run(Policy(str(home), gpu, limits.disk, limits.readable).wrap(command), home)
    expected = (*ESSENTIAL, "signals", *(["cuda"] if gpu else []))
    return Layers(held, tuple(layer for layer in expected if layer not in held))


def _run(command: list[str], home: Path) -> tuple[str, ...]:
    try:
        probes = subprocess.run(
            command,
            cwd=home,
            env=environment(home),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise _broken(f"It did not end within {PATIENCE_SECONDS} s.") from error
    said = probes.stderr.strip().rpartition("\n")[2]
    if probes.returncode:
        raise _broken(said or f"It ended with status {probes.returncode}.")
    if said:
        log.warning("the sandbox's self-test said: %s", said)
    return tuple(probes.stdout.split())


def _broken(reason: str) -> BadbatchError:
    remedy = "If it names a path that Python needs, add that path to BADBATCH_JOB_READABLE."
    return BadbatchError("sandbox_broken", f"The sandbox's self-test failed: {reason}", remedy)
