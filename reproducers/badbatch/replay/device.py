"""Chooses the device of a job, starts it, and asks it for errors."""

import gc
import os
from dataclasses import dataclass

import torch

from badbatch.contract.errors import BadInput
from badbatch.cuda import gpus
from badbatch.hooks import internals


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
