"""Kernels that read or write at an index."""

from torch import Tensor

from badbatch.guards.table import Breach, indices_in, rule


@rule("embedding", cuda=("srcIndex < srcSelectDimSize",))
def embedding(weight: Tensor, indices: Tensor) -> Breach | None:
    return indices_in(indices, weight.shape[0])
