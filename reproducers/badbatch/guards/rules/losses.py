"""Losses, which index by their targets or need probabilities."""

from torch import Tensor

from badbatch.guards.table import Breach, rule, values_in


@rule("nll_loss_forward", cuda=("t >= 0 && t < n_classes",))
def nll_loss(self: Tensor, target: Tensor, ignore_index: int) -> Breach | None:
    classes = self.shape[min(1, self.ndim - 1)]
    return values_in(target, 0, classes - 1, "label_out_of_range", exempt=ignore_index)
