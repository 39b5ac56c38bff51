"""Chooses the device, and reads what its errors mean."""

import gc
import os
import re
from dataclasses import dataclass

import torch

from badbatch import gpus
from badbatch.errors import BadInput
from badbatch.hooks import internals

_KINDS = {
    "device_assert": r"device-side assert|Assertion `.*` failed",
    "illegal_memory_access": r"illegal memory access|misaligned address|illegal instruction",
    "launch_failure": r"unspecified launch failure|launch timed out|hardware stack error",
    "out_of_memory": r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED",
    # CUDA 13 reports an oversized grid as an invalid argument.
    "launch_limit": r"invalid configuration argument|(CUDA error|\[CUDA\]): invalid argument",
    "cuda_error": r"CUDA error|cuda runtime error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN",
}
SURVIVABLE = ("out_of_memory", "launch_limit")
STICKY = ("device_assert", "illegal_memory_access", "launch_failure")
_WRONG_GPU = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|No CUDA GPUs|no NVIDIA driver"
    r"|from the 'CUDA' backend|Cannot initialize CUDA|access accelerator|[Pp]in(ned|_)? ?memory"
    r"|invalid device ordinal|cuda:\d.*cuda:\d|torch\.cuda\.\w+Tensor|1D CPU int64 tensor"
    r"|NVIDIA driver on your system is too old|device >= 0 && device < num_gpus"
)
_MIXED_DEVICES = re.compile(
    r"(on|at|in) the same device|\bcuda:\d+\b.*\bcpu\b|\bcpu\b.*\bcuda:\d+\b"
    r"|can't convert cuda:\d+ device type tensor|device type for generator"
    r"|torch\.cuda\.\w+Tensor.*should be the same|to be on (the )?(CPU|cpu|GPU|CUDA)"
    r"|must be (on|a) (CPU|CUDA)|cannot pin 'torch\.cuda|1D CPU int64 tensor|\(cpu tensor\?\)"
)
_ASSERT = re.compile(r"Assertion `(.*)` failed")


@dataclass(frozen=True)
class Device:
    """Where a job replays. Its processes see no other GPU, so to them this one is `cuda:0`."""

    name: str  # as the user counts: "cpu" or "cuda:1"
    visible: str  # the CUDA_VISIBLE_DEVICES that leaves only this device
    why_not_gpu: str | None = None  # for a CPU that stands in for a GPU which could not be used

    @property
    def type(self) -> str:
        return self.name.partition(":")[0]

    @property
    def local_name(self) -> str:
        """What the job's own processes call it."""
        return "cuda:0" if self.type == "cuda" else "cpu"

    def hide_others(self) -> None:
        """Holds for every process that starts CUDA from now on, whatever index its code names."""
        os.environ["CUDA_VISIBLE_DEVICES"] = self.visible


def cpu(why_not_gpu: str | None = None) -> Device:
    return Device("cpu", "", why_not_gpu)


def choose(name: str) -> Device:
    """Returns the device that `--device` stands for. This process does not start CUDA."""
    if name == "cpu":
        return cpu()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking the runtime would spoil every fork
    count, index = torch.cuda.device_count(), int(name.partition(":")[2] or 0)
    if index >= count:
        if name == "auto":
            return cpu()
        raise BadInput(
            "no_device",
            f"There is no device {name}: torch {torch.__version__} sees {count} CUDA devices.",
            "Use `--device cpu`, where the guard predicts what CUDA would refuse.",
        )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = Device(f"cuda:{index}", listed.split(",")[index].strip() if listed else str(index))
    # NVML also counts a GPU that CUDA cannot use. A fork is the quick way to see that this one
    # works, and a new interpreter the sure way to learn why it does not.
    if name == "auto" and not internals.may_fork(gpu.visible) and (error := gpus.try_gpu(index)):
        return cpu(f"{gpu.name} cannot be used. {gpus.explain_failure(error)}")
    return gpu


def error_kind(text: str) -> str | None:
    """The kind of device error that a message reports, if it is one."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, text)), None)


def wants_another_gpu(text: str) -> bool:
    """Whether a message says that the code asked for a CUDA device that is not there."""
    return _WRONG_GPU.search(text) is not None


def mixes_devices(text: str) -> bool:
    """Whether a message says that a tensor was on the host and not on the GPU, or the reverse."""
    return _MIXED_DEVICES.search(text) is not None


def failed_assert(output: str) -> str | None:
    """The condition that a kernel printed. Its threads print in any order, so take the least."""
    return min(_ASSERT.findall(output), default=None)


def start(device_type: str) -> None:
    """Creates the context, which every trial of this process then shares, and runs a kernel."""
    if device_type == "cuda":
        torch.ones(1, device="cuda").item()


def free_memory(device_type: str) -> None:
    """Frees what the last run left behind, so that the next one has as much memory as the first."""
    gc.collect()
    if device_type == "cuda":
        torch.cuda.empty_cache()


def lasting_error(device_type: str) -> Exception | None:
    """Waits for the device. If that raises, the context is dead, whatever was raised before."""
    try:
        if device_type == "cuda":
            torch.cuda.synchronize()
    except RuntimeError as error:
        return error
    return None
