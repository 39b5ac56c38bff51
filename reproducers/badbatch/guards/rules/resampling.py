"""Limits of the kernels that resize or warp an image."""

import math

import torch
from torch import Tensor

from badbatch.guards.rules.pooling import is_channels_last
from badbatch.guards.table import GRID_SIDE, INT_MAX, Breach, fits_grid, fits_int32, rule

MAX_BLOCK_HEIGHT = 1024
CUDNN_MAX_CHANNELS = 1024
_TOO_MANY = "tensors with less than INT_MAX elements"
_BILINEAR = _ZEROS = 0


@rule(
    "upsample_nearest2d.default",
    cuda=("input tensor has spatial dimension larger than the kernel capacity",),
    files=("UpSampleNearest2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
)
def nearest2d(self: Tensor, output_size: list[int]) -> Breach | None:
    """The output's height is at most 65535 blocks of 1024, unless the input is channels-last.

    A wide output gets flatter blocks, and so fails sooner. This is the bound that always holds.
    """
    if is_channels_last(self) or list(self.shape[-2:]) == output_size:
        return None
    return fits_grid("the output's height", output_size[0], GRID_SIDE * MAX_BLOCK_HEIGHT)


@rule(
    "upsample_nearest2d_backward",
    cuda=(_TOO_MANY,),
    files=("UpSampleNearest2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
)
def nearest2d_backward(grad_output: Tensor) -> Breach | None:
    """A channels-last gradient has fewer than 2^31 - 1 elements."""
    breach = fits_int32("the number of elements", grad_output.numel(), INT_MAX - 1)
    return breach if is_channels_last(grad_output) else None


@rule(
    "upsample_nearest1d.default",
    "upsample_nearest3d.default",
    cuda=(_TOO_MANY,),
    files=("UpSampleNearest1d.cu", "UpSampleNearest3d.cu"),
    via=("nn.Upsample", "F.interpolate"),
    until=(2, 7),
)
def upsampled_size(self: Tensor, output_size: list[int]) -> Breach | None:
    """The output's number of elements fits in 32 bits."""
    return fits_int32("the number of outputs", math.prod([*self.shape[:2], *output_size]))


@rule(
    "upsample_bilinear2d.default",
    cuda=(_TOO_MANY,),
    files=("UpSampleBilinear2d.cu",),
    via=("nn.Upsample", "F.interpolate"),
    until=(2, 7),
)
def bilinear2d(self: Tensor, output_size: list[int]) -> Breach | None:
    """For a channels-last input, the output's number of elements fits in 32 bits."""
    return upsampled_size(self, output_size) if is_channels_last(self) else None


@rule("grid_sampler", cuda=("CUDNN_STATUS_NOT_SUPPORTED",), via=("F.grid_sample",))
def grid_sample(
    input: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Breach | None:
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
