"""Copies tensors to the host, where they outlive the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from badbatch.axes.adapters import adapter_for
from badbatch.axes.tree import MAX_DEPTH
from badbatch.hooks import internals
from badbatch.step.snapshot import SMALL_BYTES

# For each copy of a GPU tensor that is still alive, that GPU.
_ORIGINS = WeakTensorKeyDictionary()


def gpu_of(tensor: torch.Tensor) -> int | None:
    """Returns the index of the GPU that holds the tensor, or that it was copied from."""
    return tensor.device.index if tensor.is_cuda else _ORIGINS.get(tensor)


def wait_for_device() -> None:
    """Raises the error of any kernel that has failed so far, on any GPU."""
    for index in () if internals.is_recording_graph() else internals.gpus_in_use():
        torch.cuda.synchronize(index)


def device_is_dead() -> bool:
    try:
        wait_for_device()
    except RuntimeError:
        return True
    return False


def is_small(tensor: torch.Tensor) -> bool:
    return internals.has_values(tensor) and tensor.nbytes <= SMALL_BYTES


def copied(tensor: torch.Tensor) -> torch.Tensor:
    if not internals.has_values(tensor):
        return tensor
    return _like(tensor, tensor.detach().to("cpu", copy=True))


def zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Reads only the shape and the type, which a dead device still tells."""
    return _like(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))


def without_values(tensor: torch.Tensor) -> torch.Tensor:
    return _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def mapped(change: Callable[[torch.Tensor], Any], value: Any, depth: int = 0) -> Any:
    """A batch of the same types, with each of its tensors changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    adapter = adapter_for(value) if depth < MAX_DEPTH else None
    if adapter is None:
        return value
    try:
        parts = adapter.split(value)
        if isinstance(parts, list):
            return adapter.join(value, [mapped(change, part, depth + 1) for part in parts])
        return adapter.join(value, {k: mapped(change, v, depth + 1) for k, v in parts.items()})
    except (TypeError, ValueError, AttributeError):
        return value  # a container that cannot be rebuilt must not stop the training


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        values = torch.nn.Parameter(values, original.requires_grad)
    if (index := gpu_of(original)) is not None:
        _ORIGINS[values] = index
    return values.requires_grad_(original.requires_grad)
