"""Copies tensors and generators to the host, where they outlive the device."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from badbatch.bundle.step.snapshot import SMALL_BYTES
from badbatch.hooks import internals
from badbatch.live import pinned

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


def is_large_on_gpu(value: Any) -> bool:
    """Returns whether it is a tensor that we must not keep alive. A weight lives on anyway."""
    is_plain = type(value) is torch.Tensor and value.is_cuda and internals.has_values(value)
    return is_plain and value.nbytes > SMALL_BYTES


def copied(tensor: torch.Tensor) -> torch.Tensor:
    if not internals.has_values(tensor):
        return tensor
    return like(tensor, tensor.detach().to("cpu", copy=True))


def sent(tensor: torch.Tensor) -> torch.Tensor:
    """As `copied`, but it does not wait. Read it after `device_is_dead`, or a `QueuePoint`."""
    return like(tensor, pinned.sent(tensor)) if internals.has_values(tensor) else tensor


class Parcel:
    """Copies many small tensors in one transfer for each type, and does not wait for it."""

    def __init__(self) -> None:
        self._groups: dict[tuple[torch.device, torch.dtype], _Group] = defaultdict(_Group)

    def add(self, tensor: torch.Tensor) -> "Copy":
        group, ndim = self._groups[tensor.device, tensor.dtype], tensor.ndim
        start, group.size = group.size, group.size + tensor.numel()
        group.parts.append(tensor if ndim == 1 else tensor.reshape(-1))
        shape = (-1,) if ndim == 1 else tuple(tensor.shape)  # most buffers need no new object
        return Copy(id(tensor), group, start, group.size, shape, tensor.requires_grad)

    def send(self) -> None:
        while self._groups:
            _, group = self._groups.popitem()
            joined = torch.cat(group.parts)
            group.parts = [joined if joined.is_cpu else pinned.sent(joined)]
            group.gpu = gpu_of(joined)


@dataclass
class _Group:
    parts: list[torch.Tensor] = field(default_factory=list)  # once sent, a single one on the host
    size: int = 0
    gpu: int | None = None


@dataclass(slots=True, eq=False)  # a frozen one is slow to make
class Copy:
    """One tensor of a parcel."""

    identity: int  # the original's id
    _group: _Group
    _start: int
    _end: int
    _shape: tuple[int, ...]
    _has_gradient: bool

    def read(self) -> torch.Tensor:
        """Returns a new tensor with its values, once the parcel has been sent."""
        values = self._group.parts[0][self._start : self._end].view(self._shape).clone()
        if self._group.gpu is not None:
            _ORIGINS[values] = self._group.gpu
        return values.requires_grad_(self._has_gradient)


def zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Returns zeros like the tensor. Its shape and type can be read even on a dead device."""
    return like(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))


def without_values(tensor: torch.Tensor) -> torch.Tensor:
    return like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


@contextlib.contextmanager
def same_draws_afterwards() -> Iterator[None]:
    """Restores the generators of torch, NumPy and Python."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device_is_dead() else internals.gpus_in_use()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the values as a weight if the original is one, and notes the original's GPU."""
    if isinstance(original, torch.nn.Parameter):
        values = torch.nn.Parameter(values, original.requires_grad)
    if (index := gpu_of(original)) is not None:
        _ORIGINS[values] = index
    return values.requires_grad_(original.requires_grad)
