"""Finds a worker a device that works, and keeps other workers on this host off its GPU."""

import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.cuda.gpus import cause_and_remedy, find_gpus, torch_build
from badbatch_worker.sandbox.selftest import Layers, selftest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reservation:
    """A worker's device, `cpu` or `cuda:N`, and what the sandbox's self-test found on it."""

    device: str
    layers: Layers


def candidate_gpus(device: str) -> list[int]:
    """Returns the GPUs that `device` may stand for.

    Raises if CUDA cannot start, or if `device` asks for a GPU that is not there.
    """
    if device == "cpu":
        return []
    cuda, index = find_gpus(), device.partition(":")[2]
    if cuda.error:
        raise BadInput("no_gpu", *cause_and_remedy(cuda.error))
    gpus = [gpu.index for gpu in cuda.gpus if not index or gpu.index == int(index)]
    if not gpus and device != "auto":
        seen = ", ".join(gpu.device for gpu in cuda.gpus) or "no GPU"
        raise BadInput(
            "no_gpu",
            f"There is no {device} here: torch {torch_build().version} sees {seen}.",
            "Check the driver and the build of torch with `badbatch doctor`, or give --device cpu.",
        )
    return gpus


@contextlib.contextmanager
def reserve(device: str) -> Iterator[Reservation]:
    """Locks and yields the first free GPU on which CUDA works inside the sandbox.

    If there is none, `auto` falls back to the CPU. A `cuda` device waits for a GPU that another
    worker has, and raises if none works.
    """
    failures: list[BadbatchError] = []
    try:
        gpus = candidate_gpus(device)
    except BadInput as error:
        gpus, failures = [], [error]
    with contextlib.closing(_lock_in_turn(gpus, wait=device != "auto")) as locked:
        for gpu in locked:
            try:
                reservation = _tested(f"cuda:{gpu}")
            except BadbatchError as error:
                failures.append(error)
                continue
            for failure in failures:
                log.warning("a GPU is passed over. %s %s", failure.message, failure.remedy)
            yield reservation
            return
    if device.startswith("cuda"):
        raise failures[0]
    for failure in failures:
        log.warning("this worker falls back to the CPU. %s %s", failure.message, failure.remedy)
    yield _tested("cpu")


def _tested(device: str) -> Reservation:
    layers = selftest(device)
    if layers.gpu_error:
        raise layers.gpu_error
    return Reservation(device, layers)


def _lock_in_turn(gpus: list[int], wait: bool) -> Generator[int, None, None]:
    """Yields each free GPU, locked until the next is asked for. With `wait`, then the others."""
    taken = []
    for gpu in gpus:
        with _open_lock(gpu) as lock:
            if _try_lock(lock):
                yield gpu
            else:
                taken.append(gpu)
    for gpu in taken if wait else ():
        log.warning("another worker has cuda:%d, so this one waits for it", gpu)
        with _open_lock(gpu) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield gpu


@contextlib.contextmanager
def _open_lock(gpu: int) -> Iterator[int]:
    # Workers that see different GPUs number them differently.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = (visible[gpu].strip() if visible[gpu:] else "") or str(gpu)
    path = Path(tempfile.gettempdir(), f"badbatch.gpu-{name.replace('/', '-')}.lock")
    lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        yield lock
    finally:
        os.close(lock)


def _try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
