"""Keeps one copy of a model's weights on the host, for when the device can no longer be read."""

import os
import time
from dataclasses import dataclass, field

import torch
from torch import nn

from badbatch.hooks import internals
from badbatch.live import host_copies
from badbatch.processes import host_memory

COPY_SHARE = 0.005  # of the run's time may go into copying
LEAST_SECONDS = 60.0  # between two copies, since each waits for the device
MEMORY_SHARE = 0.25  # of the free memory may go to the copies of all ranks. Loaders grow later

_Key = tuple[int, int, torch.Size, torch.dtype]


@dataclass
class WeightsCopy:
    """The weights on the host. They are too large to copy at each step, so may be older."""

    step: str = ""  # before which it was taken
    _copies: dict[_Key, torch.Tensor] = field(default_factory=dict)
    _due: float = 0.0

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return self._copies.get(_key(tensor)) if internals.has_values(tensor) else None

    def refresh(self, model: nn.Module, step: str) -> None:
        if (start := time.monotonic()) < self._due:
            return
        everything = (*model.parameters(), *model.buffers())
        tensors = {_key(x): x for x in everything if x.is_cuda and internals.has_values(x)}
        self._copies = {key: copy for key, copy in self._copies.items() if key in tensors}
        for key, copy in self._copies.items():
            with torch.inference_mode():
                copy.copy_(tensors.pop(key))
        if tensors and fits_the_host(sum(each.nbytes for each in tensors.values())):
            self._copies |= {key: host_copies.copied(each) for key, each in tensors.items()}
        seconds = time.monotonic() - start
        self.step, self._due = step, start + max(LEAST_SECONDS, seconds / COPY_SHARE)


def _key(tensor: torch.Tensor) -> _Key:
    """Identifies a tensor without holding it. A weak reference would make `swap_tensors` raise."""
    return id(tensor), tensor.data_ptr(), tensor.shape, tensor.dtype


def fits_the_host(size: int) -> bool:
    """Returns whether each rank on this host has room for a copy of `size` bytes."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # which all decide at the same moment
    sharers = int(ranks) if ranks.isdecimal() else max(1, torch.cuda.device_count())
    return size * sharers <= host_memory.free() * MEMORY_SHARE
