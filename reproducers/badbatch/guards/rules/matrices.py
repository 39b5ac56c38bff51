"""Limits of products, distances and sorts."""

import math

from torch import Tensor

from badbatch.cuda.error_texts import ILLEGAL_ACCESS
from badbatch.guards.table import (
    BAD_LAUNCH,
    GRID_SIDE,
    INT_MAX,
    BadArgument,
    fits_grid,
    fits_int32,
    size_rule,
)

OLD_MAX_DISTANCES = GRID_SIDE * 16
MAX_PDIST_COLUMNS = GRID_SIDE * 512
_BLAS = ("must be non-negative and less than 2147483647",)
_DISTANCES = ("DistanceKernel.cu",)


# Products are called too often to watch for a size that takes gigabytes to reach.
@size_rule("mm", "bmm", cuda=_BLAS, via=("torch.matmul",), needs_log=True)
def product(self: Tensor, mat2: Tensor) -> BadArgument | None:
    """Each side of each matrix fits in 32 bits."""
    return fits_int32("the longest side", max(*self.shape, *mat2.shape))


@size_rule("addmm", cuda=_BLAS, via=("nn.Linear",), needs_log=True)
def linear(mat1: Tensor, mat2: Tensor) -> BadArgument | None:
    """Each side of each matrix fits in 32 bits."""
    return product(mat1, mat2)


@size_rule("_cdist_forward", cuda=BAD_LAUNCH, files=_DISTANCES, via=("torch.cdist",))
def cdist(x1: Tensor, x2: Tensor) -> BadArgument | None:
    """There are at most 2^31 - 1 distances, unless a matrix product computes them."""
    batches = zip(x1.shape[-3::-1], x2.shape[-3::-1], strict=False)
    unshared = (*x1.shape[: max(0, x1.ndim - x2.ndim)], *x2.shape[: max(0, x2.ndim - x1.ndim)])
    batch = math.prod([*unshared, *(b if a == 1 else a for a, b in batches)])
    return fits_grid("the number of distances", batch * x1.shape[-2] * x2.shape[-2], INT_MAX)


@size_rule("_cdist_backward", cuda=BAD_LAUNCH, files=_DISTANCES, via=("torch.cdist",), until=(1, 8))
def cdist_backward(cdist: Tensor) -> BadArgument | None:
    """There are at most 1048560 distances."""
    return fits_grid("the number of distances", cdist.numel(), OLD_MAX_DISTANCES)


@size_rule("_pdist_forward", cuda=BAD_LAUNCH, files=_DISTANCES, via=("F.pdist",))
def pdist(self: Tensor) -> BadArgument | None:
    """There are at most 65536 rows, which make fewer than 2^31 distances."""
    return fits_grid("the number of rows", self.shape[0], 65536)


@size_rule(
    "_pdist_forward", cuda=(ILLEGAL_ACCESS,), files=_DISTANCES, via=("F.pdist",), until=(1, 5)
)
def pdist_overflow(self: Tensor) -> BadArgument | None:
    """There are at most 46341 rows, so that n(n - 1) fits in 32 bits."""
    return fits_int32("the number of rows", self.shape[0], 46341)


@size_rule("_pdist_backward", cuda=BAD_LAUNCH, files=_DISTANCES, via=("F.pdist",))
def pdist_backward_columns(self: Tensor) -> BadArgument | None:
    """There are at most 33553920 columns."""
    return fits_grid("the number of columns", self.shape[1], MAX_PDIST_COLUMNS)


@size_rule("_pdist_backward", cuda=BAD_LAUNCH, files=_DISTANCES, via=("F.pdist",), until=(1, 5))
def pdist_backward_distances(pdist: Tensor) -> BadArgument | None:
    """There are at most 1048560 distances."""
    return fits_grid("the number of distances", pdist.numel(), OLD_MAX_DISTANCES)


@size_rule("sort", cuda=("more than INT_MAX elements",), via=("torch.sort", "torch.argsort"))
def sort(self: Tensor, dim: int) -> BadArgument | None:
    """The size of the sorted dimension fits in 32 bits."""
    return fits_int32("the sorted size", self.shape[dim] if self.ndim else 1)


@size_rule(
    "_unique",
    "_unique2",
    cuda=("is too big to for CUB", "more than INT_MAX elements"),
    via=("torch.unique",),
)
def unique(self: Tensor) -> BadArgument | None:
    """The number of elements fits in 32 bits."""
    return fits_int32("the number of elements", self.numel())
