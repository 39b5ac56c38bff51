"""Copies tensors to the host, where they outlive the device."""

from collections.abc import Callable
from typing import Any

import torch

from badbatch import internals
from badbatch.axes.adapters import adapter_for
from badbatch.axes.tree import MAX_DEPTH
from badbatch.bundle.state import SMALL_BYTES


def on_device(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def wait_for_device() -> None:
    """Raises the error of any kernel that has failed so far."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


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
        return torch.nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)
