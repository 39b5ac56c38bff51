"""Operators on flat data that offsets or lengths divide: packed attention and segments."""

import math
from dataclasses import replace

from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import BadArgument, ascending, doubting, rule, saying, size_in, values_in

_PACKED = "packed (varlen) attention"
_NEGATIVE, _NEGATIVE_IN_MEAN = "lengths_data[lengths_idx] >= 0", "lengths_data[index] >= 0"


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
    "segment_reduce",
    cuda=(_NEGATIVE, _NEGATIVE_IN_MEAN),
    files=("SegmentReduce.cu",),
    via=("torch.segment_reduce with offsets, or with lengths and unsafe=True",),
)
def segment_order(
    data: Tensor,
    reduce: str,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
) -> BadArgument | None:
    """No segment has a negative length. The rule is in doubt for data of one dimension, where only
    a mean is checked.
    """
    found = None
    if offsets is not None and (offsets.diff() < 0).any():
        found = ascending(offsets, data.shape[axis])
    elif lengths is not None and unsafe:
        found = values_in(lengths, 0, math.inf, Kind.COUNT_OUT_OF_RANGE)
    if data.ndim > 1:
        return found
    return doubting(saying(_NEGATIVE_IN_MEAN, found), reduce != "mean")


@rule("segment_reduce", via=("torch.segment_reduce with offsets",))
def segment_offsets(data: Tensor, offsets: Tensor | None, axis: int) -> BadArgument | None:
    """Each offset lies within the data. Nothing checks that, even if not `unsafe`."""
    if offsets is None or not values_in(offsets, 0, data.shape[axis], Kind.OFFSET_OUT_OF_RANGE):
        return None
    return ascending(offsets, data.shape[axis])


@rule("segment_reduce", via=("torch.segment_reduce with lengths and unsafe=True",))
def segment_lengths(
    data: Tensor, lengths: Tensor | None, axis: int, unsafe: bool
) -> BadArgument | None:
    """Each running sum of the lengths lies within the data."""
    if lengths is None or not unsafe or not lengths.numel():
        return None
    size, ends = data.shape[axis], lengths.cumsum(-1)
    total = int(ends.min() if ends.min() < 0 else ends.max())
    found = size_in("the sum of lengths", total, 0, size, Kind.SUM_OUT_OF_RANGE)
    repaired = ends.clamp(0, size).diff(prepend=0 * ends[..., :1]).to(lengths.dtype)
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
