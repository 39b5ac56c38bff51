"""Grouped matrix products, whose offsets divide one dimension among the experts."""

import torch
from torch import Tensor

from badbatch.guards.table import BadArgument, ascending, doubting, multiples, rule, saying

TRANSFER_BYTES = 16  # the kernels copy from addresses that are a multiple of this
# How many values share a scale, by the scale's type: in mxfp8 and mxfp4, and in nvfp4.
BLOCKS = {"torch.float8_e8m0fnu": 32, "torch.float8_e4m3fn": 16}

_DESCENDS = "expected gemm dimension to be greater or equal 0"
_TOO_FAR = "expected offset to be less than tensor size"
_UNALIGNED = "tensor dynamic dimension byte size to be non-negative multiple of 16"
_BLOCKS_TOO_FAR = "group end offsets must be non-negative and must be <="
_SPLITS_BLOCK = "group sizes along K dim must be non-negative multiple of"
_FILES = ("GroupMMCommon.cuh",)
_PLAIN_CALLERS = ("F.grouped_mm", "a mixture of experts")
_SCALED = ("_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_SCALED_CALLERS = ("F.scaled_grouped_mm", "a mixture of experts in fp8 or fp4")


@rule("_grouped_mm", cuda=(_TOO_FAR, _DESCENDS), files=_FILES, via=_PLAIN_CALLERS)
def group_offsets(self: Tensor, mat2: Tensor, offs: Tensor | None) -> BadArgument | None:
    """The offsets ascend, and none is past the size that they divide. The rule is in doubt but for
    bfloat16 on compute capability 9 or 10: any other call is sliced on the host, unchecked.
    """
    found = None if offs is None else _in_order(self, mat2, offs)
    return found and doubting(found, not (self.is_cuda and _may_be_fused(self)))


@rule("_grouped_mm", cuda=(_UNALIGNED,), files=_FILES, via=_PLAIN_CALLERS)
def group_sizes(self: Tensor, mat2: Tensor, offs: Tensor | None) -> BadArgument | None:
    """For bfloat16 on compute capability 9 or 10, where offsets divide a contiguous dimension,
    each group but the last takes a multiple of 16 bytes. The rule is in doubt on a CPU.
    """
    if offs is None or not _may_be_fused(self):
        return None
    return doubting(_aligned(self, mat2, offs), not self.is_cuda)


@rule(
    *_SCALED,
    cuda=(_TOO_FAR, _DESCENDS, _BLOCKS_TOO_FAR),
    files=(*_FILES, "grouped_common.cuh"),
    via=_SCALED_CALLERS,
)
def scaled_group_offsets(
    self: Tensor, mat2: Tensor, scale_a: Tensor | list[Tensor], offs: Tensor | None
) -> BadArgument | None:
    """The offsets ascend, and none is past the size that they divide. With a scale for each block
    their order is in doubt, since the kernel skips a group of negative size.
    """
    found = None if offs is None else _in_order(self, mat2, offs)
    if not (found and _block(scale_a)):
        return found
    return doubting(saying(_BLOCKS_TOO_FAR, found), found.cuda_text != _TOO_FAR)


@rule(
    *_SCALED,
    cuda=(_UNALIGNED, _SPLITS_BLOCK),
    files=(*_FILES, "grouped_common.cuh"),
    via=_SCALED_CALLERS,
)
def scaled_group_sizes(
    self: Tensor, mat2: Tensor, scale_a: Tensor | list[Tensor], offs: Tensor | None
) -> BadArgument | None:
    """Groups along the contracted dimension hold whole blocks: 32 values in mxfp8 and mxfp4, and 16
    in nvfp4. With a scale for each row, groups along a contiguous dimension, but the last, take a
    multiple of 16 bytes.
    """
    if offs is None:
        return None
    if not (block := _block(scale_a)):
        return _aligned(self, mat2, offs)
    return saying(_SPLITS_BLOCK, multiples(offs, block)) if self.ndim == mat2.ndim else None


def _in_order(left: Tensor, right: Tensor, offsets: Tensor) -> BadArgument | None:
    if left.ndim != right.ndim:
        size = left.shape[0] if left.ndim == 2 else right.shape[-1]
    else:  # offsets count values, and an element of fp4 holds two
        size = left.shape[-1] * (2 if str(left.dtype).endswith("_x2") else 1)
    found = ascending(offsets, size)
    return found and saying(_TOO_FAR if (offsets > size).any() else _DESCENDS, found)


def _aligned(left: Tensor, right: Tensor, offsets: Tensor) -> BadArgument | None:
    """Follows `prepare_grouped_gemm_data`. The result is bfloat16, and stored by rows."""
    left_by_rows, right_by_rows = left.stride(-1) == 1, right.stride(-1) == 1
    step = TRANSFER_BYTES // left.element_size()
    match left.ndim, right.ndim:
        case 2, 2 if left_by_rows or not right_by_rows:
            return multiples(offsets, step, but_last=True)
        case 2, 3 if not left_by_rows:
            return multiples(offsets, step, but_last=True)
        case 3, 2:
            return multiples(offsets, TRANSFER_BYTES // torch.bfloat16.itemsize, but_last=True)
    return None


def _may_be_fused(left: Tensor) -> bool:
    """Returns whether CUDA runs the kernel that asserts; on a CPU, whether some GPU would."""
    if getattr(torch.backends.cuda.matmul, "prefer_cublaslt_grouped_gemm", False):
        return False
    return left.dtype is torch.bfloat16 and (
        not left.is_cuda or torch.cuda.get_device_capability(left.device)[0] in (9, 10)
    )


def _block(scales: Tensor | list[Tensor]) -> int | None:
    first = scales if isinstance(scales, Tensor) else scales[0]
    return BLOCKS.get(str(first.dtype))
