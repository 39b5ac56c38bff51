"""Limits of the fused attention kernels. The plain one, made of matrix products, has none."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from badbatch.contract.failure import Kind
from badbatch.cuda.error_texts import ILLEGAL_ACCESS, MISALIGNED
from badbatch.guards.table import BAD_LAUNCH, BadArgument, fits_grid, fits_int32, size_rule
from badbatch.hooks import internals, operators

FLASH_MAX_WIDTH = 256
LOAD_BYTES = 16  # what a thread of memory-efficient attention reads at once
_HALVES = (torch.float16, torch.bfloat16)
_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_CALLERS = ("F.scaled_dot_product_attention", "nn.MultiheadAttention", "nn.Transformer")
_ATTENTION = "scaled_dot_product_attention"


@size_rule(_ATTENTION, cuda=BAD_LAUNCH, files=("flash_fwd_launch_template.h",), via=_CALLERS)
def attention_grid(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> BadArgument | None:
    """A fused kernel takes at most 65535 heads, and flash attention at most 65535 rows."""
    if query.ndim != 4:  # no fused kernel takes it
        return None
    heads, rows = fits_grid("the head count", query.shape[1]), _too_many_rows(query)
    if not (heads or rows):
        return None
    backend = _backend(query, key, value, attn_mask, dropout_p)
    if backend == SDPBackend.FLASH_ATTENTION:
        return rows or heads
    return heads if backend in _FUSED else None


@size_rule(_ATTENTION, cuda=BAD_LAUNCH, files=("kernel_forward.h",), via=_CALLERS, until=(2, 8))
def efficient_attention_rows(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> BadArgument | None:
    """Memory-efficient attention takes at most 65535 rows."""
    return None if dropout_p else _efficient_rows(query, key, value, attn_mask, dropout_p)


@size_rule(
    _ATTENTION,
    cuda=(
        "Efficient attention cannot produce valid seed and offset outputs",
        "Efficient attention backward cannot handle dropout",
        *BAD_LAUNCH,
    ),
    via=_CALLERS,
)
def efficient_attention_dropout(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> BadArgument | None:
    """With dropout, memory-efficient attention takes at most 65535 rows."""
    return _efficient_rows(query, key, value, attn_mask, dropout_p) if dropout_p else None


@size_rule(
    _ATTENTION, cuda=(MISALIGNED, "_ptr is not correctly aligned"), via=_CALLERS, until=(2, 13)
)
def efficient_attention_address(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> BadArgument | None:
    """For memory-efficient attention on compute capability 8.0 or more, queries, keys and values
    each start a multiple of 16 bytes into their storage.
    """
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        offset = int(tensor.storage_offset()) * tensor.element_size()
        # A cast by autocast makes a new tensor.
        if offset % LOAD_BYTES and tensor.dtype is _computed_in(tensor) and tensor.stride(-1) == 1:
            if query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0):
                return None
            if _backend(query, key, value, attn_mask, dropout_p) != SDPBackend.EFFICIENT_ATTENTION:
                return None
            below, what = offset - offset % LOAD_BYTES, f"the byte offset of {name} in its storage"
            return BadArgument(
                Kind.ALIGNMENT_LIMIT,
                (below, below),
                name=what,
                value=offset,
                multiple_of=LOAD_BYTES,
            )
    return None


# FlashAttention fixed this overflow in February 2026. Which torch first has the fix is not known.
@size_rule(
    "_scaled_dot_product_flash_attention_backward",
    cuda=(ILLEGAL_ACCESS,),
    via=_CALLERS,
    doubtful=True,
)
def flash_backward(query: Tensor) -> BadArgument | None:
    """Rows x heads x queries (rounded up to 128) x head width (at least 32) is at most 2^31."""
    rows, heads, queries, width = query.shape
    size = rows * heads * -(-queries // 128) * 128 * max(width, 32)
    return fits_int32("the size of the query gradient's buffer", size, 2**31)


@size_rule(
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    cuda=(ILLEGAL_ACCESS,),
    via=_CALLERS,
    doubtful=True,
)
def flash_backward_on_cpu(query: Tensor, attn_mask: Tensor | None) -> BadArgument | None:
    """The limit of flash attention's backward holds, where CUDA would choose that kernel."""
    return flash_backward(query) if _suits_flash(query, query.dtype, attn_mask) else None


def _too_many_rows(query: Tensor) -> BadArgument | None:
    return fits_grid("the batch size", query.shape[0])


def _efficient_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
) -> BadArgument | None:
    found = _too_many_rows(query)
    if found and _backend(query, key, value, mask, dropout) == SDPBackend.EFFICIENT_ATTENTION:
        return found
    return None


def _backend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float
) -> SDPBackend:
    """The kernel that CUDA chooses; on another device, the one that it likely would."""
    dtype = _computed_in(query)
    if query.is_cuda:
        with operators.hidden():
            cast = (each.to(dtype) for each in (query, key, value))
            return internals.attention_backend(*cast, mask, dropout)
    if query.ndim != 4 or dtype is torch.float64 or not query.numel():
        return SDPBackend.MATH
    if _suits_flash(query, dtype, mask) and torch.backends.cuda.flash_sdp_enabled():
        return SDPBackend.FLASH_ATTENTION
    aligned = query.shape[-1] * dtype.itemsize % 16 == 0
    if aligned and torch.backends.cuda.mem_efficient_sdp_enabled():
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH


def _computed_in(tensor: Tensor) -> torch.dtype:
    """Returns the type that the kernel gets. The guard runs before autocast has cast it."""
    device = tensor.device.type
    is_cast = tensor.dtype is not torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _suits_flash(query: Tensor, dtype: torch.dtype, mask: Tensor | None) -> bool:
    return dtype in _HALVES and mask is None and query.shape[-1] <= FLASH_MAX_WIDTH
