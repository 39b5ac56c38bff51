"""Operators whose values say how much to write, and the assert that a caller makes."""

import math

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import EMPTY_ASSERT, BadArgument, rule, saying, values_in

_REPEATS = ("repeat_interleave.Tensor", "repeat_interleave.Tensor_out")
_REPEAT = "repeat >= 0 && start >= 0 && end <= result_size"
_REPEAT_ON_HOST = "repeats can not be negative"


@rule(
    "masked_scatter",
    cuda=("totalElements <= srcSize",),
    files=("IndexKernel.cu",),
    via=("torch.masked_scatter", "merging image features into a text sequence"),
)
def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> BadArgument | None:
    """The mask, once broadcast, has no more true entries than the source has elements."""
    try:
        wide, _ = torch.broadcast_tensors(mask, self)
    except RuntimeError:
        return None
    wanted, most = int(wide.count_nonzero()), source.numel()
    if wanted <= most or mask.dtype is not torch.bool:
        return None
    repaired = wide & (wide.flatten().cumsum(0) <= most).view(wide.shape)
    name = "the number of true entries in mask"
    return BadArgument(Kind.COUNT_OUT_OF_RANGE, (0, most), mask, None, repaired, name, wanted)


@rule(
    *_REPEATS,
    cuda=(_REPEAT, _REPEAT_ON_HOST, "repeat >= 0"),
    files=("Repeat.cu",),
    via=("torch.repeat_interleave",),
)
def repeat_counts(repeats: Tensor, output_size: int | None) -> BadArgument | None:
    """Each count is at least 0."""
    found = values_in(repeats, 0, math.inf, Kind.COUNT_OUT_OF_RANGE)
    return saying(_REPEAT_ON_HOST if output_size is None else _REPEAT, found)


@rule(
    *_REPEATS,
    cuda=("result_size == cumsum_ptr[size - 1]",),
    files=("Repeat.cu",),
    via=("torch.repeat_interleave with output_size",),
)
def repeat_total(repeats: Tensor, output_size: int | None) -> BadArgument | None:
    """The counts add up to `output_size`."""
    if output_size is None or repeats.ndim != 1 or not len(repeats):
        return None
    if (total := int(repeats.sum())) == output_size:
        return None
    ends = repeats.cumsum(0).clamp(max=output_size)
    ends[-1] = output_size
    repaired = ends.diff(prepend=ends.new_zeros(1)).to(repeats.dtype)
    valid = (output_size, output_size)
    return BadArgument(
        Kind.SUM_OUT_OF_RANGE, valid, repeats, None, repaired, "the sum of repeats", total
    )


@rule(
    "bincount",
    cuda=("bincount only supports 1-d non-negative integral inputs.",),
    via=("torch.bincount", "a confusion matrix"),
)
def bincount(self: Tensor) -> BadArgument | None:
    """Each value is at least 0."""
    return (
        None if self.is_floating_point() else values_in(self, 0, math.inf, Kind.INDEX_OUT_OF_RANGE)
    )


@rule(
    "_assert_async.default",
    cuda=("", "input[0] != 0"),
    files=("TensorCompare.cu",),
    via=("torch._assert_async",),
)
def assertion(self: Tensor) -> BadArgument | None:
    """The asserted value is not 0."""
    if self.numel() != 1 or self.item():
        return None
    found = BadArgument(Kind.ASSERTION_FAILED, (1, 1), self, self == 0, torch.ones_like(self))
    return saying(EMPTY_ASSERT, found)


@rule("_assert_async.msg", files=("TensorCompare.cu",), via=("torch._assert_async with a message",))
def assertion_with_message(self: Tensor, assert_msg: str) -> BadArgument | None:
    """The asserted value is not 0. CUDA prints the caller's message."""
    return saying(assert_msg, assertion(self)) if assert_msg else assertion(self)
