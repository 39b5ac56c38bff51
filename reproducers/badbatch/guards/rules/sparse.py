"""Sparse tensors. By default nothing checks their indices, and a later operator takes the blame."""

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.rules.indexing import index_select
from badbatch.guards.table import BadArgument, ascending, indices_in, rule, values_in
from badbatch.hooks import internals

_COMPRESSED = "sparse_compressed_tensor.comp_plain_value_size"


@rule("sparse_coo_tensor.indices_size", via=("torch.sparse_coo_tensor",))
def coordinates(indices: Tensor, size: list[int]) -> BadArgument | None:
    """Each row of indices is within the size of its dimension."""
    if indices.ndim != 2:
        return None
    rows = torch.arange(len(indices), device=indices.device)[:, None].expand_as(indices)
    checks = (
        values_in(indices, 0, length - 1, Kind.INDEX_OUT_OF_RANGE, among=rows == dim)
        for dim, length in enumerate(size[: len(indices)])
    )
    return next(filter(None, checks), None)


@rule(
    "index_select",
    cuda=('idx >= -size && idx < size && "index_select(): index out of bounds"',),
    files=("Indexing.cu",),
    via=("torch.index_select on a sparse tensor",),
    takes_sparse=True,
)
def sparse_select(self: Tensor, dim: int, index: Tensor) -> BadArgument | None:
    """Along a sparse dimension of size n, each index lies from -n to n - 1."""
    if not (self.is_sparse and internals.has_entries(self)):
        return None
    if dim % self.ndim >= self.sparse_dim():  # the dense kernel selects among the values
        return index_select(self, dim, index)
    return indices_in(index, self.shape[dim], negative=True)


@rule(
    _COMPRESSED,
    cuda=("cond && message",),
    files=("ValidateCompressedIndicesCommon.h",),
    via=("torch.sparse_csr_tensor and sparse_csc_tensor with check_invariants",),
)
def compressed_invariants(
    compressed_indices: Tensor, plain_indices: Tensor, size: list[int], layout: torch.layout
) -> BadArgument | None:
    """All indices are in range, and those of one row or column are sorted and distinct."""
    is_checked = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    if not is_checked or layout not in (torch.sparse_csr, torch.sparse_csc):
        return None
    if found := compressed(compressed_indices, plain_indices, size, layout):
        return found
    count, previous = plain_indices.shape[-1], plain_indices.roll(1, -1)
    starts = plain_indices.new_zeros((*plain_indices.shape[:-1], count + 1), dtype=torch.bool)
    starts.scatter_(-1, compressed_indices.long(), True)[..., 0] = True
    if not (bad := (plain_indices <= previous) & ~starts[..., :count]).any():
        return None
    valid = (int(previous[bad][0]) + 1, _plain_size(plain_indices, size, layout) - 1)
    return BadArgument(Kind.INDEX_OUT_OF_RANGE, valid, plain_indices, bad)


@rule(_COMPRESSED, via=("torch.sparse_csr_tensor", "torch.sparse_csc_tensor"))
def compressed(
    compressed_indices: Tensor, plain_indices: Tensor, size: list[int], layout: torch.layout
) -> BadArgument | None:
    """The compressed indices ascend within the entries, and the others are within the size."""
    if layout not in (torch.sparse_csr, torch.sparse_csc):
        return None
    return ascending(compressed_indices, plain_indices.shape[-1]) or indices_in(
        plain_indices, _plain_size(plain_indices, size, layout)
    )


def _plain_size(plain_indices: Tensor, size: list[int], layout: torch.layout) -> int:
    return size[plain_indices.ndim - (layout is torch.sparse_csc)]
