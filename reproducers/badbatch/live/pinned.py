"""Copies from a GPU to pinned memory, without waiting for the kernels that are queued before."""

import ctypes
import functools
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from badbatch.hooks import internals

MAX_BYTES = 2 << 30  # beyond which a copy waits, since pinned memory cannot be swapped
_LEAST_BLOCK = 512

Block = np.ndarray[Any, Any]


class _Pool:
    """Never gives a block back to torch, which aborts the process if the device has died."""

    def __init__(self) -> None:
        self._free: dict[int, list[Block]] = defaultdict(list)
        self._bytes = 0

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor | None:
        size = max(_LEAST_BLOCK, 1 << (tensor.nbytes - 1).bit_length())
        free = self._free[size]
        if not free and self._bytes + size > MAX_BYTES:
            return None
        block = free.pop() if free else self._new(size)
        weakref.finalize(used := block[: tensor.nbytes], free.append, block).atexit = False
        strides = torch.empty_like(tensor, device="meta").stride()
        return torch.from_numpy(used).view(tensor.dtype).as_strided(tensor.shape, strides).detach()

    def _new(self, size: int) -> Block:
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
        self._bytes += size
        return memory.numpy()


_POOL = _Pool()


def sent(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy on the host. Read that of a GPU's tensor only after a later `QueuePoint`."""
    values = tensor.detach()
    is_plain = type(values) is torch.Tensor and values.numel() and not values.is_quantized
    if values.is_cuda and is_plain and (copy := _POOL.empty_like(values)) is not None:
        return copy.copy_(values, non_blocking=True)
    return values.to("cpu", copy=True)


class QueuePoint:
    """A point in the queue of each GPU in use. To wait for it does not empty those queues."""

    def __init__(self) -> None:
        self._events = [
            torch.cuda.current_stream(x).record_event() for x in internals.gpus_in_use()
        ]

    def wait(self) -> None:
        """Raises the error of any kernel before it."""
        for event in self._events:
            if not event.query():
                event.synchronize()


class Delivery:
    """Tells whether the copies before it have arrived. It can be read on a dead device too."""

    def __init__(self) -> None:
        self._bytes = []
        for one in map(_one, internals.gpus_in_use()):
            if (byte := _POOL.empty_like(one)) is not None:
                self._bytes.append(byte.zero_().copy_(one, non_blocking=True))

    @property
    def has_arrived(self) -> bool:
        return all(self._bytes)


@functools.cache
def _one(gpu: int) -> torch.Tensor:
    return torch.ones(1, dtype=torch.uint8, device=f"cuda:{gpu}")
