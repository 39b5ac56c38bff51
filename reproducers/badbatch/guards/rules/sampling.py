"""Random draws, whose parameters must describe a distribution."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import BadArgument, rule, saying, values_in
from badbatch.guards.violation import POSITIVE

_BAD_WEIGHT = "probability tensor contains either `inf`, `nan` or element < 0"
_NEGATIVE_WEIGHT = "!(val < zero)"
_ZERO_SUM = "invalid multinomial distribution (sum of probabilities <= 0)"
_ZERO_TOTAL = "cumdist[size - 1] > static_cast<scalar_t>(0)"
_MULTINOMIAL_FILES = ("TensorCompare.cu", "MultinomialKernel.cu")
_MULTINOMIAL_CALLERS = ("torch.multinomial", "Categorical.sample", "generate with do_sample")
_BERNOULLI = tuple(f"0 <= p{n} && p{n} <= 1" for n in (1, 2, 3, 4))


@rule(
    "multinomial",
    cuda=(
        _BAD_WEIGHT,
        _NEGATIVE_WEIGHT,
        _ZERO_TOTAL,
        "!at::_isnan(val)",
        "!_isinf(val)",
        "val >= zero",
        "THCNumerics<T>::ge(val, zero)",
    ),
    files=_MULTINOMIAL_FILES,
    via=_MULTINOMIAL_CALLERS,
)
def multinomial_weights(self: Tensor, num_samples: int, replacement: bool) -> BadArgument | None:
    """Each probability is finite and at least 0."""
    found = values_in(self, 0, torch.finfo(self.dtype).max, Kind.PROBABILITY_OUT_OF_RANGE)
    if found is None or found.bad is None:
        return None
    text = _BAD_WEIGHT
    if replacement and num_samples > 1:
        text = _NEGATIVE_WEIGHT if (self < 0).any() else _ZERO_TOTAL
    # The nearest valid values could make a row's sum zero, or infinite.
    return replace(found, repaired=self.masked_fill(found.bad, 1), cuda_text=text)


@rule(
    "multinomial",
    cuda=(_ZERO_SUM, _ZERO_TOTAL, "sum > accZero", "THCNumerics<T>::gt(sum, zero)"),
    files=_MULTINOMIAL_FILES,
    via=_MULTINOMIAL_CALLERS,
)
def multinomial_sums(self: Tensor, num_samples: int, replacement: bool) -> BadArgument | None:
    """Each row has a probability above 0."""
    blank = (self == 0).all(-1, keepdim=True)
    if not (self.numel() and blank.any()):
        return None
    bad, name = blank.expand_as(self), "the sum of the row of input"
    found = BadArgument(Kind.SUM_OUT_OF_RANGE, POSITIVE, self, bad, self.masked_fill(bad, 1), name)
    return saying(_ZERO_TOTAL if replacement and num_samples > 1 else _ZERO_SUM, found)


# In the other overloads, `self` only gives the shape.
@rule(
    "bernoulli.default",
    "bernoulli.out",
    cuda=_BERNOULLI,
    files=("DistributionTemplates.h",),
    via=("torch.bernoulli", "Bernoulli.sample"),
)
def bernoulli(self: Tensor) -> BadArgument | None:
    """Each probability lies from 0 to 1."""
    return values_in(self, 0, 1, Kind.PROBABILITY_OUT_OF_RANGE)


@rule(
    "bernoulli.Tensor",
    "bernoulli.Tensor_out",
    "bernoulli_.Tensor",
    cuda=_BERNOULLI,
    files=("DistributionTemplates.h",),
    via=("Tensor.bernoulli_",),
)
def bernoulli_fill(self: Tensor, p: Tensor) -> BadArgument | None:
    """Each probability lies from 0 to 1."""
    return bernoulli(p) if self.numel() else None


@rule(
    "poisson",
    cuda=('lambda >= 0 && "invalid Poisson rate, expected rate to be non-negative"',),
    files=("Distributions.cu",),
    via=("torch.poisson", "Poisson.sample"),
)
def poisson(self: Tensor) -> BadArgument | None:
    """Each rate is at least 0."""
    return values_in(self, 0, math.inf, Kind.RATE_OUT_OF_RANGE)


@rule(
    "normal.float_Tensor",
    "normal.float_Tensor_out",
    "normal.Tensor_Tensor",
    "normal.Tensor_Tensor_out",
    cuda=("normal expects all elements of std >= 0.0",),
    via=("torch.normal", "Normal.sample"),
)
def normal(std: Tensor) -> BadArgument | None:
    """Each standard deviation is at least 0."""
    return values_in(std, 0, math.inf, Kind.DEVIATION_OUT_OF_RANGE)
