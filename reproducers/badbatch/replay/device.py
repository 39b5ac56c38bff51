"""Chooses the device, and reads what its errors mean."""

import gc
import os
import re

import torch

from badbatch.errors import BadInput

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
_MISPLACED = re.compile(
    r"not compiled with CUDA|not linked with support for cuda|No CUDA GPUs|no NVIDIA driver"
    r"|from the 'CUDA' backend|Cannot initialize CUDA|access accelerator|[Pp]in(ned|_)? ?memory"
    r"|invalid device ordinal|cuda:\d.*cuda:\d|torch\.cuda\.\w+Tensor|1D CPU int64 tensor"
)
_ASSERT = re.compile(r"Assertion `(.*)` failed")


def choose(name: str) -> torch.device:
    """Asks NVML, since asking the CUDA runtime would spoil every later fork."""
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the user's code could still reach a GPU
        return torch.device("cpu")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    count = torch.cuda.device_count()
    if name == "auto":
        return torch.device("cuda:0" if count else "cpu")
    device = torch.device("cuda", int(name.partition(":")[2] or 0) if count else 0)
    if device.index >= count:
        raise BadInput(
            "no_device",
            f"There is no device {name}: torch {torch.__version__} sees {count} CUDA devices.",
            "Use `--device cpu`, where the guard predicts what CUDA would refuse.",
        )
    return device


def error_kind(text: str) -> str | None:
    """The kind of device error that a message reports, if it is one."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, text)), None)


def is_misplaced(text: str) -> bool:
    """Whether a message says that the code wanted a tensor on another device than it can have."""
    return _MISPLACED.search(text) is not None


def failed_assert(output: str) -> str | None:
    """The condition that a kernel printed. Its threads print in any order, so take the least."""
    return min(_ASSERT.findall(output), default=None)


def start(device: torch.device) -> None:
    """Creates the context, which every trial of this process then shares."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.init()  # until then, seeding is only queued


def free_memory(device: torch.device) -> None:
    """After running out, so that the next trial meets the same threshold as the first."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def lasting_error(device: torch.device) -> Exception | None:
    """Waits for the device. If that raises, the context is dead, whatever was raised before."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        return error
    return None
