"""Kernels that read or write at an index."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from badbatch.guards.table import EMPTY_ASSERT, BadArgument, indices_in, rule, saying

SMALL_INDEX = 16  # `index_select` has a kernel of its own for so few
SELECT = "srcIndex < srcSelectDimSize"
GATHER = 'idx_dim >= 0 && idx_dim < index_size && "scatter gather kernel index out of bounds"'
GATHER_ROWS = 'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"'
SCATTER_VALUE = 'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"'
SELECT_FILES = ("Indexing.cu", "IndexKernelUtils.cu", "ScatterGatherKernel.cu", "THCTensorIndex.cu")

_INDEX = '-sizes[i] <= index && index < sizes[i] && "index out of bounds"'
_OLD_INDEX = 'index >= -sizes[i] && index < sizes[i] && "index out of bounds"'
_ADD = "dstIndex < dstAddDimSize"
_THC_SCATTER = "indexValue >= 0 && indexValue < tensor.sizes[dim]"
_MASKS = (torch.bool, torch.uint8)


@rule(
    "index_select",
    cuda=(SELECT, GATHER, GATHER_ROWS),
    files=SELECT_FILES,
    via=("torch.index_select", "the backward of index_fill, index_add and index_copy"),
)
def index_select(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return saying(SELECT if index.numel() <= SMALL_INDEX else GATHER, _along(self, dim, index))


@rule(
    "index",
    cuda=(_INDEX, GATHER_ROWS, _OLD_INDEX),
    files=("IndexKernel.cu", "IndexKernelUtils.cu"),
    via=("x[indices]",),
)
def index(self: Tensor, indices: list[Tensor | None]) -> BadArgument | None:
    """Each index lies from -n to n - 1, where n is the size of its dimension."""
    dim, indexed, found = 0, set(), None
    for each in indices:
        if each is not None and each.dtype not in _MASKS:
            indexed.add(dim)
            found = found or indices_in(each, self.shape[dim], negative=True)
        dim += each.ndim if each is not None and each.dtype in _MASKS else 1
    if found is None or _empty_beside(self, indexed):
        return None
    # The indices broadcast together, so one that picks nothing leaves the others unread.
    picks = (x.any() if x.dtype in _MASKS else x.numel() for x in indices if x is not None)
    return found if all(picks) else None


@rule(
    "index_put",
    "_index_put_impl",
    cuda=(_INDEX, "", _OLD_INDEX),  # it sorts when it accumulates, and that assert has no text
    files=("IndexKernel.cu", "TensorCompare.cu"),
    via=("x[indices] = values", "torch.index_put"),
)
def index_put(self: Tensor, indices: list[Tensor | None]) -> BadArgument | None:
    """Each index lies from -n to n - 1, where n is the size of its dimension."""
    return index(self, indices)


@rule(
    "gather",
    cuda=(GATHER, GATHER_ROWS, SCATTER_VALUE, "indexValue >= 0 && indexValue < src.sizes[dim]"),
    files=("ScatterGatherKernel.cu", "IndexKernelUtils.cu", "THCTensorScatterGather.cu"),
    via=("torch.gather", "torch.take_along_dim", "Categorical.log_prob"),
)
def gather(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return _along(self, dim, index)


@rule(
    "scatter",
    "scatter_add",
    "scatter_reduce",
    cuda=(
        GATHER,
        'ind >= 0 && ind < self_dim_size && "vectorized scatter add kernel index out of bounds"',
        'ind >= 0 && ind < self_dim_size && "tma scatter add index out of bounds"',
        SCATTER_VALUE,
        _THC_SCATTER,
    ),
    files=("ScatterGatherKernel.cu", "IndexKernelUtils.cu", "THCTensorScatterGather.cu"),
    via=("torch.scatter", "torch.scatter_add", "torch.scatter_reduce"),
)
def scatter(self: Tensor, dim: int, index: Tensor, src: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return _written_along(self, dim, index)


@rule(
    "scatter",
    cuda=(SCATTER_VALUE, _THC_SCATTER),
    files=("ScatterGatherKernel.cu", "THCTensorScatterGather.cu"),
    via=("torch.scatter with a number",),
)
def scatter_value(self: Tensor, dim: int, index: Tensor, value: float) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return _along(self, dim, index)


@rule(
    "index_add",
    cuda=(_ADD, ""),
    files=("Indexing.cu", "TensorCompare.cu"),
    via=("torch.index_add",),
)
def index_add(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than n, the size of the dimension. In deterministic mode,
    it lies from -n to n - 1.

    In that mode CUDA calls the sorting `index_put`, whose range and empty assert then apply.
    """
    if torch.are_deterministic_algorithms_enabled():
        return saying(EMPTY_ASSERT, _along(self, dim, index, negative=True))
    return _along(self, dim, index)


