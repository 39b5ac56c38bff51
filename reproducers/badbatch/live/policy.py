"""The events of a training loop, as the monitor tells them to a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks.operators import Call
from badbatch.integrations.offers import LoadedBatch
from badbatch.live.compiled_calls import CompiledCall

LOSSES = (
    *("cross_entropy_loss", "nll_loss_nd", "nll_loss", "ctc_loss", "kl_div", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss"),
    *("multi_margin_loss", "multilabel_margin_loss", "mse_loss", "l1_loss", "smooth_l1_loss"),
    "huber_loss",
)


@dataclass(frozen=True)
class StepCall:
    """The call that begins a step: of a model that no other module called, or of compiled code."""

    module: nn.Module  # as it was called, so perhaps in a wrapper
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: CompiledCall | None = None  # then its one argument is a dict of the function's

    @property
    def trains(self) -> bool:
        return self.module.training and torch.is_grad_enabled()


class Policy:
    """Decides what becomes of the events. By default, each passes unchanged.

    All but batches and violations come from the thread that has entered the monitor.
    """

    def on_batch(self, batch: LoadedBatch) -> None:
        """A loader has yielded a batch."""

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        """A step begins. This must call `run`, and return its result."""
        return run()

    def on_layer(self) -> None:
        """A module is called within the step. Only the first such call is sure to be told."""

    def on_operator(self, call: Call) -> Callable[[Any], None] | None:
        """A loss, or an operator with a rule, is called. What this returns will get its result."""
        return None

    def on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        """A call breaks a rule. Returns whether to repair it, and then no later policy is told."""
        return False

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        """A backward pass begins. This must call `run`."""
        run()

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer has its gradients, and has not yet used them."""


def is_loss(call: Call) -> bool:
    return call.name.removeprefix("aten.") in LOSSES
