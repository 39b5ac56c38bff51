"""Operators on flat data that offsets or lengths divide: packed attention, experts and segments."""

import math
from dataclasses import replace

from torch import Tensor

from badbatch.failure import Kind
from badbatch.guards.table import BadArgument, ascending, rule, saying, size_in, values_in

_PACKED = "packed (varlen) attention"
_DESCENDS = "expected gemm dimension to be greater or equal 0"
_TOO_FAR = "expected offset to be less than tensor size"


@rule(
    "flash_attn::_flash_attn_varlen_forward",
    via=("flash_attn_varlen_func", "padding-free training in transformers"),
)
def flash_attn_lengths(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> BadArgument | None:
    """Cumulative lengths ascend, end at the token count, and agree with the stated maximum."""
    return _both(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


@rule("torch_attn::_varlen_attn", via=("torch.nn.attention.varlen.varlen_attn",))
def varlen_lengths(
    query: Tensor, key: Tensor, cu_seq_q: Tensor, cu_seq_k: Tensor | None, max_q: int, max_k: int
) -> BadArgument | None:
    """Cumulative lengths ascend, end at the token count, and agree with the stated maximum."""
    return _both(query, key, cu_seq_q, cu_seq_k, max_q, max_k)


@rule("_flash_attention_forward.default", via=(_PACKED,))
def native_lengths(
    query: Tensor,
    key: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
) -> BadArgument | None:
    """Cumulative lengths ascend, end at the token count, and agree with the stated maximum."""
    return _both(query, key, cum_seq_q, cum_seq_k, max_q, max_k)


@rule(
    "_grouped_mm",
    "_scaled_grouped_mm",
    cuda=(_TOO_FAR, _DESCENDS),
    files=("GroupMMCommon.cuh",),
    via=("F.grouped_mm", "a mixture of experts"),
)
def group_offsets(self: Tensor, mat2: Tensor, offs: Tensor | None) -> BadArgument | None:
    """The offsets ascend, and none is past the size that they divide."""
    if offs is None or offs.ndim != 1:
        return None
    size = {(2, 3): self.shape[0], (3, 2): mat2.shape[-1]}.get((self.ndim, mat2.ndim))
    size = self.shape[-1] if size is None else size
    return saying(_TOO_FAR if (offs > size).any() else _DESCENDS, ascending(offs, size))


@rule("segment_reduce", via=("torch.segment_reduce with offsets",))
def segment_offsets(data: Tensor, offsets: Tensor | None, axis: int) -> BadArgument | None:
    """The offsets ascend, and none is past the data. Nothing checks them, even if not `unsafe`."""
    return None if offsets is None else ascending(offsets, data.shape[axis])


@rule("segment_reduce", via=("torch.segment_reduce with lengths and unsafe=True",))
def segment_lengths(
    data: Tensor, lengths: Tensor | None, axis: int, unsafe: bool
) -> BadArgument | None:
    """No length is negative, and they add up to no more than the data."""
    if lengths is None or not unsafe or not lengths.numel():
        return None
    if found := values_in(lengths, 0, math.inf, Kind.COUNT_OUT_OF_RANGE):
        return found
    size, total = data.shape[axis], int(lengths.sum(-1).max())
    found = size_in("the sum of lengths", total, 0, size, Kind.SUM_OUT_OF_RANGE)
    ends = lengths.cumsum(-1).clamp(max=size)
    repaired = ends.diff(prepend=0 * ends[..., :1]).to(lengths.dtype)
    return found and replace(found, tensor=lengths, repaired=repaired)


def _both(
    query: Tensor, key: Tensor, of_q: Tensor | None, of_k: Tensor | None, max_q: int, max_k: int
) -> BadArgument | None:
    # Keys of four dimensions are pages of a cache, which the lengths do not index.
    return _packed(query, of_q, max_q, "query") or _packed(key, of_k, max_k, "key")


def _packed(tokens: Tensor, ends: Tensor | None, stated: int, role: str) -> BadArgument | None:
    if ends is None or tokens.ndim != 3 or ends.ndim != 1 or len(ends) < 2:
        return None
    if found := ascending(ends, len(tokens)):
        return found
    longest = int(ends.diff().max())
    if found := size_in(f"the longest {role}", longest, 0, stated, Kind.COUNT_OUT_OF_RANGE):
        return replace(found, tensor=ends, name=f"{found.name}, against its stated maximum,")
    # The kernel stays in bounds then, but leaves the last rows of its output unwritten.
    count = len(tokens)
    short = size_in(f"the last {role} offset", int(ends[-1]), count, count, Kind.SUM_OUT_OF_RANGE)
    return short and replace(short, tensor=ends, doubtful=True)
