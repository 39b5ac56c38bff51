"""Finds out whether CUDA works on this machine, and says why if it does not.

Only a real CUDA call can tell: NVML counts a GPU that the driver is too old to serve, and some
device nodes do not exist until the first call. Each call is made in a child, so the caller never
imports torch, holds no context and can still fork.
"""

import importlib.util
import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badbatch.contract.errors import BadInput
from badbatch.processes.child import Child, python_command, running

TIMEOUT_SECONDS = 120.0  # torch and CUDA start slowly from a cold disk

# The oldest Linux driver that runs each major release of CUDA.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}
_NO_GPU = re.compile(r"No (CUDA|HIP) GPUs|no (CUDA|ROCm)-capable device|Found no NVIDIA driver")


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch. `cuda` and `rocm` are the releases that it was built for, if any."""

    version: str
    cuda: str | None
    rocm: str | None


@dataclass(frozen=True)
class Gpu:
    """A GPU that CUDA lists. Only `try_gpu` shows that it can run a kernel."""

    index: int
    name: str
    memory: int  # in bytes
    capability: str

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class CudaStatus:
    """What starting CUDA showed. A machine with no GPU has neither `gpus` nor an `error`."""

    gpus: tuple[Gpu, ...] = ()
    error: str | None = None  # CUDA's own words, for `explain_failure`
    driver: str | None = None  # its release, such as 580.65.06
    driver_cuda: str | None = None  # the newest CUDA that the driver supports


def torch_build() -> TorchBuild:
    """Reads torch's `version.py`, which takes a millisecond where importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        remedy = "Run `pip install torch` in the environment that has badbatch."
        raise BadInput("missing_package", "The package torch is not installed.", remedy)
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return TorchBuild(names["__version__"], names.get("cuda"), names.get("hip"))


def find_gpus(timeout: float = TIMEOUT_SECONDS) -> CudaStatus:
    """Starts CUDA in a child and lists its GPUs, without creating a context on any of them.

    This also makes the driver create `/dev/nvidia-uvm`, which it cannot do from inside a sandbox.
    """
    build = torch_build()
    if not (build.cuda or build.rocm):
        return CudaStatus()
    answer = _ask_child(timeout)
    error = answer.get("error")
    if error and not answer.get("visible") and _NO_GPU.search(error):
        error = None
    gpus = tuple(Gpu(index, *facts) for index, facts in enumerate(answer.get("gpus", ())))
    return CudaStatus(gpus, error, answer.get("driver"), answer.get("driver_cuda"))


def try_gpu(index: int, timeout: float = TIMEOUT_SECONDS) -> str | None:
    """Runs a kernel on one GPU, in a child. Returns CUDA's complaint, or None if it ran."""
    return _ask_child(timeout, index).get("error")


def explain_failure(message: str) -> str:
    """Says why CUDA could not be used, and what to do about it, in two sentences."""
    return " ".join(cause_and_remedy(message))


def cause_and_remedy(message: str) -> tuple[str, str]:
    """The two sentences of `explain_failure`, for an error that keeps them apart."""
    build = torch_build()
    torch = f"torch {build.version}"

    def says(pattern: str) -> bool:
        return re.search(pattern, message, re.IGNORECASE) is not None

    if build.rocm:
        return (
            f"{torch} is built for ROCm, and badbatch's sandbox admits only NVIDIA GPUs.",
            "Give --device cpu, where the guard predicts what a GPU would refuse.",
        )
    if says(r"driver on your system is too old|driver version is insufficient|Error 804"):
        oldest = _OLDEST_DRIVER.get((build.cuda or "").partition(".")[0])
        needs = f" and needs driver {oldest} or newer" if oldest else ""
        return (
            f"The NVIDIA driver is too old: {torch} is built for CUDA {build.cuda}{needs}.",
            "Update the driver, or install a build of torch for an older CUDA.",
        )
    if says(r"no kernel image"):
        return (
            f"{torch}, built for CUDA {build.cuda}, has no kernels for this model of GPU.",
            "Install a build of torch that lists the GPU in `torch.cuda.get_arch_list()`.",
        )
    if says(r"Error 304|OS call failed"):
        return (
            "The system refused a call that the NVIDIA driver needs (CUDA error 304).",
            "Let the process write its thread names under /proc, and call memfd_create.",
        )
    if says(r"Error 803|unsupported display driver|Driver/library version mismatch"):
        return (
            "The NVIDIA driver's libraries and its kernel module are of different releases.",
            "Restart the machine, or reload the module, to finish the driver's update.",
        )
    if says(r"CUDA unknown error|Error 999"):
        return (
            "CUDA could not start, most often because /dev/nvidia-uvm is missing (error 999).",
            "Run `nvidia-modprobe -u -c 0` on the host, then start any container again.",
        )
    if says(r"out of memory|busy or unavailable"):
        return (
            "The GPU is full, or another process has exclusive use of it.",
            "Find that process with `nvidia-smi`, or choose another GPU with --device cuda:N.",
        )
    first_line = message.strip().partition("\n")[0].rstrip(".")
    return (
        f"CUDA does not work with {torch}: {first_line}.",
        "Check the driver with `nvidia-smi`, and that torch is built for a CUDA that it supports.",
    )


def _ask_child(timeout: float, *arguments: int) -> dict[str, Any]:
    """Runs `cuda.probe`. If that fails in any way, the answer has an `error`."""
    with Child(running(python_command("badbatch.cuda.probe", *arguments))) as child:
        try:
            return dict(child.receive(timeout))
        except TimeoutError:
            return {"error": f"its first call did not return within {timeout:.0f} s"}
        except EOFError:
            status, said = child.wait(5), child.output().strip().rpartition("\n")[2]
            return {"error": f"its first call ended the process with status {status}. {said}"}
