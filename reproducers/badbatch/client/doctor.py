"""Checks that badbatch works on this machine, by running one tiny job on each device.

Nothing here imports torch, so a broken installation is a finding like any other.
"""

import contextlib
import getpass
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from badbatch import __version__
from badbatch.contract.errors import BadbatchError
from badbatch.contract.report import Report
from badbatch.contract.request import Request
from badbatch.cuda.gpus import Gpu, TorchBuild, explain_failure, find_gpus, torch_build, try_gpu
from badbatch.processes.supervisor import EngineProcess

if TYPE_CHECKING:
    from badbatch_worker.sandbox.selftest import Layers

TIMEOUT_SECONDS = 55.0  # for all checks together, so that the answer comes within a minute
_MAX_JOBS = 64  # at one time; a thread only waits for its engine

# The job: a table of 10 rows, and a batch in which one id is past its end.
_TABLE = {"num_embeddings": 10, "embedding_dim": 4}
_IDS = [[1, 2, 3], [4, 10, 6]]

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|_KEY$|^BADBATCH_\w+_URL$")
_FOLDERS = re.compile(r"(?<![\w/:.])(?!/(?:proc|dev)/)~?(?:/[^\s/'\"]+)+/")

# Takes a device and the seconds that it may use. The sandbox is the service's, so it is passed in.
TrySandbox = Callable[[str, float], "Layers"]


@dataclass(frozen=True)
class DeviceCheck:
    """How the job went on one device. `problem` is a cause and a remedy."""

    device: str
    name: str
    works: bool
    seconds: float
    problem: str | None


@dataclass(frozen=True)
class SandboxCheck:
    """Which layers of the service's sandbox hold. None does if the test could not be run."""

    confined: bool = False
    holding: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    problem: str | None = None


@dataclass(frozen=True)
class Checkup:
    """All that `badbatch doctor` found. It names no user, private folder or secret."""

    works: bool  # a job ran on some device
    badbatch: str
    python: str
    torch: TorchBuild
    platform: str
    root: bool
    driver: str | None
    driver_cuda: str | None
    visible_devices: str | None  # CUDA_VISIBLE_DEVICES
    cuda_problem: str | None  # why CUDA cannot start, though there seems to be a GPU
    sandbox: SandboxCheck
    devices: tuple[DeviceCheck, ...]


def examine(try_sandbox: TrySandbox, timeout: float = TIMEOUT_SECONDS) -> Checkup:
    """Runs all checks side by side, and gives up on those that take longer than `timeout`."""
    build, deadline = torch_build(), time.monotonic() + timeout
    # Leaving the stack kills the engines, which frees any thread that still waits for one.
    with futures.ThreadPoolExecutor(_MAX_JOBS) as pool, contextlib.ExitStack() as stack:

        def start_job(gpu: Gpu | None) -> "futures.Future[DeviceCheck]":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="badbatch-")))
            engine = stack.enter_context(EngineProcess(folder=folder))
            return pool.submit(_check_device, engine, folder, gpu, deadline)

        jobs: dict[Gpu | None, futures.Future[DeviceCheck]] = {None: start_job(None)}
        cuda = find_gpus(_left(deadline))
        jobs |= {gpu: start_job(gpu) for gpu in cuda.gpus}
        # The sandbox's rules are the same for every GPU, so one stands for all.
        sandbox = _check_sandbox(try_sandbox, _device(next(iter(cuda.gpus), None)), deadline)
        futures.wait(jobs.values(), _left(deadline))
        devices = tuple(
            job.result() if job.done() else _unfinished(gpu, timeout) for gpu, job in jobs.items()
        )
    return Checkup(
        works=any(device.works for device in devices),
        badbatch=__version__,
        python=platform.python_version(),
        torch=build,
        platform=platform.platform(),
        root=os.name == "posix" and os.geteuid() == 0,
        driver=cuda.driver,
        driver_cuda=cuda.driver_cuda,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        cuda_problem=cuda.error and anonymous(explain_failure(cuda.error)),
        sandbox=sandbox,
        devices=devices,
    )


def anonymous(text: str) -> str:
    """Returns an error's text on one line, without secrets, folders or the user's name."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) > 3:  # a shorter one is a switch, such as 1
            text = text.replace(value, "<secret>")
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"{re.escape(home)}\b", "~", text)
    text = _FOLDERS.sub(".../", text)
    with contextlib.suppress(KeyError, OSError):  # a container's uid may have no name
        if (user := getpass.getuser()) not in ("root", "badbatch"):
            text = re.sub(rf"\b{re.escape(user)}\b", "<user>", text)
    return " ".join(text.split())


def _check_device(
    engine: EngineProcess, folder: Path, gpu: Gpu | None, deadline: float
) -> DeviceCheck:
    device, start = _device(gpu), time.monotonic()
    np.save(folder / "ids.npy", np.array(_IDS, dtype=np.int64))
    request = Request.of(
        folder / "ids.npy",
        out=folder / "out",
        model="torch.nn:Embedding",
        model_kwargs=_TABLE,
        device=device,
    )
    try:
        problem = _problem_in(engine.run(request), device)
    except BadbatchError as error:
        # If no kernel runs at all, that is the cause, whatever the engine made of it.
        complaint = gpu and _left(deadline) and try_gpu(gpu.index, _left(deadline))
        problem = explain_failure(complaint) if complaint else str(error)
    seconds = round(time.monotonic() - start, 1)
    return DeviceCheck(device, _name(gpu), not problem, seconds, problem and anonymous(problem))


def _problem_in(report: Report, device: str) -> str | None:
    """Says how a report differs from that of a job that went right."""
    if report.device != device:
        fault = f"The job ran on {report.device} instead."
    elif report.outcome != "shrunk" or report.elements.after != 1:
        fault = f"The batch was not shrunk to its one bad id: {report.cause}."
    elif report.evidence != "observed":
        fault = "The result did not fail with the guard off."
    elif not report.test_verified:
        fault = "The pytest file did not reproduce the failure."
    else:
        return None
    return " ".join([fault, *report.notes])


def _unfinished(gpu: Gpu | None, timeout: float) -> DeviceCheck:
    problem = (
        f"The job did not end within {timeout:.0f} s. "
        "Try again: torch starts slowly from a cold disk, and on a busy machine."
    )
    return DeviceCheck(_device(gpu), _name(gpu), False, timeout, problem)


def _check_sandbox(try_sandbox: TrySandbox, device: str, deadline: float) -> SandboxCheck:
    try:
        layers = try_sandbox(device, _left(deadline))
    except BadbatchError as error:
        return SandboxCheck(problem=anonymous(str(error)))
    gpu_problem = anonymous(str(layers.gpu_error)) if layers.gpu_error else None
    problem = " ".join(filter(None, [layers.advice, gpu_problem])) or None
    return SandboxCheck(layers.confined, layers.holding, layers.missing, problem)


def _device(gpu: Gpu | None) -> str:
    return gpu.device if gpu else "cpu"


def _name(gpu: Gpu | None) -> str:
    if gpu is None:
        return f"{platform.machine()}, {os.cpu_count()} cores"
    return f"{gpu.name}, {gpu.memory / 2**30:.3g} GiB, compute capability {gpu.capability}"


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())
