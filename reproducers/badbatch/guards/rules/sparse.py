"""Sparse tensors, whose indices nothing checks by default. A later operator takes the blame."""

import torch
from torch import Tensor

from badbatch.failure import Kind
from badbatch.guards.table import BadArgument, ascending, indices_in, rule, values_in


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
    "sparse_compressed_tensor.comp_plain_value_size",
    via=("torch.sparse_csr_tensor", "torch.sparse_csc_tensor"),
)
def compressed(
    compressed_indices: Tensor, plain_indices: Tensor, size: list[int], layout: torch.layout
) -> BadArgument | None:
    """The compressed indices ascend within the entries, and the others are within the size."""
    if layout not in (torch.sparse_csr, torch.sparse_csc):
        return None
    length = size[plain_indices.ndim - (layout is torch.sparse_csc)]
    return ascending(compressed_indices, plain_indices.shape[-1]) or indices_in(
        plain_indices, length
    )
