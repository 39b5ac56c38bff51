"""Limits of the padding kernels, which gave each row and channel a block of their own."""

from torch import Tensor

from badbatch.guards.table import (
    BAD_LAUNCH,
    INT_MAX,
    BadArgument,
    fits_int32,
    planes_fit_grid,
    saying,
    size_rule,
)

_NOT_32_BIT = "input tensor must fit into 32-bit index math"
_GRADIENT_NOT_32_BIT = "output gradient tensor must fit into 32-bit index math"
_REFLECTION_1D = ("ReflectionPad.cu", "TemporalReflectionPadding.cu")
_REFLECTORS_1D = ("nn.ReflectionPad1d", 'F.pad with mode="reflect"', "torch.stft with center")


@size_rule(
    "reflection_pad1d", cuda=BAD_LAUNCH, files=_REFLECTION_1D, via=_REFLECTORS_1D, until=(2, 10)
)
def reflection_pad1d(self: Tensor) -> BadArgument | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 1)


@size_rule(
    "reflection_pad1d_backward",
    cuda=BAD_LAUNCH,
    files=_REFLECTION_1D,
    via=_REFLECTORS_1D,
    until=(2, 13),
)
def reflection_pad1d_backward(self: Tensor) -> BadArgument | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 1)


@size_rule(
    "reflection_pad2d",
    "reflection_pad2d_backward",
    cuda=BAD_LAUNCH,
    files=("ReflectionPad.cu", "SpatialReflectionPadding.cu"),
    via=("nn.ReflectionPad2d", 'F.pad with mode="reflect"'),
    until=(1, 9),
)
def reflection_pad2d(self: Tensor) -> BadArgument | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 2)


@size_rule(
    "replication_pad1d",
    "replication_pad2d",
    "replication_pad3d",
    cuda=BAD_LAUNCH,
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad1d, 2d and 3d", 'F.pad with mode="replicate"'),
    until=(1, 8),
)
def replication_pad(self: Tensor, padding: list[int]) -> BadArgument | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, len(padding) // 2)


@size_rule(
    "reflection_pad1d",
    "reflection_pad2d",
    "reflection_pad3d",
    "replication_pad2d",
    cuda=(_NOT_32_BIT,),
    files=("ReflectionPad.cu", "ReplicationPadding.cu"),
    via=('F.pad with mode="reflect" or "replicate"',),
)
def pad_size(self: Tensor) -> BadArgument | None:
    """The input's number of elements and its largest offset are each less than 2^31 - 1."""
    return _indexed_in_32_bits(self)


@size_rule(
    "replication_pad1d",
    cuda=(_NOT_32_BIT,),
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad1d",),
    until=(2, 6),
)
def replication_pad1d_size(self: Tensor) -> BadArgument | None:
    """The input's number of elements and its largest offset are each less than 2^31 - 1."""
    return _indexed_in_32_bits(self)


@size_rule(
    "replication_pad3d",
    cuda=(_NOT_32_BIT,),
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad3d",),
    until=(2, 7),
)
def replication_pad3d_size(self: Tensor) -> BadArgument | None:
    """The input's number of elements and its largest offset are each less than 2^31 - 1."""
    return _indexed_in_32_bits(self)


@size_rule(
    "replication_pad3d_backward",
    cuda=(_GRADIENT_NOT_32_BIT, _NOT_32_BIT),
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad3d",),
)
def replication_pad3d_backward(grad_output: Tensor, self: Tensor) -> BadArgument | None:
    """The input and the output's gradient each have fewer than 2^31 - 1 elements and offsets."""
    return saying(_NOT_32_BIT, _indexed_in_32_bits(self)) or _indexed_in_32_bits(grad_output)


def _indexed_in_32_bits(tensor: Tensor) -> BadArgument | None:
    """Mirrors `canUse32BitIndexMath`, which refuses INT_MAX itself."""
    if not tensor.numel():
        return None
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    offset = sum((size - 1) * step for size, step in sides)
    too_many = fits_int32("the number of elements", tensor.numel(), INT_MAX - 1)
    return too_many or fits_int32("the largest offset", offset, INT_MAX - 1)