@rule("index_reduce", cuda=(_ADD,), files=("Indexing.cu",), via=("torch.index_reduce",))
def index_reduce(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return _along(self, dim, index)


@rule(
    "index_copy",
    cuda=('idx >= 0 && idx < self_dim_size && "index_copy_(): index out of bounds"',),
    files=("IndexKernel.cu",),
    via=("torch.index_copy", "a static key-value cache"),
)
def index_copy(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index is at least 0 and less than the size of the dimension."""
    return _written_along(self, dim, index)


@rule(
    "index_fill",
    cuda=('idx >= -self_dim_size && idx < self_dim_size && "index out of bounds"',),
    files=("IndexKernel.cu",),
    via=("torch.index_fill",),
)
def index_fill(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Each index lies from -n to n - 1, where n is the size of the dimension."""
    return _along(self, dim, index, negative=True)


@rule(
    "take",
    "put",
    cuda=('idx < numel && idx >= -numel && "cuda_take_put_kernel() index out of bounds"',),
    files=("IndexKernel.cu",),
    via=("torch.take", "Tensor.put_"),
)
def take(self: Tensor, index: Tensor) -> BadArgument | None:
    """Each index lies from -n to n - 1, where n is the number of elements."""
    return indices_in(index, self.numel(), negative=True)


@rule(
    "max_unpool2d",
    cuda=("maxind >= 0 && maxind < outputImageSize",),
    files=("MaxUnpooling.cu",),
    via=("nn.MaxUnpool1d", "nn.MaxUnpool2d"),
)
def max_unpool2d(indices: Tensor, output_size: list[int]) -> BadArgument | None:
    """Each index is at least 0 and less than the area of the output."""
    return indices_in(indices, math.prod(output_size))


@rule(
    "max_unpool3d",
    cuda=("index >= 0 && index < outputImageSize",),
    files=("MaxUnpooling.cu",),
    via=("nn.MaxUnpool3d",),
)
def max_unpool3d(indices: Tensor, output_size: list[int]) -> BadArgument | None:
    """Each index is at least 0 and less than the volume of the output."""
    return indices_in(indices, math.prod(output_size))


def _along(tensor: Tensor, dim: int, index: Tensor, negative: bool = False) -> BadArgument | None:
    found = indices_in(index, tensor.shape[dim] if tensor.ndim else 1, negative)
    return None if found is None or _empty_beside(tensor, {dim % (tensor.ndim or 1)}) else found


def _written_along(tensor: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """As `_along`, for an operator that deterministic mode may turn into `index_put`.

    That one takes indices that count from the end, so the breach is in doubt if all of them do.
    """
    found = _along(tensor, dim, index)
    if found is None or not torch.are_deterministic_algorithms_enabled():
        return found
    if found.is_unread:  # no doubt can be settled, so only what is certain counts
        return _along(tensor, dim, index, negative=True)
    return replace(found, doubtful=_along(tensor, dim, index, negative=True) is None)


def _empty_beside(tensor: Tensor, dims: set[int]) -> bool:
    """Returns whether a dimension other than `dims` is empty, so that no kernel is launched."""
    return any(size == 0 for dim, size in enumerate(tensor.shape) if dim not in dims)
