"""Reports the first step whose gradients are not finite and that an optimizer uses, or stops there.

Later failures follow from the weights that it corrupts. The gradients are checked just before each
update, since the weights are then still as they were, and since an update that a `GradScaler` or
the script skips does no harm.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from badbatch.hooks import updates
from badbatch.hooks.finite import all_finite
from badbatch.live import monitor
from badbatch.live.capturing import ranks
from badbatch.live.capturing.bad_step import GRADIENTS_ARE_NOT_FINITE, LOSS_IS_NOT_FINITE, BadStep
from badbatch.live.capturing.deferral import Deferral
from badbatch.live.capturing.logbook import Logbook
from badbatch.live.capturing.passes import Passes
from badbatch.live.capturing.recorder import Recorder, is_plain_pass
from badbatch.live.capturing.writing import Written
from badbatch.live.policy import Policy, StepCall


@dataclass
class FirstBadStep(Policy):
    recorder: Recorder
    passes: Passes
    deferral: Deferral
    logbook: Logbook
    action: Callable[[], str]  # a value of `--bad-steps`
    stop: Callable[[BadStep], NoReturn]
    step: str | None = None  # its name, once there is one
    written: Written | None = None
    weights: list[torch.Tensor] = field(default_factory=list)  # those that it spoiled
    finite_updates: int = 0
    _has_optimizer: bool = False

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if self.action() == "stop" and self.passes.suspect:  # a scaler has passed over its update
            self._judge([], are_finite=True)
        return run()

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        if ranks.has_peers() and self.action() != "skip":
            self.deferral.settle()  # or the other ranks would update with these gradients
        run()
        # A script with no optimizer changes its weights by hand, at a moment that no hook sees.
        latest = self.passes.latest
        if self.passes.updates or self._has_optimizer or not (latest and self._is_watching()):
            return
        weights: list[torch.Tensor] = [*latest.plain.step.state.model.parameters()]
        if not (are_finite := self._are_finite(weights)):
            self._has_optimizer = bool(updates.optimizers())
        if not (are_finite or self._has_optimizer):
            self._judge(weights, are_finite, "the script has them")

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.action() == "skip":
            return
        # A scaler has checked the gradients of a fused optimizer, which skips the update itself.
        is_checked = self._is_watching() and not hasattr(optimizer, "found_inf")
        weights = updates.weights_of(optimizer) if is_checked else []
        are_finite = self._are_finite(weights)
        self.deferral.settle()  # now that it needs no wait of its own
        if self._is_watching():
            self.finite_updates += are_finite
            self._judge(weights, are_finite)

    def _are_finite(self, weights: list[torch.Tensor]) -> bool:
        with self.recorder.stepping_aside():
            return all_finite(weight.grad for weight in weights if weight.is_leaf)
        return True

    def _judge(
        self, weights: list[torch.Tensor], are_finite: bool, fate: str = "the optimizer uses them"
    ) -> None:
        if not (passes := self.passes.take()):
            return
        step, is_loss_finite = passes[0].plain.step, passes[0].is_finite
        if self.action() != "report" and not (are_finite and is_loss_finite):
            cause = GRADIENTS_ARE_NOT_FINITE if is_loss_finite else LOSS_IS_NOT_FINITE
            self.stop(BadStep(step, passes, cause=cause))
        if not are_finite:
            self.weights, self.step = weights, step.name
            with self.recorder.stepping_aside():
                bad = BadStep(
                    step, passes, cause=f"warning: {GRADIENTS_ARE_NOT_FINITE}, and {fate}"
                )
                self.written = self.logbook.add(bad, "went_on")
                blame = bad.choice(self.recorder).blame
                self.step = (blame.step if blame and blame.step else step).name

    def _is_watching(self) -> bool:
        return self.step is None and is_plain_pass() and not monitor.is_in_step()
