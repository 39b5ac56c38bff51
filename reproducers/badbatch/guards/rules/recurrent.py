"""Recurrent layers, which cuDNN runs. Its error speaks of a non-contiguous input instead."""

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.table import GRID_SIDE, BadArgument, size_in, size_rule

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
STEPS = "the number of steps"
_REFUSED = ("CUDNN_STATUS_NOT_SUPPORTED",)
_VIA = ("nn.LSTM", "nn.GRU", "nn.RNN")


@size_rule(*(f"{each}.input" for each in LAYERS), cuda=_REFUSED, via=_VIA)
def steps(input: Tensor, batch_first: bool) -> BadArgument | None:
    """A sequence has at most 65535 steps."""
    return _fits(input.shape[batch_first])


@size_rule(*(f"{each}.data" for each in LAYERS), cuda=_REFUSED, via=_VIA)
def packed_steps(batch_sizes: Tensor) -> BadArgument | None:
    """A sequence has at most 65535 steps."""
    return _fits(len(batch_sizes))


def _fits(count: int) -> BadArgument | None:
    found = size_in(STEPS, count, 0, GRID_SIDE, Kind.SIZE_LIMIT)
    return found if torch.backends.cudnn.enabled else None
