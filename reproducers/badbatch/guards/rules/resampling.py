"""Limits of the kernels that resize or warp an image."""

import math

import torch
from torch import Tensor

from badbatch.guards.rules.pooling import is_channels_last
from badbatch.guards.table import GRID_SIDE, INT_MAX, BadArgument, fits_grid, fits_int32, size_rule

THREADS_PER_BLOCK = 512  # in the nearest-2d kernel
MIN_CHANNELS_LAST = 4  # with fewer channels, nearest-2d makes a channels-last input contiguous
CUDNN_MAX_CHANNELS = 1024
_TOO_MANY = "tensors with less than INT_MAX elements"
_BILINEAR = _ZEROS = 0


@size_rule(
    "upsample_nearest2d.default",
    "_upsample_nearest_exact2d.default",
    cuda=("input tensor has spatial dimension larger than the kernel capacity",),
    files=("UpSampleNearest2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
)
def nearest2d(self: Tensor, output_size: list[int]) -> BadArgument | None:
    """The output's height is at most 65535 blocks, unless the input is channels-last with at least
    4 channels. A block is 1 row high from a width of 512, and doubles as the width halves.
    """
    if _stays_channels_last(self) or list(self.shape[-2:]) == output_size or not self.numel():
        return None
    height, width = output_size
    block_width = min(1 << (width.bit_length() - 1), THREADS_PER_BLOCK)  # a power of two
    return fits_grid("the output's height", height, GRID_SIDE * (THREADS_PER_BLOCK // block_width))


@size_rule(
    "upsample_nearest2d_backward",
    cuda=(_TOO_MANY,),
    files=("UpSampleNearest2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
)
def nearest2d_backward(grad_output: Tensor) -> BadArgument | None:
    """A channels-last gradient with at least 4 channels has fewer than 2^31 - 1 elements."""
    found = fits_int32("the number of elements", grad_output.numel(), INT_MAX - 1)
    return found if _stays_channels_last(grad_output) else None


@size_rule(
    "upsample_nearest1d.default",
    "_upsample_nearest_exact1d.default",
    cuda=("output.numel() <= std::numeric_limits<int32_t>::max()",),
    files=("UpSampleNearest1d.cu",),
    via=("nn.Upsample", "F.interpolate"),
)
def nearest1d(self: Tensor, output_size: list[int]) -> BadArgument | None:
    """The output's number of elements fits in 32 bits."""
    return _outputs_fit_int32(self, output_size)


@size_rule(
    "upsample_nearest3d.default",
    cuda=(_TOO_MANY,),
    files=("UpSampleNearest3d.cu",),
    via=("nn.Upsample", "F.interpolate"),
    until=(2, 7),
)
def nearest3d(self: Tensor, output_size: list[int]) -> BadArgument | None:
    """The output's number of elements fits in 32 bits."""
    return _outputs_fit_int32(self, output_size)


@size_rule(
    "upsample_bilinear2d.default",
    cuda=(_TOO_MANY,),
    files=("UpSampleBilinear2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
    until=(2, 12),
)
def bilinear2d(self: Tensor, output_size: list[int]) -> BadArgument | None:
    """For a channels-last input, the output's number of elements fits in 32 bits."""
    return _outputs_fit_int32(self, output_size) if is_channels_last(self) else None


@size_rule("grid_sampler", cuda=("CUDNN_STATUS_NOT_SUPPORTED",), via=("F.grid_sample",))
def grid_sample(
    input: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> BadArgument | None:
    """The batch size is at most 65535 on cuDNN: 4-D, bilinear, zero padding, aligned corners."""
    cudnn = torch.backends.cudnn
    on_cudnn = (
        (input.ndim, interpolation_mode, padding_mode) == (4, _BILINEAR, _ZEROS)
        and align_corners
        and input.shape[1] <= CUDNN_MAX_CHANNELS
        and input.dtype is not torch.bfloat16
        and (cudnn.is_acceptable(input) if input.is_cuda else cudnn.enabled)
    )
    return fits_grid("the batch size", input.shape[0]) if on_cudnn else None


def _outputs_fit_int32(tensor: Tensor, output_size: list[int]) -> BadArgument | None:
    return fits_int32("the number of outputs", math.prod([*tensor.shape[:2], *output_size]))


def _stays_channels_last(tensor: Tensor) -> bool:
    return is_channels_last(tensor) and tensor.shape[1] >= MIN_CHANNELS_LAST
