"""Limits of the padding kernels, which gave each row and channel a block of their own."""

from torch import Tensor

from badbatch.guards.table import BAD_LAUNCH, Breach, fits_int32, planes_fit_grid, rule

_NOT_32_BIT = "input tensor must fit into 32-bit index math"
_REFLECTION_1D = ("ReflectionPad.cu", "TemporalReflectionPadding.cu")
_REFLECTORS_1D = ("nn.ReflectionPad1d", 'F.pad with mode="reflect"', "torch.stft with center")


@rule("reflection_pad1d", cuda=BAD_LAUNCH, files=_REFLECTION_1D, via=_REFLECTORS_1D, until=(2, 10))
def reflection_pad1d(self: Tensor) -> Breach | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 1)


@rule(
    "reflection_pad1d_backward",
    cuda=BAD_LAUNCH,
    files=_REFLECTION_1D,
    via=_REFLECTORS_1D,
    until=(2, 13),
)
def reflection_pad1d_backward(self: Tensor) -> Breach | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 1)


@rule(
    "reflection_pad2d",
    "reflection_pad2d_backward",
    cuda=BAD_LAUNCH,
    files=("ReflectionPad.cu", "SpatialReflectionPadding.cu"),
    via=("nn.ReflectionPad2d", 'F.pad with mode="reflect"'),
    until=(1, 9),
)
def reflection_pad2d(self: Tensor) -> Breach | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, 2)


@rule(
    "replication_pad1d",
    "replication_pad2d",
    "replication_pad3d",
    cuda=BAD_LAUNCH,
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad1d, 2d and 3d", 'F.pad with mode="replicate"'),
    until=(1, 8),
)
def replication_pad(self: Tensor, padding: list[int]) -> Breach | None:
    """The batch size and the channel count are each at most 65535."""
    return planes_fit_grid(self, len(padding) // 2)


@rule(
    "reflection_pad1d",
    "reflection_pad2d",
    "reflection_pad3d",
    "replication_pad2d",
    "replication_pad3d",
    cuda=(_NOT_32_BIT,),
    files=("ReflectionPad.cu", "ReplicationPadding.cu"),
    via=('F.pad with mode="reflect" or "replicate"',),
)
def pad_size(self: Tensor) -> Breach | None:
    """The input's number of elements and its largest offset fit in 32 bits."""
    if not self.numel():
        return None
    offset = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
    too_many = fits_int32("the number of elements", self.numel())
    return too_many or fits_int32("the largest offset", offset)


@rule(
    "replication_pad1d",
    cuda=(_NOT_32_BIT,),
    files=("ReplicationPadding.cu",),
    via=("nn.ReplicationPad1d",),
    until=(2, 6),
)
def replication_pad1d_size(self: Tensor) -> Breach | None:
    """The input's number of elements and its largest offset fit in 32 bits."""
    return pad_size(self)
