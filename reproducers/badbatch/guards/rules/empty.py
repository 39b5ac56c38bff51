"""Empty tensors, for which old releases launched a grid of no blocks.

Today they are valid and common, so only a log in the old wording turns these rules on.
"""

import math

from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import BAD_THC_LAUNCH, BadArgument, size_in, size_rule

_FIXED_IN = (1, 6)


@size_rule(
    "tanh",
    "sigmoid",
    "exp",
    "log",
    "sqrt",
    "_softmax",
    "_log_softmax",
    "reflection_pad1d",
    "reflection_pad2d",
    cuda=(BAD_THC_LAUNCH,),
    files=("THCTensorMathPointwise.cu", "SoftMax.cu"),
    via=("a layer that is given an empty slice",),
    until=_FIXED_IN,
    needs_log=True,
)
def empty_launch(self: Tensor) -> BadArgument | None:
    """The input has at least one element."""
    return size_in("the number of elements", self.numel(), 1, math.inf, Kind.LAUNCH_LIMIT)


@size_rule(
    "_softmax_backward_data",
    "_log_softmax_backward_data",
    cuda=(BAD_THC_LAUNCH,),
    files=("SoftMax.cu",),
    via=("F.softmax", "F.log_softmax"),
    until=_FIXED_IN,
    needs_log=True,
)
def empty_gradient(grad_output: Tensor) -> BadArgument | None:
    """The gradient has at least one element."""
    return empty_launch(grad_output)


@size_rule(
    "nll_loss_forward",
    cuda=("non-empty vector or matrix expected",),
    files=("ClassNLLCriterion.cu",),
    via=("nn.CrossEntropyLoss", "nn.NLLLoss"),
    until=_FIXED_IN,
    needs_log=True,
)
def empty_loss(self: Tensor) -> BadArgument | None:
    """The batch has at least one row."""
    return empty_launch(self)
