"""Losses, which index by their targets or need probabilities."""

import math

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.guards.rules.indexing import SCATTER_VALUE
from badbatch.guards.table import BadArgument, fits_int32, range_of, rule, saying, size_rule

_CLASS = "t >= 0 && t < n_classes"
_CLASS_UNREDUCED = "cur_target >= 0 && cur_target < n_classes"
_NO_REDUCTION = 0


@rule(
    "nll_loss_forward",
    "nll_loss_backward",
    "nll_loss2d_forward",
    "nll_loss2d_backward",
    cuda=(_CLASS, _CLASS_UNREDUCED, "t < n_classes", "cur_target < n_classes"),
    files=("Loss.cu", "NLLLoss2d.cu", "ClassNLLCriterion.cu", "SpatialClassNLLCriterion.cu"),
    via=("nn.CrossEntropyLoss", "F.cross_entropy", "nn.NLLLoss", "F.nll_loss"),
)
def nll_loss(self: Tensor, target: Tensor, reduction: int, ignore_index: int) -> BadArgument | None:
    """Each label is `ignore_index`, or at least 0 and less than the number of classes."""
    if target.dtype not in (torch.int64, torch.uint8):
        return None
    found = _labels_in(target, self.shape[min(1, self.ndim - 1)], target.long() != ignore_index)
    return saying(_CLASS_UNREDUCED if reduction == _NO_REDUCTION else _CLASS, found)


@size_rule(
    "nll_loss2d_forward",
    cuda=("input_index >= 0",),
    files=("NLLLoss2d.cu",),
    via=("nn.CrossEntropyLoss on images or sequences",),
    until=(2, 6),
)
def nll_loss2d_size(self: Tensor) -> BadArgument | None:
    """The logits have at most 2^31 elements."""
    return fits_int32("the number of logits", self.numel(), 2**31)


@rule("one_hot", cuda=(SCATTER_VALUE,), files=("ScatterGatherKernel.cu",), via=("F.one_hot",))
def one_hot(self: Tensor, num_classes: int) -> BadArgument | None:
    """Each label is at least 0, and less than `num_classes` where that is given."""
    if self.dtype is not torch.int64:
        return None
    return _labels_in(self, math.inf if num_classes == -1 else num_classes)


@rule(
    "binary_cross_entropy",
    cuda=("input_val >= zero && input_val <= one", "input >= 0. && input <= 1."),
    files=("Loss.cu", "BCECriterion.cu"),
    via=("nn.BCELoss", "F.binary_cross_entropy"),
)
def binary_input(self: Tensor) -> BadArgument | None:
    """Each prediction lies from 0 to 1, and so is not NaN."""
    return range_of(self, 0, 1, Kind.PROBABILITY_OUT_OF_RANGE)


@rule(
    "binary_cross_entropy",
    cuda=("target_val >= zero && target_val <= one",),
    files=("Loss.cu",),
    via=("nn.BCELoss", "F.binary_cross_entropy"),
)
def binary_target(target: Tensor) -> BadArgument | None:
    """Each target lies from 0 to 1."""
    return range_of(target, 0, 1, Kind.LABEL_OUT_OF_RANGE)


@rule(
    "multi_margin_loss",
    cuda=('target_k >= 0 && target_k < dim && "target index is out of bounds"',),
    files=("MultiMarginLoss.cu",),
    via=("nn.MultiMarginLoss",),
)
def multi_margin(self: Tensor, target: Tensor) -> BadArgument | None:
    """Each label is at least 0 and less than the number of classes. None is ignored."""
    return _labels_in(target, self.shape[-1] if self.ndim else 1)


@rule(
    "multilabel_margin_loss_forward",
    files=("MultiLabelMarginCriterion.cu",),
    via=("nn.MultiLabelMarginLoss",),
)
def multilabel_margin(self: Tensor, target: Tensor) -> BadArgument | None:
    """Each label before a row's first negative one is less than the number of classes."""
    listed = (target < 0).cumsum(-1) == 0
    return _labels_in(target, self.shape[-1] if self.ndim else 1, listed)


@rule("ctc_loss", "_ctc_loss", files=("LossCTC.cu",), via=("nn.CTCLoss", "F.ctc_loss"))
def ctc_loss(
    log_probs: Tensor, targets: Tensor, target_lengths: Tensor | list[int]
) -> BadArgument | None:
    """Each label within its target's length is at least 0 and less than the number of classes."""
    lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
    places = torch.arange(targets.shape[-1], device=targets.device)
    if targets.ndim == 1:  # all targets end to end
        return _labels_in(targets, log_probs.shape[-1], places < lengths.sum())
    if targets.shape[:-1] != lengths.shape[:1]:
        return None
    return _labels_in(targets, log_probs.shape[-1], places < lengths)


def _labels_in(target: Tensor, classes: float, among: Tensor | None = None) -> BadArgument | None:
    return range_of(target, 0, classes - 1, Kind.LABEL_OUT_OF_RANGE, among)
