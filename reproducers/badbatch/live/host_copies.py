"""Copies tensors and generators to the host, where they outlive the device."""

import contextlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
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
    """As `copied`, but it does not wait. Read it only after `device_is_dead` or a `pinned.Mark`."""
    return like(tensor, pinned.sent(tensor)) if internals.has_values(tensor) else tensor


class Parcel:
    """Copies many small tensors in one transfer for each type, and does not wait for it."""

    def __init__(self) -> None:
        self._parts: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        self._sizes = Counter[tuple[torch.device, torch.dtype]]()
        self._flat: dict[tuple[torch.device, torch.dtype], torch.Tensor] = {}

    def add(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Returns a function that gives the copy, once the parcel has been sent."""
        key, shape, has_gradient = (tensor.device, tensor.dtype), tensor.shape, tensor.requires_grad
        start, flat = self._sizes[key], self._flat
        self._parts[key].append(tensor.reshape(-1))
        self._sizes[key] += tensor.numel()

        def copy() -> torch.Tensor:
            values = flat[key][start : start + shape.numel()].view(shape).clone()
            if key[0].type == "cuda":
                _ORIGINS[values] = key[0].index
            return values.requires_grad_(has_gradient)

        return copy

    def send(self) -> None:
        while self._parts:
            key, parts = self._parts.popitem()
            joined = torch.cat(parts)
            self._flat[key] = joined if joined.is_cpu else pinned.sent(joined)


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
