"""Limits of batch norm, layer norm and softmax."""

import math

from torch import Tensor

from badbatch.guards.table import (
    BAD_LAUNCH,
    BAD_THC_LAUNCH,
    INT_MAX,
    BadArgument,
    fits_grid,
    fits_int32,
    size_rule,
)

_UNSUPPORTED = ("CUDNN_STATUS_NOT_SUPPORTED",)
_BATCH_NORMS = ("nn.BatchNorm1d, 2d and 3d",)
_SOFTMAXES = ("F.softmax", "F.log_softmax", "nn.CrossEntropyLoss")


@size_rule("batch_norm", cuda=_UNSUPPORTED, via=_BATCH_NORMS, until=(1, 4))
def batch_norm_rows(
    input: Tensor, weight: Tensor | None, training: bool, cudnn_enabled: bool
) -> BadArgument | None:
    """On cuDNN, in evaluation, the batch size is at most 65535."""
    if training or weight is None or not cudnn_enabled:
        return None
    return fits_grid("the batch size", input.shape[0])


@size_rule("batch_norm", cuda=_UNSUPPORTED, via=_BATCH_NORMS, until=(1, 8))
def batch_norm_size(
    input: Tensor, weight: Tensor | None, cudnn_enabled: bool
) -> BadArgument | None:
    """On cuDNN, the input's number of elements fits in 32 bits."""
    if weight is None or not cudnn_enabled:
        return None
    return fits_int32("the number of elements", input.numel())


@size_rule("native_layer_norm", cuda=("INT_MAX",), via=("nn.LayerNorm",), needs_log=True)
def layer_norm(input: Tensor, normalized_shape: list[int]) -> BadArgument | None:
    """The number of rows fits in 32 bits."""
    return fits_int32("the number of rows", math.prod(input.shape[: -len(normalized_shape)]))


@size_rule(
    "_softmax",
    "_log_softmax",
    cuda=(BAD_THC_LAUNCH,),
    files=("SoftMax.cu", "LogSoftMax.cu"),
    via=_SOFTMAXES,
    until=(0, 2),
)
def softmax_inner(self: Tensor, dim: int) -> BadArgument | None:
    """The dimensions after `dim` hold at most 65535 elements."""
    return fits_grid("the inner size", math.prod(self.shape[dim:][1:]))


@size_rule(
    "_softmax", "_log_softmax", cuda=BAD_LAUNCH, files=("SoftMax.cu",), via=_SOFTMAXES, until=(1, 9)
)
def softmax_rows(self: Tensor, dim: int) -> BadArgument | None:
    """There are at most 2^31 - 1 rows."""
    return fits_grid("the number of rows", math.prod(self.shape[:dim]), INT_MAX)
