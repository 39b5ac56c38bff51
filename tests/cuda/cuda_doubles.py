"""Models over a make-believe device, whose kernels fail in the ways that CUDA's do."""

import multiprocessing
import os
import weakref

import torch
from torch import nn

MEMORY = 1000  # elements
MAX_GRID = 6

_dead = False
_held = weakref.WeakSet()


def device_assert(holds, condition):
    """Prints from each thread and kills the context. Only a later call raises."""
    global _dead
    if not (holds or _dead):
        _dead = True
        for thread in range(3):
            place = f"bins.cu:9: count: block: [0,0,0], thread: [{thread},0,0]"
            os.write(2, f"{place} Assertion `{condition}` failed.\n".encode())


def cublas(x):
    if _dead:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`")
    return x


class _Block:
    def __init__(self, size):
        self.size, self.cycle = size, self  # only a collection frees it


def _allocate(x):
    block = _Block(x.numel())
    _held.add(block)
    if sum(each.size for each in _held) > MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {x.numel()} B.")
    _held.remove(block)
    return x.clone()


def _launch(x):
    if len(x) > MAX_GRID:
        raise RuntimeError("CUDA error: invalid configuration argument")
    return x.clone()


_library = torch.library.Library("doubles", "DEF")
for _name, _kernel in {"allocate": _allocate, "launch": _launch}.items():
    _library.define(f"{_name}(Tensor x) -> Tensor")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")


class TwoAsserts(nn.Module):
    def forward(self, bins):
        device_assert(bins.max() < 256, "bin < size")
        device_assert(bins.min() >= 0, "bin >= 0")
        return cublas(bins)


class Hungry(nn.Module):
    def forward(self, x):
        return torch.ops.doubles.allocate(x)


class WideGrid(nn.Module):
    def forward(self, x):
        return torch.ops.doubles.launch(x)


class Lookup(nn.Module):
    """Writes down each process that runs it."""

    def __init__(self, log):
        super().__init__()
        self.table, self.log = nn.Embedding(10, 2), str(log)

    def forward(self, ids):
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)
        return self.table(ids)


class Unchecked(nn.Module):
    """Its kernel reads past the table and says nothing, unless `fatal` values are read."""

    def __init__(self, fatal):
        super().__init__()
        self.table, self.fatal = nn.Embedding(10, 2), fatal

    def forward(self, ids):
        try:
            return self.table(ids)
        except IndexError:
            if (ids >= 10).sum() >= self.fatal:
                raise RuntimeError("CUDA error: an illegal memory access was encountered") from None
            return None


def starts_cuda(log):
    """A factory that starts autograd's device threads, and writes down who called it."""
    owner, backward = os.getpid(), torch.Tensor.backward

    def threaded(tensor):
        if os.getpid() != owner:
            raise RuntimeError("Unable to handle autograd's threading in combination with fork")
        backward(tensor)

    torch.Tensor.backward = threaded
    with open(log, "a") as stream:
        print(type(multiprocessing.current_process()).__name__, file=stream)
    return nn.Embedding(10, 2).cuda()
