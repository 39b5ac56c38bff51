"""Limits of the pooling kernels."""

import math

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import (
    BAD_LAUNCH,
    GRID_SIDE,
    INT_MAX,
    BadArgument,
    fits_grid,
    fits_int32,
    planes_fit_grid,
    rule,
    saying,
    size_rule,
    values_in,
)

ROWS_PER_BLOCK = 8  # of the output, in the 3-D kernels
_NEGATIVE = "index >= 0"
_PAST_THE_INPUT = {2: "inputH < gradInput.size(2)", 3: "inputT < gradInput.size(2)"}


@size_rule(
    "max_pool2d_with_indices",
    cuda=("integer out of range",),
    files=("DilatedMaxPool2d.cu",),
    via=("nn.MaxPool2d",),
    until=(2, 7),
)
def max_pool2d(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> BadArgument | None:
    """The output's number of elements fits in 32 bits."""
    sides = _pooled(self, 2, kernel_size, stride, padding, dilation, ceil_mode)
    return fits_int32("the number of outputs", math.prod([*self.shape[:-2], *sides]))


@size_rule(
    "avg_pool2d",
    cuda=("value cannot be converted to type int32_t without overflow", "integer out of range"),
    files=("AveragePool2d.cu",),
    via=("nn.AvgPool1d", "nn.AvgPool2d"),
)
def avg_pool2d(
    self: Tensor, kernel_size: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> BadArgument | None:
    """The output's number of elements fits in 32 bits."""
    return max_pool2d(self, kernel_size, stride, padding, [1], ceil_mode)


@size_rule(
    "_adaptive_avg_pool2d",
    cuda=("std::numeric_limits<int32_t>::max()",),
    files=("AdaptiveAveragePooling.cu",),
    via=("nn.AdaptiveAvgPool2d",),
)
def adaptive_avg_pool2d(self: Tensor) -> BadArgument | None:
    """A channels-last input has fewer than 2^31 - 1 elements."""
    found = fits_int32("the number of elements", self.numel(), INT_MAX - 1)
    return found if is_channels_last(self) else None


@size_rule("avg_pool3d", cuda=BAD_LAUNCH, files=("AveragePool3d.cu",), via=("nn.AvgPool3d",))
def avg_pool3d(
    self: Tensor, kernel_size: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> BadArgument | None:
    """The output's height is at most 524280."""
    return _height_fits(_pooled(self, 3, kernel_size, stride, padding, [1], ceil_mode))


@size_rule(
    "max_pool3d_with_indices",
    cuda=BAD_LAUNCH,
    files=("DilatedMaxPool3d.cu",),
    via=("nn.MaxPool3d",),
)
def max_pool3d(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> BadArgument | None:
    """The output's height is at most 524280, unless the input is channels-last."""
    if is_channels_last(self):
        return None
    return _height_fits(_pooled(self, 3, kernel_size, stride, padding, dilation, ceil_mode))


@size_rule(
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    cuda=BAD_LAUNCH,
    files=("FractionalMaxPool2d.cu", "FractionalMaxPool3d.cu"),
    via=("nn.FractionalMaxPool2d", "nn.FractionalMaxPool3d"),
)
def fractional_max_pool(self: Tensor, output_size: list[int]) -> BadArgument | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, len(output_size))


@rule(
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
    cuda=(*_PAST_THE_INPUT.values(), _NEGATIVE),
    files=("FractionalMaxPool2d.cu", "FractionalMaxPool3d.cu"),
    via=("the backward of nn.FractionalMaxPool2d and 3d",),
)
def fractional_max_pool_backward(
    self: Tensor, output_size: list[int], indices: Tensor
) -> BadArgument | None:
    """Each index is at least 0 and less than the area or the volume of the input."""
    dims = len(output_size)
    found = values_in(indices, 0, math.prod(self.shape[-dims:]) - 1, Kind.INDEX_OUT_OF_RANGE)
    return found and saying(_NEGATIVE if indices.min() < 0 else _PAST_THE_INPUT[dims], found)


def is_channels_last(tensor: Tensor) -> bool:
    layout = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    return tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()


def _height_fits(sides: list[int]) -> BadArgument | None:
    return fits_grid("the output's height", sides[-2], GRID_SIDE * ROWS_PER_BLOCK)


def _pooled(
    tensor: Tensor,
    dims: int,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> list[int]:
    """The output's spatial sizes. One number in a setting stands for every dimension."""
    settings = (each * dims for each in (kernel, stride or kernel, padding, dilation))
    sides = []
    for size, width, step, pad, gap in zip(tensor.shape[-dims:], *settings, strict=False):
        room = size + 2 * pad - gap * (width - 1) - 1
        steps = (room + (step - 1 if ceil_mode else 0)) // step
        starts_in_padding = ceil_mode and steps * step >= size + pad
        sides.append(max(0, steps if starts_in_padding else steps + 1))
    return sides
