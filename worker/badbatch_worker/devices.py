"""Finds a worker its device, and keeps other workers on this host off its GPU."""

import contextlib
import fcntl
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from badbatch.errors import BadInput

DRIVER_NODES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, ROCm

log = logging.getLogger(__name__)


def count_gpus() -> int:
    """Asks torch, in a child: only it knows what its build and CUDA_VISIBLE_DEVICES allow."""
    if not any(map(os.path.exists, DRIVER_NODES)):
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return 0 if answer.returncode else int(answer.stdout.split()[-1])


def usable_gpus(device: str) -> list[int]:
    """The GPUs that `device` may stand for. Raises if it asks for one that is not there."""
    if device == "cpu":
        return []
    count, index = count_gpus(), device.partition(":")[2]
    gpus = [gpu for gpu in range(count) if not index or gpu == int(index)]
    if not gpus and device != "auto":
        remedy = "Check the driver and the build of torch, or give --device cpu."
        raise BadInput("no_gpu", f"There is no {device} here: torch sees {count} GPUs.", remedy)
    return gpus


@contextlib.contextmanager
def reserve(device: str) -> Iterator[str]:
    """Yields `cpu` or `cuda:N`. If its GPUs are all taken, `auto` is the CPU, and others wait."""
    gpus = usable_gpus(device)
    with contextlib.ExitStack() as held:
        locks = {gpu: _open_lock(gpu, held) for gpu in gpus}
        mine = next((gpu for gpu, lock in locks.items() if _try_lock(lock)), None)
        if mine is None and device.startswith("cuda"):
            mine = gpus[0]
            log.warning("another worker has cuda:%d, so this one waits for it", mine)
            fcntl.flock(locks[mine], fcntl.LOCK_EX)
        yield "cpu" if mine is None else f"cuda:{mine}"


def _open_lock(gpu: int, held: contextlib.ExitStack) -> int:
    # Workers that see different GPUs number them differently.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = (visible[gpu].strip() if visible[gpu:] else "") or str(gpu)
    path = Path(tempfile.gettempdir(), f"badbatch.gpu-{name.replace('/', '-')}.lock")
    lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o644)
    held.callback(os.close, lock)
    return lock


def _try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
